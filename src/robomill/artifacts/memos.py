"""Reads the planner's caches in the results folder, and treats a damaged one as missing."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from robomill.artifacts.integrity import mended_by
from robomill.artifacts.spec import digest
from robomill.config.base import parse, plain, section
from robomill.utils.errors import ConfigError, NewerFormatError, RobomillError
from robomill.utils.files import (
    BrokenJsonError,
    cache_file,
    read_json,
    unless_read_only,
    write_json,
)

T = TypeVar("T")


@section
class _Memo:
    answer: Any
    checksum: str


def remembered(path: Path, kind: type[T], work_out: Callable[[], T]) -> T:
    """Returns the answer cached in `path`, computing and storing it if absent or damaged."""
    with suppress(FileNotFoundError, BrokenJsonError, ConfigError):
        memo = parse(_Memo, read_json(cache_file(path)))
        if digest(memo.answer) == memo.checksum:
            return parse(kind, memo.answer)
    stored = plain(answer := work_out())
    with unless_read_only():
        write_json(path, {"answer": stored, "checksum": digest(stored)})
    return answer


def read_pin(path: Path, kind: type[T]) -> T:
    """Reads a pinned revision. A damaged one raises, since asking anew might give another model."""
    try:
        return parse(kind, read_json(path))
    except NewerFormatError:
        raise
    except (BrokenJsonError, ConfigError) as error:
        reason = error.reason if isinstance(error, BrokenJsonError) else error
        raise RobomillError(
            f"{path} cannot be read: {reason} It held which revision to use, and the source may "
            f"have a newer one by now.\n{mended_by('rm', path.absolute())}"
        ) from None
