"""Times a prediction through `robomill.load` at full size on one GPU, beside its peer.

    python benchmarks/predict.py droid|gr1|pi05 FOLDER [KEY=VALUE ...] [--only prepare|ours]
        [--profile] [--whole] [--server]

Ours goes from a raw observation to frames or actions, first as it loads and then compiled. Weights
are random. FOLDER holds the composed recipe; once it is there, Hydra is not needed. With
`size=tiny` among the keys, it also runs on a CPU.

--profile  lists the kernels of one compiled call, and the host's work around them
--whole    runs all of gr1's steps, which takes minutes. Otherwise its time is computed from two
           shorter clips.
--server   also times pi05 through the websocket server, on loopback
"""

import argparse
import asyncio
import cProfile
import gc
import pstats
import re
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import predict_peers
import random_exports
import torch
from random_exports import CHANNELS, TASK
from train_step import KINDS_OF_KERNEL

import robomill
from robomill.checkpoint.blueprint import read_blueprint
from robomill.config.diffusion import SamplingConfig
from robomill.config.export import SETTINGS
from robomill.inference.export_lookup import read_settings
from robomill.inference.predictor import Predictor
from robomill.launch.device import best_device
from robomill.models.diffusion.flow import sampling_levels

WRITTEN = 24  # tokens of a subtask. Random weights write until `language.length` stops them.
CASES = {  # the keys, and the size of the cameras' images
    "droid": ("experiment=droid_world_model sampling.steps=10", (180, 320)),
    "gr1": ("experiment=gr1_video2world", (432, 768)),
    "pi05": (f"experiment=robocasa_pi05 window.chunk=50 language.length={WRITTEN}", (480, 640)),
}
SHORT = (1, 3)  # the steps of the clips from which a long one's time is computed
Work = Callable[[], object]


def seconds(work: Work, calls: int = 1, warm_up: int = 0) -> float:
    """Returns the median. Each kind of work ends by reading its result on the host."""
    times = []
    for _ in range(warm_up + calls):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_up:])


def report(what: str, took: float, peer: float | None = None, tokens: int = 0) -> float:
    line = f"{what}: {1000 * took:,.1f} ms"
    line += f", {tokens / took:.0f} tokens a second" if tokens else ""
    print(line + (f", {peer / took:.2f} times the peer" if peer else ""), flush=True)
    return took


def observation_for(model: Predictor) -> dict[str, Any]:
    random, seen = np.random.default_rng(0), {"task": TASK}
    for key, entry in model.processor.inputs.items():
        if entry.kind == "camera":
            shape = (entry.shape[0], *model.checks.recordings.cameras[key].shapes[0], 3)
            seen[key] = random.integers(256, size=shape, dtype=np.uint8)
        else:
            seen[key] = random.uniform(-1, 1, (*entry.shape[:-1], CHANNELS))
    return seen


def time_clip(export: Path, vae_width: int, options: argparse.Namespace) -> None:
    blueprint, sampling = read_blueprint(export), read_settings(export).sampling
    is_computed = options.case == "gr1" and not options.whole
    first = replace(sampling, steps=SHORT[0] if is_computed else sampling.steps)

    def clip_seconds(generate: Callable[[SamplingConfig], object], calls: int) -> float:
        if not is_computed:
            return seconds(partial(generate, sampling), 1 if options.whole else calls)
        one, other = (seconds(partial(generate, replace(sampling, steps=n))) for n in SHORT)
        step = (other - one) / (SHORT[1] - SHORT[0])
        print(f"  {SHORT[0]} and {SHORT[1]} steps take {one:.2f} and {other:.2f} s")
        return one + step * (sampling.steps - SHORT[0])

    def passes(own: SamplingConfig) -> int:
        return (len(sampling_levels(blueprint.model.flow, own)) - 1) * (1 + (own.guidance != 1))

    print(f"{sampling.steps} steps are {passes(sampling)} passes through the transformer.")
    what, peer = "computed" if is_computed else "measured", None
    if options.only != "ours":
        theirs = predict_peers.diffusers_clip(blueprint, best_device(), vae_width)
        theirs(1)
        peer = report(f"diffusers, {what}", clip_seconds(lambda own: theirs(passes(own)), 3))
        theirs = None
        gc.collect()
    model = robomill.load(export)
    pipeline, seen = model._predictor.pipeline, observation_for(model._predictor)

    def ours(own: SamplingConfig) -> object:
        pipeline.sampling = own
        return model.predict(seen)

    warm_up = partial(ours, replace(sampling, steps=1))
    report("robomill, a first clip of 1 step", seconds(warm_up))
    if not is_computed:
        report(f"robomill, {what}", clip_seconds(ours, 1), peer)
    pipeline.compile()
    report("robomill compiled, a first clip of 1 step", seconds(warm_up))
    report(f"robomill compiled, {what}", clip_seconds(ours, 5), peer)
    if options.profile:
        profile(partial(ours, first))


