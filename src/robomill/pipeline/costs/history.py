"""Finds earlier jobs that did the same kind of work, and tells their time and size."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from statistics import median
from typing import NamedTuple

from robomill.artifacts.manifest import MANIFEST, Manifest, read_manifest
from robomill.artifacts.registry import find_step
from robomill.artifacts.run import Run
from robomill.artifacts.spec import Spec, digest, is_untrained, own_folder
from robomill.pipeline.plan import Plan
from robomill.utils.errors import RobomillError

MOST_MANIFESTS = 64  # of a step, the newest first
MODEL_KEYS = ("model", "samples")
SPEED_KEYS = (
    *("batch_size", "micro_batch", "precision", "recompute", "compile", "cuda_graph"),
    *("device", "lora", "freeze", "resident_frames"),
    *("optimizer", "frozen_precision", "fp8_skip", "offload_ema"),
)


class Measured(NamedTuple):
    """What an earlier job took, scaled to the episodes of a planned one."""

    seconds: float
    bytes: float


class History:
    """Compares planned jobs with the manifests in the results folder."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._results = plan, plan.results
        self._manifest = cache(self._read_manifest)
        self._by_work = cache(self._read_step)

    def measured(self, spec: Spec) -> Measured | None:
        """Returns the median over the earlier jobs that did the same work."""
        episodes, alike = self._episodes(spec), self._alike(spec)
        if not alike:
            return None
        shares = [(own, episodes / self._episodes(own.spec)) for own in alike]
        return Measured(
            median(own.seconds * share for own, share in shares),
            median(sum(own.files.values()) * share for own, share in shares),
        )

    def training_seconds(self, spec: Spec, steps: int) -> float | None:
        """Returns the time of `steps` more steps, at the speed of this run or of one like it.

        What an earlier job took besides its steps, such as compiling, is counted once.
        """
        for manifest in [*self._alike(spec), None]:
            run = Run(self._results.folder(own_folder((manifest.spec if manifest else spec).id)))
            with suppress(RobomillError):
                lines = map(json.loads, run.metrics_until(2**63).splitlines())
                # The first step compiles, and waits for the loader to start.
                if timed := [own for own in lines if own["step"] > 1 and "step_seconds" in own]:
                    each = median(own["step_seconds"] for own in timed)
                    besides = manifest.seconds - each * timed[-1]["step"] if manifest else 0
                    return each * steps + max(besides, 0)
        return None

    def _alike(self, spec: Spec) -> list[Manifest]:
        earlier = self._by_work(spec.step)
        return earlier.get(self._work(spec) or "", []) if earlier else []

    def _read_step(self, step: str) -> dict[str, list[Manifest]]:
        found: dict[str, list[Manifest]] = {}
        newest = sorted(self._finished(step), reverse=True)[:MOST_MANIFESTS]
        for manifest in filter(None, (self._manifest(artifact) for _, artifact in newest)):
            if work := self._work(manifest.spec):
                found.setdefault(work, []).append(manifest)
        return found

    def _finished(self, step: str) -> Iterator[tuple[float, str]]:
        for artifact in self._results.artifacts(step):
            with suppress(OSError):
                yield (self._results.folder(artifact) / MANIFEST).stat().st_mtime, artifact

    def _read_manifest(self, artifact: str) -> Manifest | None:
        with suppress(RobomillError, OSError):  # a damaged one is for other commands to report
            return read_manifest(self._results.folder(artifact))
        return None

    def _input(self, spec: Spec, role: str) -> Spec | None:
        artifact = spec.inputs[role][0]
        if artifact in self._plan.specs:
            return self._plan.specs[artifact]
        manifest = self._manifest(artifact)
        return manifest.spec if manifest else None

    def _episodes(self, spec: Spec) -> int:
        """Returns the size of a shard's job, and 1 for any other job."""
        if spec.step == "stage":
            return len(spec.config["shard"]["episodes"])
        is_shard = find_step(spec.step).groups_shards and "stage" in spec.inputs
        stage = self._input(spec, "stage") if is_shard else None
        return self._episodes(stage) if stage else 1

    def _work(self, spec: Spec) -> str | None:
        """Returns a key that is equal for jobs that do the same work, or None if it is unknown.

        It leaves out what only changes the numbers, such as a learning rate or a seed.
        """
        config, step = spec.config, find_step(spec.step)
        if spec.step == "stage":
            return digest([config["shard"].get(key) for key in ("root", "reader", "streams")])
        if spec.step == "train":
            speed = [config["train"].get(key) for key in SPEED_KEYS]
            gpus = [config.get("layout"), config.get("resources", {}).get("gpus")]
            return digest([_model(spec), speed, gpus, is_untrained(spec.id)])
        if spec.step == "preflight":
            return digest([_model(spec), spec.inputs.get("stage")])
        if "train" in spec.inputs:
            train = self._input(spec, "train")
            scoring = config if step.runs_on == "gpu" else None  # such as the number of clips
            return digest([_model(train), scoring]) if train else None
        if step.groups_shards and "stage" in spec.inputs:
            stage = self._input(spec, "stage")
            return digest([config, self._work(stage), spec.inputs.get("codec")]) if stage else None
        return digest([config, spec.inputs.get("stage"), spec.inputs.get("encoder")])


def _model(spec: Spec) -> list[object]:
    return [spec.config.get(key) for key in MODEL_KEYS]
