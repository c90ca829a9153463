"""Collects what is known of one training job: its model's size, its steps and its checkpoints."""

import math
from dataclasses import replace
from functools import cached_property

from robomill.artifacts.run import Run, read_progress
from robomill.artifacts.spec import own_folder
from robomill.config.base import parse
from robomill.config.evaluation import Candidates
from robomill.config.footprint import BF16, FP32, InputSizes
from robomill.config.samples import SampleConfig
from robomill.config.training import MOST_AUTO_BYTES
from robomill.pipeline.costs.dataset import DatasetFacts
from robomill.pipeline.costs.gpu_memory import Training
from robomill.pipeline.costs.weights import Weights, footprint_of
from robomill.pipeline.from_data import steps_per_epoch, training_share
from robomill.pipeline.plan import Plan

UMT5_CHANNELS = 4096  # Wan's encoder, whose original file comes without a config


class TrainingJob:
    """Describes a train job. With `at_least`, whatever is uncertain is taken at its smallest."""

    def __init__(
        self, plan: Plan, artifact: str, facts: DatasetFacts, *, at_least: bool = False
    ) -> None:
        self._plan, self._facts, self._at_least = plan, facts, at_least
        self._experiment = plan.owner(artifact)
        self.spec, self.config = plan.specs[artifact], self._experiment.config
        self.run = Run(plan.results.folder(own_folder(artifact)))
        self._saved = self.run.saved_steps()
        self._samples = parse(SampleConfig, self.spec.config["samples"])
        members = [name for name, own in plan.members.items() if own is self._experiment]
        self.name = f"The training of {members[0]}" if members else "Training"
        if self._experiment not in plan.experiments:
            self.name = f"The training of {plan.earlier_name(artifact)}"

    @property
    def uses_gpus(self) -> bool:
        """Whether there are steps left to train, on GPUs."""
        config = self.config
        return config.resources.gpus > 0 and config.train.device != "cpu" and self.steps != 0

    @cached_property
    def training(self) -> Training | None:
        """The inputs of the memory estimate, or None if the model does not tell its size."""
        config, sizes = self.config, self._sizes()
        if not (footprint := footprint_of(config.model, sizes)):
            return None
        encodes = not config.codec.cache_latents
        return Training(
            footprint, sizes, config.train, config.layout, config.parallel.unsharded, 0, encodes
        )

    @cached_property
    def weights(self) -> Weights | None:
        """The model's weights, if they are known."""
        return Weights(self.training.footprint, self.config.train) if self.training else None

    @cached_property
    def resident_bytes(self) -> int | None:
        """The frames that stay on the GPU, or None if the dataset's size is not known yet."""
        asked, clip = self.config.train.resident_frames, self._samples.clip
        if not (asked and clip.cameras) or self.config.codec.cache_latents:
            return 0
        if (rows := self._rows) is None:
            return None
        images = len(clip.cameras) * (1 + bool(self._samples.control))
        size = rows * images * clip.frames.height * clip.frames.width * 3
        size = round(size * training_share(self.config))
        return size if asked is True or size <= MOST_AUTO_BYTES else 0

    @property
    def steps(self) -> int | None:
        """The steps that are left to train, if that can be told."""
        train, epoch = self.config.train, self._steps_per_epoch
        if train.epochs and not epoch:
            return None
        return max(train.last_step(epoch or 0) - self._first_step(epoch or 0), 0)

    @property
    def disk_bytes(self) -> int | None:
        """What the job's checkpoints add to the results."""
        if self.config.train.steps == 0:  # which only writes the initial weights
            return self.weights.model_bytes if self.weights else None
        if self.steps == 0:
            return 0
        if not self.weights:
            return None
        count = self.new_checkpoints(self.kept)
        return None if count is None else count * self.weights.checkpoint_bytes + self.frozen_bytes

    @property
    def frozen_bytes(self) -> int:
        """What the frozen weights add to the results, if this job is the first to store them."""
        is_first = self.steps != 0 and not (self._saved or self._shorter)
        return self.weights.frozen_bytes if self.weights and is_first else 0

    @property
    def kept(self) -> Candidates:
        """The keys that decide which checkpoints stay."""
        train, checkpoints = self.config.train, self.config.checkpoints
        return Candidates(
            checkpoint_every=train.checkpoint_every,
            checkpoint_unit=train.checkpoint_unit,
            keep_last=checkpoints.keep_last,
            keep_every=checkpoints.keep_every,
        )

    def new_checkpoints(self, kept: Candidates) -> int | None:
        """Returns how many more checkpoints the run has after this job, with these keys."""
        train, epoch = self.config.train, self._steps_per_epoch
        if not epoch:
            if bool(train.epochs) != (kept.checkpoint_unit == "epochs"):
                return None
            epoch, kept = 1, replace(kept, keep_every=None) if train.epochs else kept
        first, last = self._first_step(epoch), train.last_step(epoch)
        if not kept.keep_last:
            every = train.checkpoint_interval(epoch)
            # A save between the scheduled ones goes with the next.
            is_replaced = bool(self._saved) and not self._shorter and not self._is_scheduled
            return math.ceil(last / every) - first // every - is_replaced
        new = sum(step > first for step in kept.steps(last, epoch))
        old = sum(not kept.keep_every or step % kept.keep_every > 0 for step in self._saved)
        if self._shorter:  # which leaves its own latest ones
            old = kept.keep_last - 1
        pruned = min(max(old + min(new, kept.keep_last) - kept.keep_last, 0), old)
        return max(new - pruned, 0)

    @property
    def _is_scheduled(self) -> bool:
        return read_progress(self.run.checkpoint(self._saved[-1])).scheduled

    @cached_property
    def _shorter(self) -> list[str]:
        """The run's shorter targets that a sweep is still to train first."""
        own = (a for a in self.spec.after if own_folder(a) == own_folder(self.spec.id))
        return [artifact for artifact in own if not self._plan.results.is_finished(artifact)]

    def _first_step(self, epoch: int) -> int:
        targets = (self._plan.owner(own).config.train.last_step(epoch) for own in self._shorter)
        return max([0, *self._saved, *targets])

    @cached_property
    def _rows(self) -> int | None:
        return self._facts.rows(self.spec.inputs["stage"])

    @cached_property
    def _steps_per_epoch(self) -> int | None:
        train = self.config.train
        if self._saved:
            return read_progress(self.run.checkpoint(self._saved[-1])).steps_per_epoch
        is_needed = train.epochs or train.checkpoint_unit == "epochs"
        if self._at_least or not is_needed or self._rows is None:  # the filter may drop any share
            return None
        return math.ceil(steps_per_epoch(self.config, self._experiment.sources, self._rows))

    def _sizes(self) -> InputSizes:
        """Returns the model's input sizes. Columns of unknown width count as one channel."""
        config, samples, needs = self.config, self._samples, self.config.model.needs

        def channels(role: str) -> int:
            return 1 if self._at_least else self._facts.channels(self._experiment, role) or 1

        text_channels, text_tokens = 0, samples.language.tokens if samples.language else 0
        if needs.embeddings:
            encoder = self._experiment.pretrained["text.encoder"].config
            text_channels = (encoder or {}).get("d_model", 1 if self._at_least else UMT5_CHANNELS)
            text_tokens = config.text.length
        state = samples.state
        return InputSizes(
            samples=samples,
            action_channels=channels("action") if samples.actions else 0,
            state_channels=(len(state.channels or []) or channels("state")) if state else 0,
            text_channels=text_channels,
            text_tokens=0 if self._at_least else text_tokens,  # training trims the padding
            value_bytes=BF16 if config.train.autocast == "bf16" else FP32,
        )
