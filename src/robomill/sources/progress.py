"""How a reader in an isolated process shows that it is not stuck. Elsewhere it has no effect."""

import time
from collections.abc import Callable
from pathlib import Path

PAUSE = 0.05  # seconds between two reports of the same file


class Progress:
    def __init__(self) -> None:
        self.listener: Callable[[Path | None], None] | None = None
        self.file: Path | None = None
        self._due = 0.0

    def reading(self, file: Path | None) -> None:
        """The file to name if the process dies from here on."""
        self.file, self._due = file, 0.0
        self.advance()

    def advance(self) -> None:
        """For each packet or frame."""
        if self.listener and (now := time.monotonic()) >= self._due:
            self._due = now + PAUSE
            self.listener(self.file)


progress = Progress()
