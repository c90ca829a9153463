"""The timed side of waits.py: one piece of work in a new process, with its limit.

    python benchmarks/waits_timed.py WORK ARGUMENT ...

The last line of its output is JSON: for each row, the CPU seconds of importing the libraries that
the limit needs too, of all that robomill does after that, and of the limit.
"""

import json
import os
import pkgutil
import resource
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

from robomill.utils.startup import collect_garbage_rarely

CODEC = "robomill.models.encoders.codec:LinearCodec"
MODELS = {  # by step: the libraries, and the calls in which the bare model runs
    "text_embeddings": (["transformers:T5EncoderModel"], ["transformers:T5EncoderModel.forward"]),
    "descriptions": (
        ["transformers:Idefics3ForConditionalGeneration", "transformers:AutoProcessor"],
        ["transformers:Idefics3ForConditionalGeneration.generate"],
    ),
    "latents": (
        ["diffusers:AutoencoderKLWan"],
        ["robomill.models.encoders.wan_vae:WanVae._encode"],
    ),
    "evaluate": (
        ["torch"],
        ["robomill.models.video.model:WorldModel.predict", f"{CODEC}._encode", f"{CODEC}._decode"],
    ),
    "rollouts": (
        ["torch"],
        ["robomill.models.wam.model:WorldActionModel.predict", f"{CODEC}._encode"],
    ),
    "export": (["torch"], []),
}


class Times(NamedTuple):
    imports: float
    work: float
    limit: float


def now() -> float:
    """The CPU seconds of this process and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def seconds(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def importing(*names: str) -> float:
    return seconds(lambda: list(map(pkgutil.resolve_name, names)))


@contextmanager
def timing(methods: list[str]) -> Iterator[list[float]]:
    """Yields a list that gets the CPU seconds of each call to these methods."""
    spent: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*arguments: Any, **named: Any) -> Any:
            start = time.thread_time()
            result = method(*arguments, **named)
            spent.append(time.thread_time() - start)
            return result

        return call

    with ExitStack() as patches:
        for name in methods:
            owner, _, method = name.rpartition(".")
            kind = pkgutil.resolve_name(owner)
            patches.enter_context(patch.object(kind, method, timed(getattr(kind, method))))
        yield spent


def step(spec: str) -> dict[str, Times]:
    """Runs a job as Snakemake does. Its limit is the time inside the model's own calls."""
    name = Path(spec).parent.name
    libraries, calls = MODELS[name]
    collect_garbage_rarely()
    imports, start = importing(*libraries), now()
    from robomill.artifacts.job import Job
    from robomill.steps.__main__ import main

    out = Job.read(Path(spec)).out
    with timing(calls) as spent:
        main(Path(spec))
    work = now() - start
    if name == "rollouts":
        spent.append(seconds(lambda: _replay(out / "episodes.parquet")))
    if name == "export":
        with TemporaryDirectory(dir=out.parent) as scratch:
            spent.append(seconds(lambda: _copy(out / "model.safetensors", Path(scratch, "copy"))))
    return {name: Times(imports, work, sum(spent))}


def _replay(episodes: Path) -> None:
    """Executes the same actions in the bare simulator, and draws what the policy saw."""
    import numpy as np
    import pyarrow.parquet as pq

    from robomill.envs.pusht.adapter import PushTEnvironment

    simulator = PushTEnvironment()
    execute = json.loads(episodes.with_name("metrics.json").read_text())["execute"]
    for episode in pq.read_table(episodes).to_pylist():
        simulator.reset(episode["seed"])
        for number, action in enumerate(np.array(episode["actions"])):
            if number % execute == 0:
                simulator.observe()
            simulator.step(action)


def _copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())


def check(source: str) -> dict[str, Times]:
    """Its limit is one decode of every frame, with no conversion to RGB."""
    imports, start = importing("av", "numpy", "pyarrow.parquet"), now()
    from robomill.cli.main import main

    with patch.object(sys, "argv", ["robomill", "check", source]), suppress(SystemExit):
        main()
    work = now() - start
    from staging import decode

    return {"check": Times(imports, work, seconds(lambda: deque(decode(Path(source)), maxlen=0)))}


