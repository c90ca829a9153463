"""Times a recipe's training at full size on one GPU, beside its peer.

    python benchmarks/train_step.py RECIPE FOLDER [KEY=VALUE ...] [--only prepare|ours]
        [--lerobot PYTHON]

It generates recordings in FOLDER, and takes them through the DAG up to preflight, which needs no
GPU. A FOLDER that is prepared is used as it is, and needs neither Snakemake nor Hydra. The real
trainer then takes one GPU's share of the recipe's batch, from random weights: on cached latents,
and again with the VAE in the step. Its own metrics are reported, and it saves no checkpoint.

The peers are diffusers, transformers, and for `my_arm` LeRobot's ACT. `--lerobot` names an
interpreter that has LeRobot; loader.py says how to install it.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import stand_ins
import torch
import train_peers

from robomill.artifacts.job import Job
from robomill.artifacts.run import Run
from robomill.config.cluster import ResourcesConfig
from robomill.config.parallel import Layout
from robomill.config.samples import SampleConfig
from robomill.config.train_settings import TrainSettings
from robomill.config.training import TrainConfig
from robomill.data.dataset import WindowDataset
from robomill.data.inputs import PreparedInputs, new_blueprint
from robomill.distributed import DistributedContext, join_world
from robomill.launch.heartbeat import Heartbeat
from robomill.launch.supervisor import environment
from robomill.training.trainer import Trainer


class Case(NamedTuple):
    samples: int
    cameras: int
    video: tuple[int, int, int]
    """Frames, height and width."""
    sentences: int
    """Of a prompt, as long as the recipe's own are."""
    text_channels: int | None
    steps: int
    """To warm up, and again to time. The loader is never so many ahead, so it must keep up."""
    keys: str


CASES = {
    "gr1_video2world": Case(1, 1, (93, 432, 768), 2, 1024, 4, "train.workers=2"),
    "driving_canny": Case(
        1, 11, (2, 704, 1280), 4, 4096, 4,
        "train.workers=2 filter.balance=null captions.describe=none",
    ),
    "droid_world_model": Case(2, 3, (41, 192, 320), 1, 1024, 8, ""),
    "robocasa_pi05": Case(
        36, 3, (100, 256, 256), 4, None, 8,
        "language.recipe=null language.fast=null model.insulate=false train.ema=null "
        "filter.require=[] language.tokenizer.source=openai-community/gpt2 "
        "language.bos=<|endoftext|> language.eos=<|endoftext|>",
    ),
    "my_arm": Case(
        32, 3, (300, 480, 640), 1, None, 200,
        "init=random window.chunk=30 train.steps=1000 train.checkpoint_every=1000 "
        "train.resident_frames=false",
    ),
}  # fmt: skip
SENTENCE = "Pick up the red cup on the left side of the table and put it in the sink."  # 18 tokens
KINDS_OF_KERNEL = {
    "attention": "sdpa|fmha|flash",
    "convolutions": "implicit_|fprop",
    "matrix products": "nvjet|gemm|cutlass",
    "optimiser": "multi_tensor",
    "between them": "",
}


def prepare(recipe: str, folder: Path, keys: list[str]) -> None:
    from recipe import planned_jobs
    from recordings import Content, pans, write_dataset

    case, cpu, data = CASES[recipe], torch.device("cpu"), folder / "data"
    content = Content(
        cameras=[f"observation.images.{view:02d}" for view in range(case.cameras)],
        size=case.video[1:],
        rows=(case.video[0], case.video[0]),
        tasks=[" ".join([SENTENCE] * case.sentences)],
        film=pans,
        attributes={"rain": False},  # by which driving_canny chooses its validation sets
    )
    write_dataset(data, "v2.1", min(case.samples, 4), content)
    words = [f"experiment={recipe}", f"dataset.source={data}", f"results={folder / 'results'}"]
    words += ["model.weights=null", "resources.gpus=1", "split.val_fraction=0", "train.prefetch=1"]
    words += [f"train.batch_size={case.samples}", f"train.log_every={case.steps}"]
    words += ["validation.first_samples=0", "monitor.snapshot_every=null"]
    if case.text_channels:
        encoders = {  # a narrow VAE gives latents of the same shape
            "codec.wan_vae": stand_ins.save_vae(folder / "vae", cpu, base_dim=2),
            "text.encoder": stand_ins.save_text_encoder(folder / "text", case.text_channels),
        }
        for key, path in encoders.items():
            words += [f"{key}.source={path}", f"{key}.folders=[]", f"{key}.files=[]"]
        words.append("codec.cache_latents=true")
    words += [*case.keys.split(), *keys]
    command = [Path(sys.executable).with_name("robomill"), "run", *words]
    subprocess.run([*command, "--", "--until", "preflight"], check=True)
    (job,) = planned_jobs(words, "train")
    (folder / "train.json").symlink_to(job.spec_file.relative_to(folder))


