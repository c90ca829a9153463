"""Runs each step of a fine-tuning that uses a GPU, at full size and under a hard cap on memory.

    python benchmarks/memory.py CASE FOLDER [KEY=VALUE ...] [--prepare]
        [--gpu-memory GIB] [--steps text,latents,train,evaluate] [--train JSON] [--keep DIR]

It generates recordings in FOLDER, and takes them through the DAG up to preflight, which needs no
GPU. `--prepare` stops there. A FOLDER that is prepared needs neither Snakemake nor Hydra, and
`--train '{"offload_ema": false}'` then still changes keys of `train`.

Another process holds all of the GPU but `--gpu-memory`, so CUDA's context counts toward the cap as
on a card of that size. The weights are random, and those of the text encoder and the VAE have the
published shapes. Training validates and saves a checkpoint, which the evaluate step then scores.
With `--keep DIR` the run stays there, and a later call with `--steps resume` times a new rank from
its start to the end of its first step, with empty compiler caches.
Preflight and export use no GPU. With `size=tiny` all runs on a CPU, which measures nothing.
"""

import argparse
import gc
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple
from unittest.mock import patch

import stand_ins
import torch

from robomill.artifacts.job import Job
from robomill.artifacts.run import CHECKPOINT, Run
from robomill.config.cluster import ResourcesConfig
from robomill.config.model import Blueprint
from robomill.config.parallel import Layout
from robomill.config.samples import SampleConfig
from robomill.config.train_settings import TrainSettings
from robomill.data.inputs import PreparedInputs
from robomill.distributed import DistributedContext, join_world
from robomill.launch.heartbeat import Heartbeat
from robomill.launch.node import COMPILE_CACHES
from robomill.launch.supervisor import environment
from robomill.models.build import build_on_meta
from robomill.models.encoders.loading import clip_codec
from robomill.steps.evaluate import EvaluateStep
from robomill.training.trainer import Trainer
from robomill.utils.log import log_to


class Case(NamedTuple):
    cameras: int
    video: tuple[int, int, int]
    """Frames, height and width."""
    encoder: dict[str, Any] | None
    """The config of the published text encoder."""
    vae: dict[str, Any]
    keys: str


