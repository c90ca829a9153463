"""Makes a job's process start and end sooner."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


def collect_garbage_rarely() -> None:
    """Importing torch makes a million lasting objects. Searching them for cycles again and again,
    and once more at exit, is about 40% of a short job's time."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """Nothing is searched for cycles meanwhile, and what exists at the end never is."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_garbage_as_usual() -> None:
    """For long work, where cycles may hold tensors. What exists by now is not searched again."""
    gc.freeze()
    gc.set_threshold(700)