class TimedTrainer(Trainer):
    def time(self, what: str, peer: float | None) -> None:
        self.last_step = self.saved_step + 2 * self.config.log_every
        self.train()
        self.saved_step = self.last_step
        found = json.loads(self.run.metrics.read_text().splitlines()[-1])
        seconds = found["step_seconds"]
        # What a CUDA graph keeps is reserved, and does not count as allocated.
        mib = found.get("gpu_reserved_mib/0" if self.config.cuda_graph else "gpu_peak_mib/0", 0)
        print(
            f"robomill, {what}: {seconds:.4g} s, {mib / 1024:.1f} GiB, "
            f"MFU {found.get('mfu', 0):.1%}, data wait {found['data_wait']:.2%}"
            + (f", {peer / seconds:.2f} times the peer" if peer else "")
        )
        self._profile()

    def _profile(self) -> None:
        batches = next(self._batches(range(1, 2)))
        with torch.profiler.profile(acc_events=True) as profile:
            float(self.train_state.train_step(1, batches)["grad_norm"])
        self.flops.of_step()
        times: Counter[str] = Counter()
        for event in profile.key_averages():
            if event.device_type.name == "CUDA" and not event.is_user_annotation:
                kinds = (k for k, words in KINDS_OF_KERNEL.items() if re.search(words, event.key))
                times[next(kinds)] += round(event.device_time_total)
        print("  kernels:", ", ".join(f"{k} {us / 1e6:.3g} s" for k, us in times.most_common()))

    def _save(self, step: int, is_scheduled: bool) -> None:
        pass


def act_step(job: Job, python: str, encoder: str, size: int) -> train_peers.Timing:
    """The encoder, the batch, the cameras and the chunk are those of the recipe."""
    blueprint = new_blueprint(job.settings(TrainSettings), PreparedInputs.of(job))
    clip = blueprint.samples.clip
    shape = [size, len(clip.cameras), *clip.canvas, clip.window.action_steps]
    shape += [blueprint.action_channels, blueprint.state_channels]
    command = [python, Path(__file__).with_name("act_peer.py"), encoder, *map(str, shape)]
    return train_peers.Timing(*json.loads(subprocess.check_output(command).splitlines()[-1]))


def time_peer(job: Job, lerobot: str) -> dict[str, float]:
    size, samples = job.config("train", TrainConfig).batch_size, job.config("samples", SampleConfig)
    if encoder := job.spec.config["model"].get("encoder"):
        name, step = "LeRobot's ACT", act_step(job, lerobot, encoder, size)
    elif samples.language:
        name, step = "transformers", train_peers.transformers_step(size, samples.clip)
    else:
        backbone = job.spec.config["model"]["backbone"]
        name, step = "diffusers", train_peers.diffusers_step(backbone, size, samples.clip)
    print(f"{name}, {step.how}: {step.seconds:.4g} s, {step.gib:.1f} GiB")
    train_peers.release()
    if samples.clip.codec.kind == "pixels":
        return {"step": step.seconds}
    encoding = train_peers.diffusers_encoding(size * samples.clip.latent_views, samples.clip)
    encoding *= 2 if samples.control else 1
    print(f"diffusers, the VAE in bf16: {encoding:.3f} s more")
    train_peers.release()
    return {"step": step.seconds, "with VAE": step.seconds + encoding}


def time_ours(job: Job, world: DistributedContext, scratch: Path, peer: dict[str, float]) -> None:
    job = replace(job, out=scratch / "run/target", copies=scratch)
    job.out.mkdir(parents=True)
    for codec in job.spec.inputs.get("codec", []):  # in place of the narrow one
        stand_ins.save_vae(scratch / codec, world.device)
    settings, inputs, run = job.settings(TrainSettings), PreparedInputs.of(job), Run(job.out.parent)
    with patch("robomill.training.state.init_weights") as init_weights:
        init_weights.side_effect = lambda own, *_: stand_ins.random_weights(own, world.device)
        trainer = TimedTrainer(settings, inputs, run, job.spec, world, Heartbeat(scratch, 0))
    trainer.time("cached latents" if job.has("latents") else "from video", peer.get("step"))
    if job.has("latents"):
        trainer.samples = WindowDataset(
            inputs, trainer.train_state.model.blueprint, "train", pixels=True
        )
        trainer.time("VAE in the step", peer.get("with VAE"))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("recipe", choices=CASES)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--only", choices=["prepare", "ours"])
    parser.add_argument("--lerobot", default=sys.executable)
    options = parser.parse_args()
    if not (spec := options.folder / "train.json").exists():
        prepare(options.recipe, options.folder, options.keys)
    elif options.keys:
        parser.error(f"{options.folder} is prepared already. Name another for other keys.")
    if options.only == "prepare":
        return
    job = Job.read(spec.resolve())
    wanted = environment(job.config("resources", ResourcesConfig))
    wanted |= {"RANK": "0", "LOCAL_RANK": "0"}
    if wanted != os.environ:  # some variables count only if a process starts with them
        keyless = [word for word in sys.argv if word not in options.keys]
        os.execve(sys.executable, [sys.executable, *keyless], wanted)
    with TemporaryDirectory() as scratch, join_world("cuda", job.config("layout", Layout), 60) as w:
        print(f"{options.recipe} on {torch.cuda.get_device_name()}, torch {torch.__version__}")
        time_ours(job, w, Path(scratch), {} if options.only else time_peer(job, options.lerobot))


if __name__ == "__main__":
    main()
