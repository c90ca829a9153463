"""What `robomill run` prints of a run's events. test_run_output.py has it on real runs."""

import logging
import os
import pty
import re
import subprocess
import termios
from contextlib import contextmanager, suppress

import pytest
from rich.cells import cell_len
from support.processes import DEADLINE

from robomill.cli import job_logs
from robomill.cli.job_logs import Lines
from robomill.cli.monitor import Monitor, monitoring
from robomill.cli.screen import FAULT, Bar, Screen
from robomill.pipeline.snakemake.logger_plugin import StartedJob

HOSTILE = "[bold]a[/] :smile: \x1b[2J\x1b]0;title\x07"
SPELLED_OUT = r"[bold]a[/] :smile: \x1b[2J\x1b]0;title\x07"
TRAINING = "step {}/{}  loss 0.5  20 ms/step  data wait 1%  ETA 0:01:00"


class Jobs:
    """Starts jobs that are only a log."""

    def __init__(self, monitor, folder):
        self.monitor, self._folder, self._jobs = monitor, folder, []

    def start(self, step, *lines, member=""):
        key = len(self._jobs)
        log = self._folder / f"{step}-{key}.log"
        log.touch()
        self._jobs.append(StartedJob(step, f"{step}/{key:06d}", log, log, member=member))
        self.monitor.started(key, self._jobs[key])
        self.write(key, *lines)
        return key

    def write(self, key, *lines):
        with self._jobs[key].log.open("a") as file:
            file.writelines(f"{line}\n" for line in lines)
        self.monitor.tick()

    def run(self, step, *lines, member=""):
        key = self.start(step, *lines, member=member)
        self.write(key, f"Built {self._jobs[key].name} in 0.1 s")
        self.monitor.finished(key)


@pytest.fixture
def observed(tmp_path, capfd):
    """Yields the jobs of a run, whose `lines` are afterwards what it has printed."""

    @contextmanager
    def observe(**counts):
        with monitoring(Screen()) as monitor:
            monitor.planned(counts)
            yield (jobs := Jobs(monitor, tmp_path))
        stdout, stderr = capfd.readouterr()
        assert not stdout
        jobs.lines = stderr.splitlines()

    return observe


def test_the_output_does_not_grow_with_shards_or_steps(observed, tmp_path):
    def lines_of(shards, steps):
        for log in tmp_path.glob("*.log"):
            log.unlink()
        with observed(stage=shards, train=1) as jobs:
            for shard in range(shards):
                jobs.run("stage", f"Episode {shard}, warning: {shard + 2} rows are missing")
            jobs.run("train", *(TRAINING.format(step, steps) for step in range(1, steps + 1)))
        return jobs.lines

    few, many = lines_of(5, 30), lines_of(200, 20_000)
    assert len(few) == len(many) == 18
    assert many[4] == (
        f"stage: Episode 199, warning: 201 rows are missing (196 more like it in {tmp_path})"
    )
    assert many[-2] == f"train: {TRAINING.format(20_000, 20_000)}"


def test_a_note_is_printed_once_and_an_unknown_line_is_not_lost(observed):
    warning = ["a.py:1: UserWarning: odd", "  warnings.warn(text)"]
    with observed(frames=2, train=2) as jobs:
        for member in ("seed=1", "seed=2"):
            jobs.monitor.message("Note: planned", logging.WARNING)
            jobs.run("frames", *warning, "Some weights were not used")
            jobs.run("train", "Warning: slow", "loss is 3", member=member)
    assert [line for line in jobs.lines[1:] if " done in " not in line] == [
        "Note: planned",
        *(f"frames: {line}" for line in warning),
        "frames: Some weights were not used",
        "train (seed=1): Warning: slow",
        "train (seed=1): loss is 3",
        "train (seed=2): loss is 3",
    ]