def time_policy(export: Path, options: argparse.Namespace) -> None:
    blueprint, steps = read_blueprint(export), read_settings(export).sampling.steps
    peers: list[float | None] = [None, None]
    if options.only != "ours":
        theirs = predict_peers.transformers_actions(blueprint, steps, best_device())
        peers[0] = report(f"transformers, {steps} steps", seconds(theirs, 3, 1))
        theirs = predict_peers.transformers_text(blueprint, WRITTEN, best_device())
        peers[1] = report("transformers, a subtask", seconds(theirs, 3, 1), tokens=WRITTEN)
        del theirs
    for compiles in (False, True):
        gc.collect()
        model, name = robomill.load(export, compile=compiles), "robomill" + " compiled" * compiles
        seen = observation_for(model._predictor)
        act = partial(model.predict, seen | {"subtask": "Pick up the red cup"})
        write = partial(model.write, seen, model._predictor.pipeline.prompt_builder.subtask_branch)
        report(f"{name}, the first chunk", seconds(act))
        report(f"{name}, {steps} steps", seconds(act, 30, 2), peers[0])
        report(f"{name}, the first subtask", seconds(write))
        report(f"{name}, a subtask", seconds(write, 5, 2), peers[1], WRITTEN)
    if options.server:
        report("robomill compiled, by websocket", asyncio.run(served(model._predictor, *act.args)))
    if options.profile:
        profile(act)
        profile(write)


async def served(model: Predictor, observation: dict[str, Any]) -> float:
    """Returns the time from a client's observation to its actions, with packing and unpacking."""
    from websockets.sync.client import connect

    from robomill.inference.protocol import pack, unpack
    from robomill.inference.served_policy import ServedPolicy
    from robomill.inference.server import serving

    def client(port: int) -> float:
        with connect(f"ws://127.0.0.1:{port}", compression=None, proxy=None) as connection:

            def ask() -> object:
                connection.send(pack(observation))
                if isinstance(reply := connection.recv(), str):
                    raise robomill.RobomillError(reply)
                return unpack(reply)

            connection.recv()  # the greeting
            return seconds(ask, 30, 2)

    with socket.socket() as place:
        place.bind(("127.0.0.1", 0))
        async with serving(ServedPolicy(model), place, key=None, most_bytes=2**26):
            return await asyncio.to_thread(client, place.getsockname()[1])


def profile(work: Work) -> None:
    with torch.profiler.profile(acc_events=True) as recorded:
        work()
    device, kinds = best_device().type.upper(), Counter[str]()
    events = [
        (event.self_device_time_total or event.self_cpu_time_total, event.count, event.key)
        for event in recorded.key_averages()
        if event.device_type.name == device and not event.is_user_annotation
    ]
    for us, _, name in events:
        kinds[next(k for k, words in KINDS_OF_KERNEL.items() if re.search(words, name))] += us
    parts = ", ".join(f"{kind} {us / 1000:.1f}" for kind, us in kinds.most_common())
    print(f"{sum(e[1] for e in events)} kernels take {kinds.total() / 1000:.1f} ms: {parts}")
    for us, count, name in sorted(events, reverse=True)[:18]:
        print(f"{us / 1000:9.2f} ms {count:6} x {us / count:8.1f} us  {name[:80]}")
    with cProfile.Profile() as host:
        work()
    functions = pstats.Stats(host).get_stats_profile().func_profiles
    slowest = sorted(functions.items(), key=lambda item: -item[1].tottime)[:8]
    print("The host, with its waits:", ", ".join(f"{n} {f.tottime:.3f} s" for n, f in slowest))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--only", choices=["prepare", "ours"])
    for flag in ("--profile", "--whole", "--server"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    prepared, (keys, picture) = options.folder / options.case, CASES[options.case]
    if not (prepared / SETTINGS).exists():
        random_exports.prepare([*keys.split(), *options.keys], picture, prepared)
    elif options.keys:
        parser.error(f"{prepared} is prepared already. Name another folder for other keys.")
    if options.only == "prepare":
        return
    device = best_device()
    name, vae_width = (torch.cuda.get_device_name(), 96) if device.type == "cuda" else ("a CPU", 4)
    print(f"{options.case} on {name}, torch {torch.__version__}")
    with random_exports.completed(prepared, device, vae_width) as export:
        if options.case == "pi05":
            time_policy(export, options)
        else:
            time_clip(export, vae_width, options)


if __name__ == "__main__":
    main()
