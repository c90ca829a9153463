"""Runs the training loop, which is the same for every model."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import psutil
import torch

from robomill.artifacts.run import ExitStatus, Progress, Run
from robomill.artifacts.spec import Spec
from robomill.checkpoint.save import AsyncCheckpointer
from robomill.config.base import plain
from robomill.config.train_settings import TrainSettings
from robomill.data.curation.held_out import of_training
from robomill.data.dataset import WindowDataset
from robomill.data.inputs import PreparedInputs
from robomill.data.loader import training_batches
from robomill.data.sampler import StepSampler, shares_of
from robomill.distributed import DistributedContext, local
from robomill.inference.compiling import compiled
from robomill.launch.heartbeat import Heartbeat
from robomill.launch.signals import CAUSE_OF_SIGNAL
from robomill.launch.slurm import own_job
from robomill.models.base import Batch
from robomill.training.blocks import beat_in_passes, recompute
from robomill.training.compile import CompileCache, compile_block
from robomill.training.failures import NotFiniteError
from robomill.training.finetuning import own_parameters, summary
from robomill.training.loggers import MetricsLogger, VideoLogger
from robomill.training.memory import Diagnostics, MemoryWatch
from robomill.training.memory_tuner import MemoryTuner, RememberedFit, available_bytes
from robomill.training.meter import FlopCount, Meter
from robomill.training.state import starting_train_state
from robomill.training.validation import Validator

log = logging.getLogger(__name__)

SALVAGE_SECONDS = 600
TARGET_POLL_SECONDS = 1  # for jobs that wait for a shorter target


class Trainer:
    """One rank of a training run. It resumes from the run's latest checkpoint, if there is one."""

    def __init__(
        self,
        settings: TrainSettings,
        inputs: PreparedInputs,
        run: Run,
        spec: Spec,
        world: DistributedContext,
        heartbeat: Heartbeat,
    ) -> None:
        """Builds the model and opens the data. `spec` is stored in each checkpoint."""
        self.settings = settings
        self.world = world
        self.heartbeat = heartbeat
        self.metrics_logger: MetricsLogger | None = None
        self._awaited: list[int] = []
        self._polled_at = -float("inf")
        self.config = config = settings.train
        self.run = run
        self.diagnostics = Diagnostics(settings.monitor, world, run)
        # The main rank's view counts: another node's may lag behind.
        self.saved_step = world.all_reduce_max(run.last_saved_step() if world.is_main else 0)
        heartbeat.beat("loading weights")
        checkpoint = run.checkpoint(self.saved_step) if self.saved_step else None
        self.train_state = starting_train_state(settings, inputs, checkpoint, world)
        beat_in_passes(self.train_state.model, heartbeat)
        heartbeat.beat("opening the data")
        blueprint = self.train_state.model.blueprint
        self.samples = WindowDataset(
            inputs,
            blueprint,
            "train",
            dropped_text=config.dropped_text,
            mirror=config.augment.mirror,
        )
        resident = config.resident_frames
        if resident is True or (resident and self.samples.frames_fit(world.device)):
            # Outside a CUDA graph, the text's padding is trimmed while the batch is on the host.
            with_texts = config.cuda_graph and world.device.type == "cuda"
            self.train_state.frames = self.samples.move_frames(world.device, with_texts=with_texts)
        self.validator = Validator(settings, inputs, self.train_state, world, heartbeat)
        shares = shares_of(settings.source_weights, self.samples.sources)
        self.order = StepSampler(
            self.samples.windows.counts, config, settings.seed, config.text_dropout, shares
        )
        self.last_step = config.last_step(self.order.steps_per_epoch)
        self._remembered: RememberedFit | None = None
        self.micro_batch_size, self.levels = self._fit_to_memory()
        self.compile_cache = CompileCache(run.compiled, world.device) if config.compile else None
        if self.compile_cache:
            self.compile_cache.restore()
            self._compile()
        self.flops = FlopCount(self.train_state.model.blocks)
        model = self.train_state.model
        self.video_logger = VideoLogger(settings, inputs, run, model) if world.is_main else None
        trained_on = of_training(inputs.results, spec) if world.is_main else None
        self.checkpointer = AsyncCheckpointer(self.train_state, world, spec, trained_on)
        granted = world.layout.memory_gb * 2**30 if own_job() else psutil.virtual_memory().total
        self.memory = MemoryWatch(world, run, granted, self.diagnostics.records_allocations)

    def train(self) -> ExitStatus | None:
        """Trains to the last step and returns None. If asked to stop, it saves and returns why."""
        config, heartbeat = self.config, self.heartbeat
        steps = range(self.saved_step + 1, self.last_step + 1)
        save_every = config.checkpoint_interval(self.order.steps_per_epoch)
        trial_step = self.settings.checkpoints.trial_step
        batches, stop_signal = self._batches(steps), 0
        metrics_logger = self.metrics_logger = (
            self._metrics_logger() if self.world.is_main else None
        )
        meter = Meter(self.world, bf16=config.autocast == "bf16")
        for step in steps:
            heartbeat.step = step
            with self.diagnostics.around(step):
                heartbeat.beat("loading data")
                with meter.waiting_for_data():
                    micro_batches = next(batches)
                meter.add(self.train_state.train_step(step, micro_batches), self.flops.of_step())
            heartbeat.beat("ending the step")
            self.checkpointer.check()
            # One all-reduce carries the stop signal's number, and in its lowest bit whether
            # another job waits for a checkpoint of this step.
            both = self.world.all_reduce_max(2 * heartbeat.stop_signal() + self._is_awaited(step))
            stop_signal, is_awaited = divmod(both, 2)

            is_last = step == self.last_step
            is_scheduled = step % save_every == 0 or is_last or bool(is_awaited)
            saves = is_scheduled or step == trial_step or stop_signal
            validates = (self.validator.is_due(step) and not stop_signal) or is_last or is_awaited
            if saves or validates or step % config.log_every == 0 or step == 1:
                metrics = meter.read(step) | self._metrics(step, bool(validates))
                if validates:  # which can take minutes
                    stop_signal = self.world.all_reduce_max(heartbeat.stop_signal())
                    saves = saves or stop_signal
                if saves:
                    self._require_finite(step, micro_batches[0])
                if metrics_logger:
                    metrics_logger.record(step, metrics, durably=bool(saves))
                if saves:
                    self._save(step, is_scheduled)
                meter.restart()
            if metrics_logger and self.video_logger:
                self.video_logger.after_step(step, self.order)
                metrics_logger.show(self.video_logger.finished(wait=is_last))
            if stop_signal:
                break
        self.checkpointer.finish()
        self.world.barrier()
        if metrics_logger:
            metrics_logger.close(failed=False)
        stopped = stop_signal and heartbeat.step < self.last_step
        return (
            ExitStatus(cause=CAUSE_OF_SIGNAL[stop_signal], step=heartbeat.step) if stopped else None
        )

    def salvage(self) -> None:
        """After an error is reported, lets a save in progress finish, and closes the logs."""
        self.heartbeat.beat("saving after an error")
        self.checkpointer.salvage(SALVAGE_SECONDS)
        if self.metrics_logger:
            self.metrics_logger.close(failed=True)

    def _is_awaited(self, step: int) -> bool:
        """Returns whether the main rank sees that a shorter target of this run ends at `step`."""
        if self.world.is_main and time.monotonic() - self._polled_at > TARGET_POLL_SECONDS:
            self._polled_at = time.monotonic()
            with suppress(OSError):  # the next look makes up for it
                self._awaited = self.run.awaited_steps(self.order.steps_per_epoch)
        return step in self._awaited

    def _metrics(self, step: int, validates: bool) -> dict[str, float]:
        metrics = {"lr": self.train_state.lr_at(step), "epoch": step / self.order.steps_per_epoch}
        if mixture := self.order.mixture:
            counts = mixture.counts(step * self.config.batch_size)
            metrics |= {f"samples/{source}": count for source, count in counts.items()}
        if validates:
            scores, scenes = self.validator.run(self.micro_batch_size)
            metrics |= scores
            if self.video_logger:
                self.video_logger.film(step, scenes)
        return metrics | self.memory.read(step)

    def _fit_to_memory(self) -> tuple[int, list[str]]:
        """Returns the micro-batch size, and the blocks' checkpointing levels if they were tuned."""
        config, share = self.config, self.config.batch_size // self.world.layout.readers
        size = config.micro_batch if isinstance(config.micro_batch, int) else share
        is_auto = "auto" in (config.micro_batch, config.recompute)
        if self.world.device.type != "cuda" or config.cuda_graph or not is_auto:
            return size, []
        self.heartbeat.beat("probing")
        keys = [plain(own) for own in (config, self.world.layout, self.settings.parallel)]
        room = [available_bytes(self.world) // 2**30, bool(self.train_state.frames)]
        self._remembered = RememberedFit(self.run.compiled, self.world, [keys, room])
        if found := self._remembered.take():
            size, levels = found
        else:
            probe = MemoryTuner(self.train_state, self.samples, self.world, share)
            size = probe.micro_batch_size() if config.micro_batch == "auto" else size
            levels = probe.levels(size) if config.recompute == "auto" else []
        for block, level in zip(self.train_state.model.blocks, levels, strict=False):
            recompute(block, level)
        return size, levels

    def _compile(self) -> None:
        for block in self.train_state.model.blocks:
            compile_block(block)
        if self.train_state.codec and self.world.device.type == "cuda":
            self.train_state.codec.speed_up(compiled)

    def _batches(self, steps: range) -> Iterator[list[Batch]]:
        return training_batches(
            self.samples,
            self.order,
            steps,
            share=slice(self.world.reader, None, self.world.layout.readers),
            micro_batch_size=self.micro_batch_size,
            workers=self.config.workers,
            prefetch=self.config.prefetch,
            pin=self.world.device.type == "cuda",
        )

    def _metrics_logger(self) -> MetricsLogger:
        layout = self.world.layout
        facts = [
            f"Training on {layout.ranks} x {self.world.device.type}",
            layout.nodes > 1 and f"{layout.nodes} nodes",
            layout.shard_size > 1 and f"shards of {layout.shard_size}",
            layout.context > 1 and f"tokens split {layout.context} ways",
            f"{self.micro_batch_size} samples a pass",
            *(f"recompute={level} in {n} blocks" for level, n in Counter(self.levels).items()),
            self.config.cuda_graph and self.world.device.type == "cuda" and "as a CUDA graph",
            self.saved_step and f"resuming after step {self.saved_step}",
        ]
        log.info(", ".join(str(fact) for fact in facts if fact))
        log.info(summary(self.train_state.model))
        return MetricsLogger(self.settings, self.run, self.saved_step, self.last_step)

    @torch.no_grad()
    def _require_finite(self, step: int, batch: Batch) -> None:
        """Raises on all ranks if the update of `step` has diverged, so that it is not saved.

        The step's own loss was computed before its update. Weights can also be finite and yet so
        large that the model overflows, so the loss of one micro-batch is computed again.
        """
        model = self.train_state.model
        trained = (local(weight) for weight in model.parameters() if weight.requires_grad)
        finite = torch.stack([weight.isfinite().all() for weight in trained]).all()
        model.eval()
        gpus = [self.world.device] if self.world.device.type == "cuda" else []
        # One pass is not worth compiling, and it must not change what later steps draw.
        with torch.compiler.set_stance("force_eager"), torch.random.fork_rng(gpus):
            loss = self.train_state.training_loss(batch)
        model.train()
        weights, losses = self.world.gather([float(finite), float(loss.isfinite())]).unbind(1)
        if not (weights.all() and losses.all()):
            what = "the loss is" if weights.all() else "some weights are"
            raise NotFiniteError(f"After the update, {what} not finite", step, None)

    def _save(self, step: int, is_scheduled: bool) -> None:
        self.heartbeat.beat("saving")
        progress = Progress(
            step=step,
            steps_per_epoch=self.order.steps_per_epoch,
            parameters=own_parameters(self.train_state.model),
            shards=self.world.layout.shard_size,
            scheduled=is_scheduled,
        )
        self.checkpointer.save(self.run.checkpoint(step), progress)
        if self.compile_cache:
            self.compile_cache.save()
        if self._remembered:
            self._remembered.keep(self.micro_batch_size, self.levels)
