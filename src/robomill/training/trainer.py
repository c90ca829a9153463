"""The training loop, for every model."""

import math
from collections import defaultdict
from contextlib import AbstractContextManager, closing, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robomill.artifacts.job import Job
from robomill.artifacts.run import Progress, Run
from robomill.config.training import TrainConfig
from robomill.errors import RobomillError
from robomill.loading.batches import in_lots, training_batches
from robomill.loading.order import Order, fixed_draws
from robomill.loading.samples import Samples
from robomill.models.model import Batch
from robomill.training.journal import Journal
from robomill.training.meter import Meter
from robomill.training.schedule import rate_factor
from robomill.training.start import starting_state
from robomill.training.world import World


class Trainer:
    def __init__(self, job: Job, world: World) -> None:
        self.job = job
        self.world = world
        self.config = config = job.config("train", TrainConfig)
        self.run = Run(job.out.parent)
        self.saved_step = max(self.run.saved_steps(), default=0)
        checkpoint = self.run.checkpoint(self.saved_step) if self.saved_step else None
        self.state = starting_state(job, checkpoint, world.device)
        model = self.state.model
        self.samples = Samples(job, model.blueprint, "train")
        self.held_out = Samples(job, model.blueprint, "val")
        seed = job.config("seed", int)
        self.order = Order(len(self.samples.windows), config, seed, config.text_dropout)
        self.last_step = config.last_step(self.order.steps_per_epoch)
        if config.compile:
            for block in model.blocks:
                block.compile(dynamic=False)
        self.parallel: nn.Module = model
        if world.size > 1:
            # Rebuilt buckets would change the order of sums, and so the bits, after a resume.
            self.parallel = DistributedDataParallel(model, find_unused_parameters=True)

    def train(self) -> None:
        config, world = self.config, self.world
        steps = range(self.saved_step + 1, self.last_step + 1)
        save_every = config.checkpoint_interval(self.order.steps_per_epoch)
        pin = world.device.type == "cuda"
        batches = training_batches(self.samples, self.order, config, steps, world.rank, pin=pin)
        with self._journal() as journal:
            meter = Meter(world)
            for step in steps:
                with meter.waiting_for_data():
                    micro_batches = next(batches)
                meter.add(self._optimise(step, micro_batches))

                saves = step % save_every == 0 or step == self.last_step
                validates = step % config.validate_every == 0 or step == self.last_step
                if not (saves or validates or step % config.log_every == 0 or step == 1):
                    continue
                figures = meter.read(step) | (self._validate() if validates else {})
                if journal:
                    epoch = step / self.order.steps_per_epoch
                    journal.record(step, figures | {"lr": self._rate(step), "epoch": epoch})
                if journal and saves:
                    journal.sync()
                    self._save(step)
                meter.restart()

    def _optimise(self, step: int, micro_batches: list[Batch]) -> dict[str, Tensor]:
        state = self.state
        figures: dict[str, Tensor] = {}
        for number, batch in enumerate(micro_batches, start=1):
            with self._sharing_gradients(number == len(micro_batches)):
                losses = self._losses(self.parallel, batch)
                (losses["loss"] / len(micro_batches)).backward()
            for name, value in losses.items():
                figures[name] = figures.get(name, 0) + value.detach() / len(micro_batches)
        limit = self.config.clip or float("inf")
        figures["grad_norm"] = nn.utils.clip_grad_norm_(
            state.model.parameters(), limit, foreach=True
        )
        for group in state.optimizer.param_groups:
            group["lr"] = self._rate(step)
        state.optimizer.step()
        state.optimizer.zero_grad()
        if state.ema:
            state.ema.update(step)
        return figures

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        """Losses of the averaged weights on fixed held-out samples, shared out over the ranks."""
        draws = fixed_draws(self.held_out.windows.spread(self.config.validation_samples))
        if not draws:
            return {}
        model = self.state.ema.model if self.state.ema else self.state.model
        model.eval()
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.world.device))
        share = draws[self.world.rank :: self.world.size]
        # A rank with no share still runs one sample, at no weight, to learn the losses' names.
        for lot in in_lots(share or draws[:1], self.config.pass_size):
            for name, value in self._losses(model, self.held_out.batch(lot)).items():
                totals[name] += value * (len(lot) if share else 0)
        self.state.model.train()
        means = {f"val_{k}": self.world.total(v).item() / len(draws) for k, v in totals.items()}
        if not all(map(math.isfinite, means.values())):
            raise RobomillError(f"Validation gave {means}. A lower train.lr may help.")
        return means

    def _losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        device = self.world.device
        batch = {key: value.to(device, non_blocking=True) for key, value in batch.items()}
        if self.state.codec:
            batch["latents"] = self.state.codec.encode(batch.pop("video"))
        with torch.autocast(device.type, torch.bfloat16, self.config.precision == "bf16"):
            return model(batch)

    def _rate(self, step: int) -> float:
        return self.config.lr * rate_factor(self.config.schedule, step)

    def _sharing_gradients(self, shares: bool) -> AbstractContextManager[None]:
        if isinstance(self.parallel, DistributedDataParallel) and not shares:
            return self.parallel.no_sync()
        return nullcontext()

    def _journal(self) -> AbstractContextManager[Journal | None]:
        if not self.world.leads:
            return nullcontext()
        resumed = f", resuming after step {self.saved_step}" if self.saved_step else ""
        print(f"Training on {self.world.size} x {self.world.device.type}{resumed}", flush=True)
        return closing(Journal(self.run, self.saved_step, self.last_step))

    def _save(self, step: int) -> None:
        progress = Progress(
            step=step,
            steps_per_epoch=self.order.steps_per_epoch,
            parameters=sum(weight.numel() for weight in self.state.model.parameters()),
        )
        self.state.save(self.run.checkpoint(step), progress, self.job.spec)