def test_folding_hides_no_dropped_episode_and_no_line_of_a_new_kind(observed):
    dropped = [f"Dropped episode {episode}: it is too short" for episode in range(9)]
    with observed(fetch=1, filter=1, normalizer=3) as jobs:
        jobs.run("fetch", "Episode 3: reach with seed 1, in 40 steps")
        jobs.run("filter", "Episode 3: a plug-in has doubts", *dropped)
        for channel in ("wrist", "wrist", "elbow"):
            jobs.run("normalizer", "Warning: these never move:", f"  {channel}")
    assert [line.partition(": ")[2] for line in jobs.lines[1:] if " done in " not in line] == [
        "Episode 3: a plug-in has doubts",
        *dropped,
        *("Warning: these never move:", "  wrist", "Warning: these never move:", "  elbow"),
    ]


def test_only_the_failures_of_one_rule_are_folded(observed):
    with observed(first=1, second=1) as jobs:
        for name in ("1.txt", "2.txt"):
            jobs.monitor.error(f"Missing output: {name}")
        for rule, status in [("first", 1), ("second", 137)]:
            jobs.monitor.failed(jobs.start(rule), [f"Exit {status}."], None)
    causes = jobs.lines[jobs.lines.index("") :]
    assert {"Missing output: 1.txt", "Missing output: 2.txt", "Exit 1.", "Exit 137."} < set(causes)


def test_a_fault_in_the_display_neither_blocks_a_rule_nor_hides_a_cause(observed, monkeypatch):
    monkeypatch.setattr(Monitor, "_draw", lambda monitor: 1 / 0)
    with observed(mine=1) as jobs:
        subprocess.run(["seq", "-f", "%099g", "3000"], check=True, timeout=DEADLINE)  # fills a pipe
        jobs.monitor.started(0, StartedJob("mine", "mine"))
        jobs.monitor.failed(0, ["Exit 1."], None)
    assert jobs.lines.count(FAULT) == jobs.lines.count("ZeroDivisionError: division by zero") == 1
    assert f"{3000:099}" in jobs.lines
    assert "mine failed:" in jobs.lines and jobs.lines[-1] == "Exit 1."


def test_each_cause_comes_last_with_its_log(observed, tmp_path):
    with observed(stage=3, train=1) as jobs:
        jobs.monitor.failed(jobs.start("stage", "Error: no camera", "Name one."), ["Exit 1."], None)
        for shard in (1, 2):
            jobs.monitor.failed(jobs.start("stage", f"Error: file {shard} is cut"), [], None)
        jobs.run("train", "later")
    assert jobs.lines[1] == "stage/000000 failed: no camera"
    assert jobs.lines[jobs.lines.index("") :] == [
        "",
        "stage/000000 failed:",
        "Error: no camera",
        "Name one.",
        f"Log: {tmp_path}/stage-0.log",
        "",
        "stage/000001 failed, and 1 more in the same way:",
        "Error: file 1 is cut",
        f"Log: {tmp_path}/stage-1.log",
    ]


def test_a_job_that_slurm_kills_gets_slurms_words(observed, tmp_path):
    killed = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."
    (slurm_log := tmp_path / "7.log").write_text(f"Building DAG of jobs...\n{killed}\n")
    with observed(frames=2) as jobs:
        for line in ("Built frames/000000 in 1 s", "Decoding"):
            jobs.monitor.failed(jobs.start("frames", line), [], slurm_log, in_group=True)
    logs = [f"Log: {tmp_path}/frames-1.log", f"Log: {slurm_log}"]
    assert jobs.lines[-5:] == ["frames/000001 failed:", "Decoding", killed, *logs]
    assert not any("000000" in line for line in jobs.lines)


def test_an_error_that_a_job_survives_is_printed(observed, monkeypatch):
    with observed(frames=2, train=1) as jobs:
        jobs.run("frames", "Error: survived")
        jobs.start("train", "Error: requeued", TRAINING.format(2, 9))
        hanging = jobs.start("frames", "Error: hangs")
        monkeypatch.setattr(job_logs, "HOLD_SECONDS", -1)
        jobs.write(hanging)
        jobs.monitor.message("later", logging.WARNING)
    errors = [line.partition("Error: ")[2] for line in jobs.lines[:-1] if "Error: " in line]
    assert errors == ["survived", "requeued", "hangs"]


