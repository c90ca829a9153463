"""The output of `robomill run` on real runs, and its use of a project's Snakefile."""

import os
import pty
import re
import select
import shutil
import signal
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import pytest
import snakemake.cli
from support.faulty_config import FAULTY
from support.processes import DEADLINE
from support.project import MICRO, PROGRAMS, Project

from robomill import SNAKEFILE
from robomill.cli.init import make_project
from robomill.cli.monitor import TRAINING_LINES
from robomill.pipeline.snakemake.launcher import OWN_OUTPUT, project_snakefile

RULES = r"""
rule size:
    input: robomill.done("LINK")
    output: "size.txt"
    shell: r"printf '[red]out\033[2J\n'; echo err >&2; echo {input} > {output}"

rule broken:
    output: "broken.txt"
    shell: "echo because >&2; exit 3"

rule plot_all:
    output: "plots.txt"
    run:
        raise ValueError("no axes")
"""


def add_rules(project, link="export"):
    make_project(project.folder)
    with (project.folder / "Snakefile").open("a") as snakefile:
        snakefile.write(RULES.replace("LINK", link))


@pytest.mark.slow
def test_the_demo_prints_at_most_40_lines(tmp_path):
    """It is a short demo. test_monitor.py shows that only the training's lines could be more."""
    project = Project(tmp_path)
    small = [*MICRO, "dataset.source=demo://pusht/6"]
    outcome = project.robomill("run", "experiment=demo", *small)
    assert outcome.built_steps["stage"] == 3
    lines = outcome.output.splitlines()
    others = [line for line in lines if not line.startswith("train: step ")]
    assert len(others) < len(lines)
    assert len(others) + TRAINING_LINES + 1 <= 40, outcome.output
    for step in outcome.built_steps:
        assert sum(line.startswith(f"{step}: ") and " done in " in line for line in lines) == 1
    assert not re.search(r"\b(Recorded|Built)\b|\x1b", outcome.output)
    assert outcome.stdout == f"Report: {project.latest}/report/index.html\n"
    (log,) = (tmp_path / ".snakemake/log").iterdir()
    assert log.read_text().count("localrule stage:") == 3


def test_a_dry_run_needs_no_dashes_and_keeps_snakemakes_output(finished):
    outcome = finished.robomill("run", "-n", *finished.overrides("sampling.steps=3"))
    assert set(outcome.scheduled_steps) == {"evaluate", "export", "report"}
    assert not outcome.built and "Report: " not in outcome.output


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "start"), [("--dag", "digraph"), ("--summary", "output_file")])
def test_stdout_is_snakemakes_when_a_flag_asks_for_it(finished, flag, start):
    stdout = finished.robomill("run", *finished.overrides(), "--", flag).stdout
    assert stdout.startswith(start) and "Report: " not in stdout


def test_snakemake_has_each_option_that_keeps_its_output():
    options = snakemake.cli.get_argument_parser().parse_args([])
    assert not any(getattr(options, option) for option in OWN_OUTPUT)


@pytest.mark.slow
def test_a_failure_ends_with_its_cause_and_its_log(finished):
    outcome = finished.robomill("run", *finished.overrides("filter.min_frames=999"), succeeds=False)
    title, *cause, log = outcome.output.rpartition("\n\n")[2].splitlines()
    assert re.fullmatch(r"filter/\S+ failed:", title) and cause[0].startswith("Error: ")
    assert Path(log.removeprefix("Log: ")).read_text().splitlines() == cause
    assert not re.search("CalledProcessError|Cannot restore|At least one|Report", outcome.output)


@pytest.mark.slow
def test_an_earlier_attempts_log_is_not_printed_again(finished):
    (log,) = finished.results.glob("logs/report/*.log.all")
    log.write_text("Error: of yesterday\n")
    shutil.rmtree((finished.latest / "report").resolve())
    outcome = finished.robomill("run", *finished.overrides())
    assert "report: 1 job done" in outcome.output and "yesterday" not in outcome.output


