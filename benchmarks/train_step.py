"""Times optimiser steps of a recipe at its full size on one GPU, with random weights and data.

    python benchmarks/train_step.py describe experiment=NAME [KEY=VALUE ...] > recipe.json
    python benchmarks/train_step.py measure recipe.json [--as-shard]

Only `describe` needs Hydra. The GPU takes one rank's share of the batch, and holds the whole model.
With --as-shard it holds one shard, and torch fakes the other ranks: then only the memory is real.
"""

import json
import sys
import tempfile
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from robomill.config.base import parse, plain
from robomill.config.experiment import Experiment
from robomill.config.model import Blueprint, ChannelStats
from robomill.config.samples import ClipConfig, Streams
from robomill.features.codec import Codec
from robomill.features.codecs import clip_codec
from robomill.plan.samples import derive_samples
from robomill.training.compiling import compile_block
from robomill.training.learner import Learner
from robomill.training.world import World

WAN_21_VAE = {"z_dim": 16, "dim_mult": [1, 2, 4, 4], "temperal_downsample": [False, True, True]}
WAN_22_VAE = WAN_21_VAE | {
    "z_dim": 48,
    "latents_mean": [0.0] * 48,
    "latents_std": [1.0] * 48,
    "base_dim": 160,
    "decoder_base_dim": 256,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
}
CHANNELS = 7  # of the action, and of the state
WARM_UP, STEPS = 2, 4


def describe(words: list[str]) -> None:
    from robomill.plan.compose import compose_experiment

    config = compose_experiment(["dataset.source=none", *words]).experiment
    if config.language:
        sys.exit("pi0.5 is timed through its train job: docs/performance.md has the command.")
    print(json.dumps(plain(config)))


def measure(config: Experiment, as_shard: bool) -> None:
    layout, blueprint = config.layout, blueprint_of(config)
    size = config.train.batch_size // layout.readers
    if as_shard:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", FakeStore(), rank=0, world_size=layout.ranks)
        World.host_group = lambda self: None
        World.gather = lambda self, values: torch.as_tensor(values).double()[None]
    else:
        layout = replace(layout, nodes=1, ranks=1, shard_size=1, context=1)
    world = World(0, torch.device("cuda", 0), layout, timedelta(minutes=10))
    codec = (
        None if config.codec.cache_latents else random_vae(config, blueprint.samples.clip).cuda()
    )
    learner = Learner(blueprint, config.train, world, config.parallel.unsharded, codec)
    learner.begin(seed=0)
    for block in learner.model.blocks if config.train.compile else []:
        compile_block(block)
    batch = random_batch(config, blueprint, size)
    for step in range(1, WARM_UP + STEPS + 1):
        started = time.perf_counter()
        figures = {k: round(v.item(), 4) for k, v in learner.optimise(step, [batch]).items()}
        torch.cuda.synchronize()
        print(f"step {step}: {time.perf_counter() - started:.2f} s, {figures}", flush=True)
    if codec:
        started = time.perf_counter()
        codec.encode(batch["video"].cuda())
        torch.cuda.synchronize()
        print(f"of which the VAE: {time.perf_counter() - started:.2f} s")
    count = sum(weight.numel() for weight in learner.model.parameters())
    print(f"{count:,} parameters, {size} samples a step, on {torch.cuda.get_device_name()}")
    print(f"peak: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


def vae_of(config: Experiment) -> dict[str, object]:
    return WAN_22_VAE if "Wan2.2" in config.codec.wan_vae.source else WAN_21_VAE


def blueprint_of(config: Experiment) -> Blueprint:
    needs = config.model.needs
    streams = Streams(cameras=list(map(str, range(needs.cameras))), action="action", state="state")
    keys = ["min", "max", "mean", "std", "q01", "q99", "constant"]
    stats = ChannelStats(**dict.fromkeys(keys, [0] * CHANNELS))
    is_cosmos = getattr(config.model, "backbone", None) == "cosmos"
    return Blueprint(
        model=config.model,
        model_version=config.model.version,
        samples=derive_samples(
            config, streams, vae_of(config) | {"_class_name": "AutoencoderKLWan"}
        ),
        action_stats=stats if needs.actions else None,
        state_stats=stats if needs.state else None,
        text_channels=1024 if is_cosmos else 4096,  # T5-11B's, UMT5's
    )


def random_vae(config: Experiment, clip: ClipConfig) -> Codec:
    from diffusers import AutoencoderKLWan

    with tempfile.TemporaryDirectory() as folder:
        AutoencoderKLWan(**vae_of(config)).save_pretrained(folder)
        return clip_codec(clip, Path(folder))


def random_batch(config: Experiment, blueprint: Blueprint, size: int) -> dict[str, torch.Tensor]:
    clip, needs = blueprint.samples.clip, config.model.needs
    batch = {
        "seed": torch.arange(size),
        "text": torch.randn(size, config.text.length, blueprint.text_channels).half(),
    }
    if needs.actions:
        batch["actions"] = torch.rand(size, clip.window.action_steps, CHANNELS)
    if needs.state:
        batch["state"] = torch.rand(size, CHANNELS)
    if clip.window.pad:
        batch["length"] = torch.randint(1, clip.window.rows + 1, (size,))
    for pictures, latents in [("video", "latents"), ("control_video", "control")][
        : 1 + bool(needs.control)
    ]:
        if config.codec.cache_latents:
            batch[latents] = torch.randn(size, clip.latent_views, *clip.latent_shape)
        else:
            shape = (clip.window.frames, clip.frames.height, clip.frames.width, 3)
            batch[pictures] = torch.randint(256, (size, needs.cameras, *shape), dtype=torch.uint8)
    return batch


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["describe", *words]:
            describe(words)
        case ["measure", path, *flags] if flags in ([], ["--as-shard"]):
            measure(parse(Experiment, json.loads(Path(path).read_text())), bool(flags))
        case _:
            sys.exit(__doc__)
