"""Samples a CPU second of the training loader, beside LeRobot's from files and from Lance.

    python benchmarks/loader.py PEER_PYTHON DATA [CASE ...] [--rounds N]

DATA is the folder of public datasets that the tests read. LeRobot's pins exclude ours, so:

    micromamba create -p ../peer -c conda-forge python=3.12 ffmpeg uv
    ../peer/bin/uv pip install --python ../peer/bin/python 'lerobot[lancedb-convert]==0.7.1' \\
        'torch<=2.14.1' 'torchvision<=0.29.1'

All readers take turns on one core, with no workers and a warm cache. They read the same batches
of a global shuffle: uint8 pictures at training size, the state and the actions.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from copies import copy, reencode
from recipe import overrides, planned_jobs

from robomill.artifacts.job import Job
from robomill.config.samples import SampleWindow
from robomill.config.train_settings import TrainSettings
from robomill.config.training import TrainLength
from robomill.data.dataset import WindowDataset
from robomill.data.inputs import PreparedInputs, new_blueprint
from robomill.data.loader import training_batches
from robomill.data.sampler import StepSampler

BATCH = 32
PEER = "LeRobot"
Reader = Callable[[range], float]
"""Gives the CPU seconds for these steps."""


class Case(NamedTuple):
    dataset: str
    views: int
    size: tuple[int, int]
    """Height and width."""
    is_resized: bool = False
    """Whether the peer also reads videos that were resized before."""
    has_peer: bool = True
    reencoded: tuple[int, int] | None = None


CASES = {
    "av1-640x480": Case("cr5_av1_5ep", 1, (224, 224), is_resized=True),
    "av1-320x192": Case("droid_v3_multi", 3, (192, 320)),
    # The shape of robocasa_pi05, which has frames.store=source, coded as LeRobot does by default.
    "av1-256x256": Case("droid_v3_multi", 3, (224, 224), has_peer=False, reencoded=(256, 256)),
    # A keyframe every 250 frames is the worst case of frames.store=source. LeRobot refuses v2.0.
    "h264-256x256": Case("gr00t_gr1_sim", 1, (224, 224), has_peer=False),
}
WINDOWS = {  # each with the steps of one round
    "1 frame, 32 actions": (SampleWindow(frames=1, chunk=32), 8),
    "9 frames, 32 actions": (SampleWindow(frames=9, frame_step=4), 2),
    "9 frames in a row, 8 actions": (SampleWindow(frames=9), 2),
}


class Peer:
    def __init__(self, python: Path, scratch: Path) -> None:
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("lerobot_peer.py")],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch), "TQDM_DISABLE": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, do: str, **arguments: Any) -> Any:
        print(json.dumps({"do": do, **arguments}, default=str), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or sys.exit("The peer has failed."))


def train_job(words: list[str]) -> Job:
    """With its inputs, which Snakemake makes."""
    robomill = Path(sys.executable).with_name("robomill")
    (job,) = planned_jobs(words, "train")
    last = {"frames", "normalizer"} & set(job.spec.inputs)
    command = [robomill, "run", *words, "--", "--until", *last]
    done = subprocess.run(command, cwd=job.results.root.parent, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return job


def samples_of(job: Job, window: SampleWindow) -> WindowDataset:
    """No input depends on the window, so one job serves for all."""
    inputs = PreparedInputs.of(job)
    blueprint = new_blueprint(job.settings(TrainSettings), inputs)
    config = replace(blueprint.samples, clip=replace(blueprint.samples.clip, window=window))
    return WindowDataset(inputs, replace(blueprint, samples=config), "train")


def read_ours(samples: WindowDataset, order: StepSampler, steps: range) -> float:
    start = time.process_time()
    for _ in training_batches(
        samples,
        order,
        steps,
        share=slice(None),
        micro_batch_size=BATCH,
        workers=0,
        prefetch=0,
        pin=False,
    ):
        pass
    return time.process_time() - start


def read_theirs(
    ask: Callable[..., float], samples: WindowDataset, order: StepSampler, steps: range
) -> float:
    first_rows = dict(zip(samples.rows, accumulate(samples.rows.values(), initial=0), strict=False))
    windows = ([samples.windows[draw.window] for draw in order.draws(step)] for step in steps)
    return ask(batches=[[first_rows[episode] + row for episode, row in own] for own in windows])


def race(readers: dict[str, Reader], steps: int, rounds: int) -> None:
    """The first round warms up."""
    rates: dict[str, list[float]] = {name: [] for name in readers}
    for turn in range(rounds + 1):
        for name, read in readers.items():
            seconds = read(range(1 + turn * steps, 1 + (turn + 1) * steps))
            rates[name] += [BATCH * steps / seconds] if turn else []
    for name, own in rates.items():
        line = f"    {name:28} {median(own):7.1f}"
        for peer in (peer for peer in rates if PEER in peer and PEER not in name):
            ratios = sorted(a / b for a, b in zip(own, rates[peer], strict=True))
            line += f"  {median(ratios):.1f}x {peer} ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        print(line, flush=True)


def measure(case: Case, data: Path, scratch: Path, peer: Peer, rounds: int) -> None:
    source = copy(data / case.dataset, scratch / "ours")
    if case.reencoded:
        reencode(source, *case.reencoded)
    words = [*overrides(source, scratch / "results", case.views, *case.size), "window.frame_step=1"]
    jobs = {
        "robomill": train_job(words),
        "robomill, frames.store=source": train_job([*words, "frames.store=source"]),
    }
    roots = {PEER: copy(source, scratch / "theirs")} if case.has_peer else {}
    if roots:
        print(" ", peer.ask("upgrade", root=roots[PEER]))
        roots[f"{PEER}, Lance"] = lance = scratch / "lance"
        print(" ", peer.ask("to_lance", root=roots[PEER], out=lance))
    if roots and case.is_resized:
        roots[f"{PEER}, resized before"] = resized = copy(roots[PEER], scratch / "resized")
        reencode(resized, *case.size)
    for label, (window, steps) in list(WINDOWS.items())[: None if roots else 1]:
        print(f"  {label}: samples a CPU second")
        readers: dict[str, Reader] = {}
        for name, job in jobs.items():
            samples = samples_of(job, window)
            order = StepSampler(samples.windows.counts, TrainLength(batch_size=BATCH), 0, 0)
            readers[name] = partial(read_ours, samples, order)
        shape = {"rows": window.frame_rows(0, window.rows), "actions": window.action_steps}
        for name, root in roots.items():
            ask = partial(peer.ask, "read", root=root, size=case.size, **shape)
            readers[name] = partial(read_theirs, ask, samples, order)
        race(readers, steps, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_intermixed_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        peer = Peer(arguments.peer, Path(folder))
        with peer.process:
            for name in arguments.cases or CASES:
                print(name)
                measure(CASES[name], arguments.data, Path(folder, name), peer, arguments.rounds)
