"""The three kinds of fault. A trial gives what it did and how it ended, or raises FaultError."""

import json
import re
import resource
import shutil
import signal
from contextlib import contextmanager, nullcontext, suppress

import psutil

from campaign.pipeline import Command, FaultError, send, small_disk
from robomill.artifacts.results import Results
from robomill.artifacts.run import Run

IN_RANK = ("loading", "stepping", "saving")
MODULES = {"job": "robomill.steps", "launcher": "robomill.launch.node", "rank": "robomill.training"}
LONGEST_DELAY = 0.02  # seconds from a file operation to the fault
WENT_ON, NAMED = "went on", "named"


class MissedError(Exception):
    """The fault met no live pipeline, or did not get in its way. The trial is drawn again."""


def places(pipeline):
    """Those within training come twice, since most of a real run's time is spent there."""
    return ["planning", *pipeline.specs, *IN_RANK, "stepping", "saving"]


def kill(pipeline, folder, place, random, facts):
    alone = [] if place == "planning" else ["Snakemake", "job"]
    alone += ["launcher", "rank"] if place in IN_RANK else []
    facts["victim"] = victim = random.choice(alone) if alone and random.random() < 0.5 else "all"
    with _frozen(pipeline, folder, place, random, facts) as (first, frozen):
        family = first.family()
        if victim == "all":
            send(signal.SIGSTOP, family)  # so that none starts another meanwhile
            send(signal.SIGKILL, first.family())
        elif victim == "Snakemake":
            first.process.kill()
            with pipeline.start(folder) as second:
                facts["waited"] = second.wait_until(lambda: "Waiting for another" in second.output)
                frozen.resume()
                first.wait()
                _require_success(second)
            return _same(pipeline, folder, WENT_ON)
        else:
            alike = [process for process in family if MODULES[victim] in _words(process)]
            (target,) = [process for process in alike if process.parent() not in alike]  # no fork
            target.kill()
            send(signal.SIGCONT, [frozen])
        first.wait()
        _require_no_traceback(first)
    return _go_on(pipeline, folder)


def fill(pipeline, folder, place, random, facts):
    """The disk is full from a moment on, or no file may grow beyond a size."""
    results = folder / "results"
    with small_disk(results) if random.random() < 0.5 else nullcontext() as is_mounted:
        facts["victim"] = "disk" if is_mounted else "limit"
        with _frozen(pipeline, folder, place, random, facts) as (first, frozen):
            if is_mounted:
                with suppress(OSError), (results / "ballast").open("wb", buffering=0) as ballast:
                    ballast.write(bytes(shutil.disk_usage(results).total))
            else:
                facts["bytes"] = size = int(2 ** random.uniform(6, 13))
                for process in first.family():  # Snakemake's own log is not robomill's to mind
                    if process != first.process or process == frozen:
                        process.rlimit(resource.RLIMIT_FSIZE, (size, size))
            frozen.resume()
            if not first.wait():
                pipeline.compare(results)
                raise MissedError
        _require_no_traceback(first)
        if not re.search("No space left on device|File too large", first.output):
            raise FaultError(f"The cause is not named:\n{first.output[-2000:]}")
        (results / "ballast").unlink(missing_ok=True)
        return _go_on(pipeline, folder)


def files(pipeline):
    """What can be truncated, as `STAGE PATTERN`. The stage is the last step that is finished."""
    last, run = "train/*/steps-*/checkpoint", "train/*/"
    names = ["model.safetensors", "ema.safetensors", "optimizer.safetensors", "codec/*"]
    names += ["progress.json", "blueprint.json", "spec.json"]
    return [
        *(f"halfway {run}checkpoints/*/{name}" for name in names),
        *(f"{step} {step}/[!.]*/**/*" for step in pipeline.specs if step != "train"),
        f"train {last}/ema.safetensors",
        f"train {last}/codec/*",
        f"train {last}/*.json",
        f"train {run}steps-*/metrics.jsonl",
        f"train {run}steps-*/manifest.json",
        f"report {last}/optimizer.safetensors",
        "report export/*/model.safetensors",
        "preflight frames/*/manifest.json",
        "train train/*/steps-*/done.json",
        "train specs/evaluate/*",
        "train planner/fingerprints/*",
        "train planner/jobs/*",
        f"halfway {run}origin.json",
        f"halfway {run}attempts/*/attempt.json",
    ]


def truncate(pipeline, folder, place, random, facts):
    results, (stage, pattern) = folder / "results", place.split()
    pipeline.copy(results, pipeline.made_from("train" if stage == "halfway" else stage))
    if stage == "halfway":  # as after a kill, with the first checkpoint saved
        target = Results(results).folder(pipeline.specs["train"].id)
        run = Run(target.parent)
        shutil.rmtree(target)
        shutil.rmtree(run.checkpoint(run.last_saved_step()))
    found = [path for path in sorted(results.glob(pattern)) if path.is_file()]
    if pattern.endswith("**/*"):
        found = [path for path in found if path.name not in ("manifest.json", "done.json")]
    path = random.choice(found).resolve()
    size = random.randrange(path.stat().st_size - 1)  # JSON needs no last newline
    path.write_bytes(path.read_bytes()[:size])  # the unbroken run's is a copy, not a link
    facts |= {"file": str(path.relative_to(results)), "bytes": size}
    with pipeline.start(folder) as first:
        if not first.wait():
            return _same(pipeline, folder, WENT_ON)
    _require_no_traceback(first)
    commands = set(re.findall(r"the same command again:\n +(.+)", first.output))
    if facts["file"] not in first.output or len(commands) != 1:
        raise FaultError(f"The file or the one command is not named:\n{first.output[-2000:]}")
    (facts["command"],) = commands
    with Command(["sh", "-c", facts["command"]], folder) as mending:
        _require_success(mending)
    return _go_on(pipeline, folder, NAMED)


@contextmanager
def _frozen(pipeline, folder, place, random, facts):
    """Starts the pipeline just before this place. Gives it once a process stands still there."""
    if place != "planning":
        step = "train" if place in IN_RANK else place
        pipeline.copy(folder / "results", [step, *pipeline.made_from(step)])
    record = folder / "frozen"
    facts["number"] = random.randrange(pipeline.moments[place])
    facts["delay"] = random.choice([0, round(random.uniform(0, LONGEST_DELAY), 4)])
    hook = {"record": str(record), "place": place, "number": facts["number"]}
    with pipeline.start(folder, hook | {"delay": facts["delay"]}) as command:
        if not command.wait_until(lambda: record.exists() and record.stat().st_size):
            _require_success(command)
            raise MissedError
        moment = json.loads(record.read_text())
        facts["after"] = moment["after"]
        (frozen,) = [process for process in command.family() if process.pid == moment["pid"]]
        command.wait_until(lambda: frozen.status() == psutil.STATUS_STOPPED)
        yield command, frozen


def _words(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def _go_on(pipeline, folder, outcome=WENT_ON):
    with pipeline.start(folder) as command:
        _require_success(command)
    return _same(pipeline, folder, outcome)


def _same(pipeline, folder, outcome):
    pipeline.compare(folder / "results")
    return outcome


def _require_success(command):
    if command.wait():
        raise FaultError(f"It failed:\n{command.output[-2000:]}")
    _require_no_traceback(command)


def _require_no_traceback(command):
    if "Traceback" in command.output:
        raise FaultError(command.output[command.output.index("Traceback") :][:3000])
