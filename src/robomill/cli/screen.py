"""Draws a run's progress bars on stderr, and prints messages above them."""

import io
import os
import select
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from robomill.cli.terminal import as_text

State = Literal["waiting", "running", "done", "failed", "stopped"]
STYLES = {
    "waiting": "dim",
    "running": "cyan",
    "done": "green",
    "failed": "red",
    "stopped": "yellow",
}
MARGIN = 3  # columns for the echo of Ctrl-C, which would otherwise wrap and shift the bars
LONGEST_BAR = 24  # columns
LEAST_DETAIL = 16  # columns
FAULT = "Warning: this fault in the display does not affect the jobs. Their logs have all output."


@dataclass(frozen=True)
class Bar:
    """Describes the progress of one step."""

    name: str
    state: State
    done: float
    """The number of finished jobs, with a fraction for each running training."""
    count: str
    total: int
    seconds: float | None
    detail: str


class Screen:
    """Writes to what stderr was when it was created. No text is read as markup or escape codes."""

    def __init__(self, *, colored: bool = True) -> None:
        self._file = _Stream(io.FileIO(os.dup(2), "w"), sys.stderr.encoding, "backslashreplace")
        self.is_live = _is_in_foreground(self._file) and os.environ.get("TERM") != "dumb"
        self._console = Console(
            file=self._file, force_terminal=self.is_live, no_color=None if colored else True
        )
        self._has_failed = False
        self._live = Live(
            console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )

    def say(self, lines: Sequence[str], style: str | None = None) -> None:
        """Prints lines without wrapping them, so that ids and paths can be copied."""
        if lines:
            self._console.out("\n".join(map(_printable, lines)), style=style, highlight=False)

    def draw(self, bars: Sequence[Bar], trainings: Sequence[str]) -> None:
        """Redraws the bars, and below them a line for each training, if this is a terminal."""
        if not (self.is_live and (bars or trainings or self._live.is_started)):
            return
        if not _is_in_foreground(self._file):  # as after Ctrl-Z and `bg`
            self._give_up_bars()
            return
        with suppress(OSError):  # the terminal has been closed
            columns, rows = os.get_terminal_size(self._file.fileno())
            self._console.size = (max((columns or 80) - MARGIN, 1), rows or 24)
        self._live.update(self._fitted(bars, trainings))
        if not self._live.is_started:
            self._live.start()
            self._console.show_cursor()  # rich hides it, and Ctrl-Z or a kill would leave it so
        self._live.refresh()

    def end_bars(self) -> None:
        """Leaves the bars as they are. Further lines are printed below them."""
        self._live.stop()

    def close(self) -> None:
        """Releases the terminal."""
        self.end_bars()
        with suppress(OSError):
            self._file.close()

    @contextmanager
    def surviving_faults(self) -> Iterator[None]:
        """Prints the first exception and goes on without bars, so that the run is not harmed."""
        try:
            yield
        except Exception:
            self._give_up_bars()
            if not self._has_failed:
                self._has_failed = True
                lines = map(_printable, [*traceback.format_exc().splitlines(), FAULT])
                print(*lines, sep="\n", file=self._file, flush=True)

    def _give_up_bars(self) -> None:
        """Changes to plain lines. It erases nothing, since a shell may have written below."""
        self.is_live = False
        with suppress(Exception), self._console.capture():
            self._live.update("")
            self._live.stop()

    def _fitted(self, bars: Sequence[Bar], trainings: Sequence[str]) -> RenderableType:
        """Omits idle steps, and then trainings, from what is too high for the window."""
        width, height = self._console.width, self._console.height - 1
        wrapped = [Text(_printable(line)).wrap(self._console, width) for line in trainings]
        if len(bars) + sum(map(len, wrapped)) > height:
            bars = [bar for bar in bars if bar.state not in ("waiting", "done")]
        lines: list[Text] = []
        for number, own in enumerate(wrapped):
            if lines and len(bars) + len(lines) + len(own) >= height:
                lines.append(Text(f"... and {len(wrapped) - number} more", "dim"))
                break
            lines += own
        return Group(*([_table(bars, width)] if bars else []), *lines)


def _table(bars: Sequence[Bar], width: int) -> Table:
    """Lays out the bars. A narrow window loses the details first, and then the bars themselves."""
    names = [Text(_printable(bar.name), STYLES[bar.state]) for bar in bars]
    counts = [Text(bar.count) for bar in bars]
    times = [Text("" if bar.seconds is None else duration(bar.seconds), "dim") for bar in bars]
    room = width - sum(max(text.cell_len for text in own) + 1 for own in (names, counts, times))
    length = min(room, LONGEST_BAR)
    columns: list[tuple[Column, Sequence[RenderableType]]] = [(Column(no_wrap=True), names)]
    if length >= 4:
        columns.append((Column(width=length), [_progress_bar(bar) for bar in bars]))
    columns.append((Column(justify="right", no_wrap=True), counts))
    if room >= -1:
        columns.append((Column(no_wrap=True), times))
    if (rest := room - length - 1) >= LEAST_DETAIL:
        details = [Text(_printable(bar.detail), "dim") for bar in bars]
        columns.append((Column(max_width=rest, no_wrap=True), details))
    table = Table.grid(*(column for column, _ in columns), padding=(0, 1))
    for row in zip(*(cells for _, cells in columns), strict=True):
        table.add_row(*row)
    return table


def _progress_bar(bar: Bar) -> ProgressBar:
    style = STYLES[bar.state]
    return ProgressBar(bar.total, bar.done, complete_style=style, finished_style=style)


def duration(seconds: float) -> str:
    """Formats a time as hours, minutes and seconds."""
    return str(timedelta(seconds=round(seconds)))


def _printable(line: str) -> str:
    return as_text(line.expandtabs())


def _is_in_foreground(file: io.TextIOWrapper) -> bool:
    """Returns whether the file is a terminal that no shell is using meanwhile, as after `&`."""
    try:
        return os.tcgetpgrp(file.fileno()) == os.getpgrp()
    except OSError:
        return file.isatty()


class _Stream(io.TextIOWrapper):
    """Drops what cannot be written, since a run must outlive its terminal or its reader."""

    def write(self, text: str) -> int:
        with suppress(OSError):
            super().write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()


class Captured:
    """Reads what this process and its children have written to stdout and stderr."""

    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def wait(self, seconds: float) -> None:
        """Returns when there is something to read, or after `seconds`."""
        select.select([self._pipe], [], [], seconds)

    def read(self) -> bytes:
        """Returns what has arrived, without waiting."""
        try:
            return os.read(self._pipe, 2**20)
        except BlockingIOError:
            return b""


@contextmanager
def capturing_output() -> Iterator[Captured]:
    """Diverts stdout and stderr into a pipe, so that a user's rule cannot write across the bars."""
    flush_streams()
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    originals = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        for stream in originals:
            os.dup2(writer, stream)
        yield Captured(reader)
    finally:
        for stream, original in originals.items():
            os.dup2(original, stream)
            os.close(original)
        os.close(writer)
        os.close(reader)


def flush_streams() -> None:
    """Writes out what Python has buffered for stdout and stderr."""
    sys.stdout.flush()
    sys.stderr.flush()
