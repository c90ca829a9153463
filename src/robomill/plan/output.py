"""Lets a command end in order although the reader of its output has gone, as after `| head`."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from snakemake.logging import logger


def outlive_the_reader() -> None:
    """Snakemake logs a job's failure before it tells its scheduler. Its handler raises at a
    broken pipe, so the scheduler would wait for that job for ever."""
    for handler in logger.handlers:
        handler.emit = partial(_emit, handler.emit)


def _emit(emit: Callable[[logging.LogRecord], None], record: logging.LogRecord) -> None:
    with suppress(BrokenPipeError):
        emit(record)