@pytest.mark.slow
def test_the_projects_own_rules_run_and_are_heard(finished):
    add_rules(finished)
    words = ["run", *finished.overrides(), "--"]
    outcome = finished.robomill(*words, "size.txt")
    assert outcome.stdout == f"Report: {finished.latest}/report/index.html\n"
    assert "[red]out\\x1b[2J\nerr\nsize: 1 job done" in outcome.output
    *_, title, said, status, log = finished.robomill(
        *words, "broken", succeeds=False
    ).output.splitlines()
    assert [title, said] == ["broken failed:", "because"] and "exit status 3" in status
    assert "Error in rule broken" in Path(log.removeprefix("Log: ")).read_text()
    unknown = finished.robomill(*words, "nothing", succeeds=False).output.splitlines()
    assert unknown[-2].startswith("No rule to produce nothing")


@pytest.mark.slow
def test_a_rule_in_python_is_counted_and_its_exception_is_its_cause(project):
    add_rules(project)
    output = project.robomill("run", *project.overrides(), "--", "plot_all", succeeds=False).output
    assert "Running 1 job: plot_all\n" in output and "plot_all failed: no axes\n" in output
    assert "no axes" in (cause := output.rpartition("\n\n")[2]) and "At least one" not in cause


@pytest.mark.slow
def test_a_projects_rule_can_follow_a_sweeps_member(finished):
    add_rules(finished, "sampling.steps=3/evaluate")
    outcome = finished.robomill("run", *finished.overrides("sampling.steps=2,3"), "--", "size.txt")
    assert "evaluate (sampling.steps=3): val: 4 val clips" in outcome.output
    receipt = (finished.latest / "sampling.steps=3/evaluate").resolve() / "done.json"
    assert (finished.folder / "size.txt").read_text() == f"{receipt}\n"


@pytest.mark.slow
def test_a_run_needs_no_stdout(finished):
    command = ["sh", "-c", '"$@" >&-', "sh", PROGRAMS / "robomill", "run", *finished.overrides()]
    subprocess.run(command, cwd=finished.folder, check=True, timeout=DEADLINE)


def test_overrides_that_the_snakefile_would_drop_are_refused(project):
    make_project(project.folder)
    snakefile = project.folder / "Snakefile"
    own = snakefile.read_text().replace("        config\n", '        {"experiment": "demo"}\n')
    snakefile.write_text(own)
    outcome = project.robomill("run", "seed=1", succeeds=False)
    assert "so seed=1 would be ignored. Write `config: config`" in outcome.output


def test_another_workflows_snakefile_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Snakefile").write_text("rule theirs:\n    shell: 'robomill run'\n")
    assert project_snakefile() == SNAKEFILE


@pytest.mark.slow
def test_a_terminal_gets_bars_and_the_trainings_line_until_ctrl_c(finished):
    (brake := finished.folder / "brake").touch()
    changes = [FAULTY, "train.steps=900", "train.schedule.length=900"]
    changes.append(f"resources.env.BRAKE={brake}")
    finished.prepare(*changes)
    terminal, line = pty.openpty()
    termios.tcsetwinsize(line, (24, 50))
    command = ["setsid", "--ctty", "env", "--default-signal=INT", "TERM=xterm"]
    command += [PROGRAMS / "robomill", "run", *finished.overrides(*changes)]
    process = subprocess.Popen(command, cwd=finished.folder, stdin=line, stdout=line, stderr=line)
    os.close(line)
    written, has_pressed = b"", False
    try:
        with suppress(OSError):  # once the last process has closed the terminal
            while select.select([terminal], [], [], DEADLINE)[0]:
                written += os.read(terminal, 2**16)
                if b"train: step 1/900  loss " in written and not has_pressed:
                    has_pressed = os.write(terminal, b"\x03")
        assert has_pressed and process.wait(DEADLINE) != 0, written
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        os.close(terminal)
    text = re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", written.decode())
    assert re.search(r"train +[━╸╺ ]+0/1 0:00:", text)
    step = finished.run.saved_steps()[-1]
    assert f"cancelled at step {step}. The same command goes on from step {step}." in text
    assert "failed" not in text and "Error" not in text
    assert written.rfind(b"\x1b[?25h") > written.rfind(b"\x1b[?25l") > 0  # the cursor is back
