"""Shows the library's log messages in robomill's own programs."""

import logging
import sys
from typing import Literal

TORCHAO_NOISE = {
    "torchao": "Failed to load",  # compiled kernels, which robomill does not use
    "torch.utils._pytree": "Calling register_constant() on Enum",
    "diffusers.quantizers.torchao.torchao_quantizer": "Unable to import `torchao` Tensor objects",
}
"""What importing torchao logs, by logger. transformers and diffusers import it if it is there."""


class _Console(logging.Handler):
    """Writes each message at once, to whatever the standard stream is at that moment."""

    def __init__(self, stream: str, with_time: bool) -> None:
        super().__init__()
        self._stream, self._with_time = stream, with_time
        self._formatter = logging.Formatter()

    def emit(self, record: logging.LogRecord) -> None:
        time = f"{self._formatter.formatTime(record, '%H:%M:%S')} " if self._with_time else ""
        level = "Warning: " if record.levelno == logging.WARNING else ""
        stream = getattr(sys, self._stream)
        stream.write(f"{time}{level}{self._formatter.format(record)}\n")
        stream.flush()


def log_to(stream: Literal["stdout", "stderr"], *, with_time: bool = False) -> None:
    """Sends robomill's messages, from INFO up, to a standard stream and nowhere else."""
    logger = logging.getLogger("robomill")
    logger.handlers, logger.propagate = [_Console(stream, with_time)], False
    logger.setLevel(logging.INFO)


def silence_torchao() -> None:
    """Drops the warnings that merely importing torchao logs, and no others."""
    for name in TORCHAO_NOISE:
        logging.getLogger(name).addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return TORCHAO_NOISE[record.name] not in record.getMessage()