T5_11B = {"model_type": "t5", "d_model": 1024, "d_ff": 65536, "d_kv": 128, "num_heads": 128}
UMT5 = {"model_type": "umt5", "d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64}
ENCODER_LAYERS = 24
LORA = "train.lora.rank=16 train.frozen_precision=bf16 train.micro_batch=auto"
PI05 = (
    "experiment=robocasa_pi05 language.recipe=null language.fast=null model.insulate=false "
    "filter.require=[] language.tokenizer.source=openai-community/gpt2 "
    "language.bos=<|endoftext|> language.eos=<|endoftext|>"
)
CASES = {
    "cosmos_lora": Case(
        3, (44, 192, 320), T5_11B, {},
        f"experiment=droid_world_model train.batch_size=2 train.unit=windows {LORA}",
    ),
    "wan_lora": Case(1, (40, 256, 256), UMT5, {}, f"experiment=demo size=full {LORA}"),
    "flashwam_lora": Case(
        2, (40, 224, 224), UMT5, stand_ins.WAN_22_VAE,
        "experiment=pusht_flashwam train.checkpoint_unit=steps resources.cpus=8 "
        f"resources.env={{}} {LORA}",
    ),
    "pi05_lora": Case(3, (40, 224, 224), None, {}, f"{PI05} train.batch_size=32 {LORA}"),
    "pi05_full": Case(
        3, (40, 224, 224), None, {},
        f"{PI05} train.batch_size=36 train.optimizer=adamw_8bit train.offload_ema=true",
    ),
}  # fmt: skip
STEPS = 4  # to warm up, and again to time
SHARED = f"""model.weights=null resources.gpus=1 split.val_fraction=0.25 train.steps={2 * STEPS}
    train.log_every={STEPS} train.workers=4 checkpoints.trial_step=null monitor.snapshot_every=null
    validation.first_step=null validation.first_samples=0 validation.clips=8 validation.steps=2
    validation.loss_samples=32 sampling.steps=2 evaluate.clips=32 evaluate.videos=1
    frames.store=jpeg"""
STARTED = "BENCHMARK_STARTED"
BALLAST = """
import sys, torch
spare = torch.cuda.mem_get_info()[0] - int(float(sys.argv[1]) * 2**30)
held = torch.empty(spare, dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


def prepare(case: Case, folder: Path, keys: list[str]) -> None:
    from recipe import planned_jobs
    from recordings import Content, pans, write_dataset

    content = Content(
        cameras=[f"observation.images.{view:02d}" for view in range(case.cameras)],
        size=case.video[1:],
        rows=(case.video[0], case.video[0]),
        tasks=["Pick up the red cup on the left side of the table and put it in the sink."],
        film=pans,
    )
    write_dataset(folder / "data", "v2.1", 4, content)
    words = [f"dataset.source={folder / 'data'}", f"results={folder / 'results'}"]
    if case.encoder:
        narrow = case.vae | {"base_dim": 4, "decoder_base_dim": 4}
        encoders = {
            "codec.wan_vae": stand_ins.save_vae(folder / "vae", torch.device("cpu"), **narrow),
            "text.encoder": stand_ins.save_text_encoder(folder / "text", case.encoder["d_model"]),
        }
        for key, path in encoders.items():
            words += [f"{key}.source={path}", f"{key}.folders=[]", f"{key}.files=[]"]
    by_key = {w.partition("=")[0]: w for w in [*SHARED.split(), *case.keys.split(), *words, *keys]}
    command = [Path(sys.executable).with_name("robomill"), "run", *by_key.values()]
    subprocess.run([*command, "--", "--until", "preflight"], check=True)
    for step in ("evaluate", "train"):
        (job,) = planned_jobs(list(by_key.values()), step)
        (folder / f"{step}.json").symlink_to(job.spec_file.relative_to(folder))
    for weights in folder.rglob("model.safetensors"):  # the text encoder's, which are large
        weights.unlink()


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def capped(gib: float) -> Iterator[None]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", BALLAST, str(gib)], **pipes) as ballast:
        if not ballast.stdout.readline():
            sys.exit(f"The GPU does not have {gib:g} GiB free.")
        yield


@contextmanager
def measured(step: str, device: torch.device) -> Iterator[list[float]]:
    """Prints the peak. The block adds those that it has reset, in bytes."""
    peaks, started = [0.0], time.monotonic()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    yield peaks
    if device.type == "cuda":
        peaks.append(torch.cuda.max_memory_allocated())
    print(f"{step}: {max(peaks) / 2**30:.1f} GiB at most, {time.monotonic() - started:.0f} s")
    release()


def embed_text(config: dict[str, Any], tokenizer: Path, device: torch.device) -> None:
    """The table has the tokenizer's size, not the published one. It never reaches the GPU."""
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForTextEncoding

    from robomill.models.encoders.text_encoder import TextEncoder

    config = config | {"vocab_size": 32128, "num_layers": ENCODER_LAYERS}
    if device.type == "cpu":
        config |= {"num_layers": 2, "d_ff": 64, "d_model": 64}
    with torch.device("meta"):
        shapes = AutoModelForTextEncoding.from_config(AutoConfig.for_model(**config)).state_dict()
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(tokenizer, Path(scratch, "encoder"))
        (folder / "config.json").write_text(json.dumps(config))
        save_file(
            {
                name: torch.randn_like(like, device=device).mul(0.02).bfloat16().cpu()
                for name, like in shapes.items()
            },
            folder / "model.safetensors",
        )
        release()
        with measured("text_embeddings", device):
            TextEncoder(folder, 512, device).encode("Pick up the cup. " * 200)


def encode_window(job: Job, device: torch.device) -> None:
    clip = job.config("samples", SampleConfig).clip
    shape = (len(clip.cameras), clip.window.frames, clip.frames.height, clip.frames.width, 3)
    with measured("latents", device):
        video = torch.randint(256, shape, dtype=torch.uint8, device=device)
        clip_codec(clip, job.input("codec")).to(device).encode(video)


def host_weights(blueprint: Blueprint) -> dict[str, torch.Tensor]:
    """All are views of one random tensor, since drawing billions of values takes a minute."""
    shapes = build_on_meta(blueprint).state_dict()
    pool = torch.randn(max(like.numel() for like in shapes.values())).mul_(0.02)
    return {n: pool[: t.numel()].view(t.shape) if t.is_meta else t for n, t in shapes.items()}


def train(job: Job, world: DistributedContext, scratch: Path) -> None:
    run, settings = Run(job.out.parent), job.settings(TrainSettings)
    job.out.mkdir(parents=True)
    with measured("train, with validation and a save", world.device) as peaks:
        with patch("robomill.training.state.init_weights", lambda own, *_: host_weights(own)):
            inputs, heartbeat = PreparedInputs.of(job), Heartbeat(scratch, 0)
            trainer = Trainer(settings, inputs, run, job.spec, world, heartbeat)
        trainer.train()
        del trainer
        lines = list(map(json.loads, run.metrics.read_text().splitlines()))
        peaks += [line.get("gpu_peak_mib/0", 0) * 2**20 for line in lines]
    print(f"  {lines[-1]['step_seconds']:.4g} s a step of {settings.train.batch_size} samples")
    (job.out / CHECKPOINT).symlink_to(run.checkpoint(lines[-1]["step"]))


def resume(job: Job, world: DistributedContext, scratch: Path) -> None:
    inputs, run, started = PreparedInputs.of(job), Run(job.out.parent), float(os.environ[STARTED])
    print(f"resume: imported after {time.time() - started:.1f} s")
    settings, heartbeat = job.settings(TrainSettings), Heartbeat(scratch, 0)
    trainer = Trainer(settings, inputs, run, job.spec, world, heartbeat)
    print(f"  loaded step {trainer.saved_step} after {time.time() - started:.1f} s")
    step = trainer.saved_step + 1
    batches = next(trainer._batches(range(step, step + 1)))
    float(trainer.train_state.train_step(step, batches)["grad_norm"])
    print(f"  took a step after {time.time() - started:.1f} s")


def run_steps(case: Case, options: argparse.Namespace, world: DistributedContext) -> None:
    device, steps = world.device, options.steps.split(",")
    if case.encoder and "text" in steps:
        embed_text(case.encoder, options.folder / "text", device)
    with nullcontext(options.keep) if options.keep else TemporaryDirectory() as folder:
        scratch = Path(folder)
        jobs = (Job.read((options.folder / f"{s}.json").resolve()) for s in ("train", "evaluate"))
        training, scoring = (
            replace(own, out=scratch / own.spec.id, copies=scratch) for own in jobs
        )
        training.spec.config["train"].update(options.train)
        if steps == ["resume"]:
            resume(training, world, scratch)
            return
        if training.config("samples", SampleConfig).clip.codec.kind == "wan_vae":
            (codec,) = training.spec.inputs["codec"]
            stand_ins.save_vae(scratch / codec, device, **case.vae)  # in place of the narrow one
        if training.has("codec") and "latents" in steps:
            encode_window(training, device)
        if "train" in steps:
            train(training, world, scratch)
        if "evaluate" in steps:
            scoring.out.mkdir(parents=True)
            with measured("evaluate", device):
                EvaluateStep().run(scoring)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--gpu-memory", type=float)
    parser.add_argument("--steps", default="text,latents,train,evaluate")
    parser.add_argument("--train", type=json.loads, default={})
    parser.add_argument("--keep", type=lambda path: Path(path).resolve())
    options = parser.parse_args()
    if "resume" in options.steps and not (options.keep and options.steps == "resume"):
        parser.error("resume is a call of its own, with the --keep of one that trained.")
    if "evaluate" in options.steps and "train" not in options.steps:
        parser.error("evaluate needs train among --steps.")
    if not (spec := options.folder / "train.json").exists():
        prepare(CASES[options.case], options.folder, options.keys)
    elif options.keys:
        parser.error(f"{options.folder} is prepared already. Name another for other keys.")
    if options.prepare:
        return
    job = Job.read(spec.resolve())
    wanted = environment(job.config("resources", ResourcesConfig))
    if STARTED not in os.environ:  # some variables count only if a process starts with them
        wanted |= {"RANK": "0", "LOCAL_RANK": "0", STARTED: str(time.time())}
        if options.steps == "resume":
            wanted |= {name: mkdtemp(dir=options.keep) for name in COMPILE_CACHES}
        keyless = [word for word in sys.argv if word not in options.keys]
        os.execve(sys.executable, [sys.executable, *keyless], wanted)
    log_to("stdout")
    with (
        capped(options.gpu_memory) if options.gpu_memory else nullcontext(),
        join_world("auto", job.config("layout", Layout), 60) as world,
    ):
        name = torch.cuda.get_device_name() if world.device.type == "cuda" else "a CPU"
        print(f"{options.case} on {name}, torch {torch.__version__}")
        run_steps(CASES[options.case], options, world)


if __name__ == "__main__":
    main()