def load(export: str) -> dict[str, Times]:
    """Its limit is safetensors' own loading of the weights into memory."""
    imports, start = importing("torch", "safetensors.torch"), now()
    import robomill

    model = robomill.load(export)
    work = now() - start
    limit = seconds(lambda: _read(Path(export, "model.safetensors")))
    del model  # only now, so that the limit gets fresh memory too
    return {"load": Times(imports, work, limit)}


def _read(*files: Path) -> list[Any]:
    from safetensors.torch import load_file

    return [tensor.clone() for file in files for tensor in load_file(file).values()]


def checkpoint(spec: str) -> dict[str, Times]:
    """Saves and resumes the weights, their average and AdamW's state, beside torch's own calls."""
    import torch

    from robomill.artifacts.job import Job
    from robomill.artifacts.run import Progress
    from robomill.checkpoint.save import AsyncCheckpointer
    from robomill.config.train_settings import TrainSettings
    from robomill.data.inputs import PreparedInputs
    from robomill.distributed import join_world
    from robomill.training.state import starting_train_state

    job = Job.read(Path(spec))
    settings, inputs = job.settings(TrainSettings), PreparedInputs.of(job)
    os.environ["RANK"] = "0"
    with join_world("cpu", settings.layout, 60) as world, TemporaryDirectory(dir=job.out) as run:
        state = starting_train_state(settings, inputs, None, world)
        for weight in state.model.parameters():
            weight.grad = torch.ones_like(weight)
        state.optimizer.step()
        state.optimizer.zero_grad()
        ours, theirs = Path(run, "step-1"), Path(run, "state.pt")
        saver = AsyncCheckpointer(state, world, job.spec)
        progress = Progress(step=1, steps_per_epoch=1, parameters=0)

        def save() -> None:
            saver.save(ours, progress)
            saver.finish()

        def save_plainly() -> None:
            """Also from a copy in host memory, which a GPU's state needs."""
            files = state.tensors().items()
            copies = {kind: {n: t.clone() for n, t in own.items()} for kind, own in files}
            with theirs.open("wb") as file:
                torch.save(copies, file)
                os.fsync(file.fileno())

        saving = Times(0, seconds(save), seconds(save_plainly))
        resumed = seconds(lambda: starting_train_state(settings, inputs, ours, world))
        return {"save": saving, "resume": Times(0, resumed, seconds(lambda: torch.load(theirs)))}


def cold_loader(spec: str) -> dict[str, Times]:
    """Reads each batch with the frames evicted from the page cache. Its limit is the same, warm.

    These seconds include the waits for the disk, but not those for a core.
    """
    from loader import BATCH, WINDOWS, read_ours, samples_of

    from robomill.artifacts.job import Job
    from robomill.config.training import TrainLength
    from robomill.data.sampler import StepSampler

    def clock() -> float:
        return (
            time.monotonic() - int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
        )

    job, rows = Job.read(Path(spec)), {}
    files = [file for shard in job.inputs("frames") for file in shard.glob("*.zarr/c.*")]
    for name, (window, steps) in list(WINDOWS.items())[:2]:
        samples = samples_of(job, window)
        order = StepSampler(samples.windows.counts, TrainLength(batch_size=BATCH), 0, 0)
        read_ours(samples, order, range(1, 2))
        spent = {"cold": 0.0, "warm": 0.0}
        for number in range(1, steps + 1):
            _evict(files)
            for cache in spent:
                start = clock()
                read_ours(samples, order, range(number, number + 1))
                spent[cache] += clock() - start
        rows[f"cold loader: {name}"] = Times(0, *spent.values())
    return rows


def _evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    work, *arguments = sys.argv[1:]
    works = {own.__name__: own for own in (step, check, load, checkpoint, cold_loader)}
    print("\n" + json.dumps(works[work](*arguments)))