def test_a_job_that_succeeds_when_tried_again_is_no_failure(observed, tmp_path):
    with observed(mine=1) as jobs:
        jobs.monitor.started(0, StartedJob("mine", "mine"))
        jobs.monitor.failed(0, ["Exit 1."], None)
        jobs.monitor.started(0, StartedJob("mine", "mine"))
        jobs.monitor.finished(0)
    assert jobs.lines[-1].startswith("mine: 1 job done")


def test_text_is_neither_markup_nor_escape_codes(observed):
    with observed(stage=1) as jobs:
        jobs.monitor.message(HOSTILE, logging.WARNING)
        os.write(1, f"{HOSTILE}\n".encode())
        jobs.monitor.failed(jobs.start("stage", HOSTILE, member=HOSTILE), [], None)
    assert jobs.lines.count(SPELLED_OUT) == 3
    assert "\x1b" not in "".join(jobs.lines)


def test_lines_may_arrive_in_pieces():
    lines = Lines()
    assert lines.feed(b"caf\xc3") == []
    assert lines.feed(b"\xa9\r") == []
    assert lines.feed(b"\n1%\r2%\r") == ["café"]
    assert lines.feed(b"3%\n\xff", is_last=True) == ["3%", "\ufffd"]


def on_a_terminal(monkeypatch, columns=80, rows=24):
    """Returns a screen, and a function that closes it and returns all that it has written."""
    monkeypatch.setenv("TERM", "xterm")
    terminal, line = pty.openpty()
    termios.tcsetwinsize(line, (rows, columns))
    with monkeypatch.context() as patched:
        patched.setattr(os, "dup", lambda stream: line)
        screen = Screen()

    def close():
        screen.close()
        written = b""
        with suppress(OSError), os.fdopen(terminal, "rb", buffering=0) as file:
            while data := file.read(2**16):
                written += data
        return written

    return screen, close


def test_a_run_that_is_sent_to_the_background_leaves_the_shell_alone(monkeypatch):
    screen, close = on_a_terminal(monkeypatch)
    bars = [Bar("train", "running", 0.5, "0/9", 9, 5, "")]
    screen.draw(bars, [])
    screen.say(["Ctrl-Z"])
    monkeypatch.setattr(os, "tcgetpgrp", lambda file: os.getpgrp() + 1)
    screen.draw(bars, [])
    screen.say(["later"])
    before, _, after = close().partition(b"Ctrl-Z")
    assert before.rfind(b"\x1b[?25h") > before.rfind(b"\x1b[?25l")  # the cursor is visible
    assert after.count(b"train") == 1 and b"\x1b[2K" not in after and after.endswith(b"later\r\n")


@pytest.mark.parametrize(("columns", "rows"), [(120, 40), (60, 12), (40, 12), (24, 12)])
def test_the_bars_fit_the_window(columns, rows, monkeypatch):
    screen, close = on_a_terminal(monkeypatch, columns, rows)
    bars = [Bar(f"step{n}", "done", 1, "1/1", 1, 5, "") for n in range(12)]
    bars.append(Bar("train", "running", 0.5, "0/9", 9, 5, HOSTILE + "界" * 99))
    screen.draw(bars[-2:] if rows > 12 else bars, [TRAINING.format(5, 10)] * 9)
    written = close()
    assert b"\x1b[2J" not in written and b"\x1b]" not in written
    frame = written.decode().rpartition("\x1b[2K")[2]
    shown = re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", frame).splitlines()
    assert len(shown) < rows and max(map(cell_len, shown)) <= columns - len("^C")
    text = " ".join(" ".join(shown).split())
    assert "train" in text and "0/9" in text and "step 5/10" in text and "ETA 0:01:00" in text
    assert (SPELLED_OUT in text) == (columns == 120)
