"""Computes validation losses and samples on fixed held-out clips, split among the ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from robomill.config.diffusion import SamplingConfig
from robomill.config.train_settings import TrainSettings
from robomill.data.dataset import WindowDataset
from robomill.data.inputs import PreparedInputs
from robomill.data.sampler import SampleIndex, fixed_draws
from robomill.distributed import DistributedContext
from robomill.evaluation.eval_set import EvalSet, open_lpips
from robomill.evaluation.metrics import MetricAccumulator, within_episodes
from robomill.evaluation.videos import Scene
from robomill.inference.pipeline import InferencePipeline
from robomill.launch.heartbeat import Heartbeat
from robomill.training.failures import NotFiniteError
from robomill.training.state import TrainState


class _AskedToStopError(Exception):
    """A stop was requested during validation. All ranks raise it at once."""


class Validator:
    """Evaluates the EMA weights, or the live ones without an EMA, on the validation split."""

    def __init__(
        self,
        settings: TrainSettings,
        inputs: PreparedInputs,
        train_state: TrainState,
        world: DistributedContext,
        heartbeat: Heartbeat,
    ) -> None:
        self.config = config = settings.validation
        self._train_state = train_state
        self._world = world
        self._heartbeat = heartbeat
        self._held_out = WindowDataset(inputs, train_state.model.blueprint, "val")
        self._eval_sets = (
            list(self._open_sets(inputs, settings.sampling))
            if config.clips and self._held_out.windows
            else []
        )
        self._lpips = open_lpips(inputs.lpips_trunk, world.device) if self._eval_sets else None

    def is_due(self, step: int) -> bool:
        """Returns whether the config schedules a validation at this step."""
        return step % self.config.every == 0 or step == self.config.first_step

    @torch.no_grad()
    def run(self, micro_batch_size: int) -> tuple[dict[str, float], list[Scene]]:
        """Returns the metrics and, on the main rank only, the scenes for videos.

        If asked to stop, it returns empty results, to leave time for a checkpoint.
        """
        train_state, scenes = self._train_state, list[Scene]()
        train_state.model.eval()
        try:
            with train_state.ema.swapped_in() if train_state.ema else nullcontext():
                figures = self._losses(micro_batch_size)
                for eval_set in self._eval_sets:
                    figures |= self._sample(eval_set, micro_batch_size, scenes)
        except _AskedToStopError:
            return {}, []
        finally:
            train_state.model.train()
        if not all(map(math.isfinite, figures.values())):
            raise NotFiniteError(f"Validation gave {figures}", self._heartbeat.step, None)
        if self._eval_sets and self.config.videos:
            scenes = [scene for part in self._world.collect(scenes) for scene in part]
        return figures, scenes

    def _open_sets(self, inputs: PreparedInputs, sampling: SamplingConfig) -> Iterator[EvalSet]:
        config, train_state = self.config, self._train_state
        assert train_state.codec
        for name, chosen in config.sets.items():
            pipeline = InferencePipeline(
                train_state.model,
                train_state.codec,
                chosen.sampling(replace(sampling, steps=config.steps or sampling.steps)),
                negative=inputs.negative,
                tokenizer=inputs.tokenizer,
                device=self._world.device,
                bf16=train_state.config.autocast == "bf16",
            )
            samples = WindowDataset(inputs, train_state.model.blueprint, "val", chosen, pixels=True)
            yield EvalSet(name, samples, pipeline, clips=config.clips, videos=config.videos)

    def _lots(
        self, draws: Sequence[SampleIndex], size: int
    ) -> Iterator[tuple[Sequence[SampleIndex], bool]]:
        """Yields this rank's micro-batches, and whether each counts toward the metrics.

        Sharded weights need as many calls on every rank, so one with no clip left repeats one.
        """
        world, readers = self._world, self._world.layout.readers
        share = draws[world.reader :: readers]
        for start in range(0, math.ceil(len(draws) / readers), size):
            self._heartbeat.beat("validating")
            if world.all_reduce_max(self._heartbeat.stop_signal()):
                raise _AskedToStopError
            lot = share[start : start + size]
            yield lot or draws[:1], bool(lot) and world.rank % world.layout.context == 0

    def _losses(self, micro_batch_size: int) -> dict[str, float]:
        draws = fixed_draws(self._held_out.windows.spread(self.config.loss_samples))
        if not draws:
            return {}
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self._world.device))
        for lot, counts in self._lots(draws, micro_batch_size):
            batch = self._train_state.trimmed(self._held_out.batch(lot))
            for name, value in self._train_state.losses(batch).items():
                totals[f"val_{name}"] += value * len(lot) * counts
        sums = self._world.gather(torch.stack(list(totals.values()))).sum(0)
        return dict(zip(totals, (sums / len(draws)).tolist(), strict=True))

    def _sample(
        self, eval_set: EvalSet, micro_batch_size: int, scenes: list[Scene]
    ) -> dict[str, float]:
        pipeline, clip = eval_set.pipeline, eval_set.pipeline.blueprint.samples.clip
        accumulator = MetricAccumulator(pipeline.roles, self.config.metrics, self._lpips)
        named = torch.zeros(2)  # subtasks that are right, and that count
        for lot, counts in self._lots(eval_set.draws, micro_batch_size):
            batch = eval_set.samples.batch(lot)
            streams, namings = eval_set.ask(lot, batch)
            clips = {"truth": batch, "model": streams}
            if counts:
                for naming in namings:
                    named += torch.tensor([naming.is_right, naming.truth is not None])
                accumulator.add(clips["model"], batch, within_episodes(batch, clip))
                filmed = ((row, draw) for row, draw in enumerate(lot) if draw in eval_set.filmed)
                scenes += [eval_set.scene(draw, clips, row, namings) for row, draw in filmed]
        accumulator.sums = self._world.gather(accumulator.sums).sum(0)
        # The name is all that a chart shows of a score, so the caveat goes there.
        caveat = (
            "_with_target_" + "_and_".join(pipeline.from_target) if pipeline.from_target else ""
        )
        views, (right, count) = len(clip.cameras), self._world.gather(named).sum(0).tolist()
        subtasks = {f"{eval_set.name}/subtask_accuracy": right / count} if count else {}
        return subtasks | {
            f"{eval_set.name}/{metric}{caveat}" + ("" if view is None else f"/{view}"): value
            for view in [None, *range(views if views > 1 else 0)]
            for metric, value in accumulator.figures(view).items()
            if value is not None
        }
