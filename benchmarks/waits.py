"""The CPU time of the commands and steps that users wait for, each beside its limit.

    python benchmarks/waits.py DATA [WORK ...] [--keep FOLDER] [--lerobot PEER_PYTHON]

DATA is the folder of public datasets that the tests read. Each row is a new process on one thread,
which times its limit too: waits_timed.py says how. The first run downloads google-t5/t5-small and
SmolVLM-256M. The other models have random weights. With --lerobot, one case of loader.py follows,
which has LeRobot's Lance back end beside ours.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from copies import copy, repeat
from recipe import overrides
from recordings import Content, fades, write_dataset
from stand_ins import save_vae

from robomill.artifacts.job import Job, execute
from robomill.artifacts.registry import find_step
from robomill.config.compose import compose_experiment
from robomill.pipeline.graph import plan_experiment
from robomill.pipeline.plan import with_upstream

SHORT = Content(
    cameras=["observation.images.top", "observation.images.wrist"],
    size=(96, 128),
    rows=(20, 40),
    tasks=[f"put object {number} in the drawer that is to its left" for number in range(500)],
    film=fades,
)
UNTRAINED = ["experiment=demo", "train.steps=0", "model.text=false"]
WIDE = ["model.width=768", "model.layers=6", "model.heads=12", "model.ffn_width=3072"]
BRIEFLY_SCORED = ["evaluate.clips=2", "evaluate.videos=0", "sampling.steps=1"]
Row = tuple[str, str, Path]
"""What the input is, the work of waits_timed.py, and its argument."""


@dataclass(frozen=True)
class Inputs:
    """Makes what the rows read, each thing once."""

    data: Path
    folder: Path

    @property
    def arm(self) -> Path:
        return self.data / "cr5_av1_5ep"

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (path := self.folder / name).exists():
            make(path)
        return path

    def short_episodes(self) -> Path:
        return self.made("short", lambda root: write_dataset(root, "v3.0", 500, SHORT))

    def droid(self) -> Path:
        return self.made("droid", lambda root: repeat(copy(self.data / "droid_v3_multi", root), 4))

    def job(self, step: str, source: Path, *words: str) -> Job:
        """Plans a step, and builds all that it reads."""
        places = [f"dataset.source={source}", f"results={self.folder / 'results'}"]
        plan = plan_experiment(compose_experiment([*words, *places]))
        wanted = next(spec for spec in plan.specs.values() if spec.step == step)
        needed = with_upstream(wanted.upstream, plan.specs)
        for spec in (spec for spec in plan.specs.values() if spec.id in needed):
            build(Job.read(plan.results.write_spec(spec)))
        return Job.read(plan.results.write_spec(wanted))

    def unbuilt(self, step: str, source: Path, *words: str) -> Path:
        """Returns the spec of a step that has all its inputs, and no earlier result to reuse."""
        job = self.job(step, source, *words)
        shutil.rmtree(job.out.parent, ignore_errors=True)
        return job.spec_file


def build(job: Job) -> Path:
    step = find_step(job.spec.step)
    execute(job, step.run, in_place=step.builds_in_place)
    return job.out


def checks(inputs: Inputs) -> Iterator[Row]:
    yield "5 episodes of AV1 640x480", "check", inputs.arm
    yield "32 episodes of 3 x AV1 320x192", "check", inputs.droid()
    yield "500 episodes of 2 x MPEG-4 128x96", "check", inputs.short_episodes()


def text_embeddings(inputs: Inputs) -> Iterator[Row]:
    words = ["experiment=demo", "text.length=512", "dataset.shard_size=500"]
    for name, source in {"3 prompts": inputs.arm, "502 prompts": inputs.short_episodes()}.items():
        yield f"T5-small, {name}", "step", inputs.unbuilt("text_embeddings", source, *words)


def captions(inputs: Inputs) -> Iterator[Row]:
    words = ["experiment=demo", "captions.describe=all"]
    for name, own in {
        "1 episode, 1 frame": ["dataset.episodes=[0]", "split.val_fraction=0"],
        "2 episodes, 2 frames each": ["dataset.episodes=[1,2]", "captions.frames=2"],
    }.items():
        spec = inputs.unbuilt("descriptions", inputs.arm, *words, *own)
        yield f"SmolVLM-256M, {name}", "step", spec


def latents(inputs: Inputs) -> Iterator[Row]:
    vae = inputs.made("vae", lambda folder: save_vae(folder, torch.device("cpu"), base_dim=8))
    words = [*UNTRAINED, "codec.kind=wan_vae", "codec.cache_latents=true"]
    words += [f"codec.wan_vae.source={vae}", "codec.wan_vae.folders=[]"]
    large = ["frames.height=192", "frames.width=256", "window.frames=17", "window.stride=64"]
    for name, own in {"5 x 48 x 48": ["window.stride=8"], "17 x 192 x 256": large}.items():
        spec = inputs.unbuilt("latents", inputs.arm, *words, *own)
        yield f"A narrow Wan VAE, clips of {name}", "step", spec


def checkpoints(inputs: Inputs) -> Iterator[Row]:
    for name, own in {"tiny": [], "wide": WIDE}.items():
        build(job := inputs.job("train", inputs.arm, *UNTRAINED, *own))
        yield _weights(name, job.out / "checkpoint"), "checkpoint", job.spec_file


def exports(inputs: Inputs) -> Iterator[Row]:
    for name, own in {"tiny": [], "wide": WIDE}.items():
        job = Job.read(inputs.unbuilt("export", inputs.arm, *UNTRAINED, *BRIEFLY_SCORED, *own))
        name = _weights(name, job.input("train") / "checkpoint")
        yield name, "step", job.spec_file
        yield name, "load", job.out


def _weights(name: str, checkpoint: Path) -> str:
    size = (checkpoint / "model.safetensors").stat().st_size
    return f"A {name} world model, {size / 1e6:.0f} MB of weights"


def evaluations(inputs: Inputs) -> Iterator[Row]:
    large = ["frames.height=192", "frames.width=256", "window.frames=9", "model.patch=4"]
    for name, own in {
        "64 clips of 5 x 48 x 48": ["evaluate.clips=64"],
        "8 clips of 9 x 192 x 256": ["evaluate.clips=8", *large],
    }.items():
        spec = inputs.unbuilt("evaluate", inputs.arm, *UNTRAINED, *own)
        yield f"A tiny world model, {name}", "step", spec


def rollouts(inputs: Inputs) -> Iterator[Row]:
    words = ["experiment=pusht_human", "size=tiny", "train.steps=0", "dataset.episodes=[0,1,2,3]"]
    for count in (2, 32):
        own = [*words, f"rollouts.episodes={count}"]
        spec = inputs.unbuilt("rollouts", inputs.data / "pusht_zarr", *own)
        yield f"A tiny FlashWAM, {count} episodes of Push-T", "step", spec


def cold_loaders(inputs: Inputs) -> Iterator[Row]:
    for size in ((96, 96), (192, 320)):
        words = overrides(inputs.droid(), inputs.folder / "results", 3, *size)
        job = inputs.job("train", inputs.droid(), *words, "window.frame_step=1")
        yield f"3 cameras of {size[0]} x {size[1]}", "cold_loader", job.spec_file


WORKS = {
    own.__name__: own
    for own in (
        checks,
        text_embeddings,
        captions,
        latents,
        checkpoints,
        exports,
        evaluations,
        rollouts,
        cold_loaders,
    )
}


def measure(name: str, work: str, argument: Path) -> None:
    command = [sys.executable, Path(__file__).with_name("waits_timed.py"), work, argument]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    for row, (imports, own, limit) in json.loads(done.stdout.splitlines()[-1]).items():
        ratios = f"{own / limit:.1f} | {(imports + own) / (imports + limit):.1f}"
        print(
            f"| {row} | {name} | {imports:.2f} | {own:.2f} | {limit:.2f} | {ratios} |", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("works", nargs="*", help=", ".join(WORKS))
    parser.add_argument("--keep", type=Path, help="a folder in which the inputs are reused")
    parser.add_argument("--lerobot", type=Path, help="an interpreter, as loader.py describes it")
    options = parser.parse_intermixed_args()
    print("| Work | Input | Libraries' import | robomill | Limit | Ratio | With the import |")
    print("|---" * 7 + "|")
    with TemporaryDirectory() as scratch:
        inputs = Inputs(options.data.absolute(), (options.keep or Path(scratch)).absolute())
        for work in options.works or WORKS:
            for row in WORKS[work](inputs):
                measure(*row)
    if options.lerobot:
        words = [options.lerobot, options.data, "av1-320x192", "--rounds=3"]
        subprocess.run([sys.executable, Path(__file__).with_name("loader.py"), *words], check=True)
