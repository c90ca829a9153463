"""The video world model, which generates some of a clip's streams from the others.

The streams are video, a control stream, rays and actions. A task is a set of masks that says which
parts the model is conditioned on, and which it generates.

Shapes: B samples, V views, C channels, and T x H x W latents.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from robomill.config.diffusion import SamplingConfig, Task
from robomill.config.samples import ClipConfig
from robomill.models.base import Batch, Compiler, Published, Question, Role
from robomill.models.diffusion import draws
from robomill.models.diffusion.draws import structured_noise
from robomill.models.diffusion.flow import (
    Streams,
    denoised,
    draw_levels,
    flow_errors,
    sampling_levels,
    solve,
)
from robomill.models.layers.embeddings import Text, text_of, without_zeros
from robomill.models.video.config import VideoModelConfig
from robomill.models.video.network import BATCH_KEYS, Conditions, VideoNetwork, spread
from robomill.models.video.state_dict_adapter import adapt_state_dict, read_checkpoint

TASKS: tuple[str, ...] = get_args(Task)
TEXT_STEP = 128  # tokens; most prompts then have one length, for which the blocks compile once
# For each value that passes through a block. On an H100, compiling took 10 steps of Cosmos 2B on
# 7,920 tokens from 1.43 s to 0.86 s.
SECONDS_SAVED = 1.25e-10


class WorldModel(VideoNetwork):
    """Trains and samples `VideoNetwork` by flow matching. Each training sample draws its tasks."""

    reads_only_given = True

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return list(self.transformer.blocks)

    def published_weights(self, folder: Path) -> Published:
        return adapt_state_dict(
            read_checkpoint(folder, self.blueprint), self.blueprint, self.state_dict()
        )

    def split_tokens(self, ranks: ProcessGroup) -> None:
        self.transformer.context_ranks = ranks

    def with_less_padding(self, batch: Batch, multiple: int) -> Batch:
        return batch | without_zeros(batch["text"], multiple) if "text" in batch else batch

    def speed_up(self, compiler: Compiler) -> None:
        for block in self.blocks:
            block.forward = compiler(block.forward)

    def seconds_saved_by_compiling(self, sampling: SamplingConfig) -> float:
        tokens = len(self.clip.cameras) * len(self.frames) * math.prod(self.grid)
        passes = sampling.steps * (1 if sampling.guidance == 1 else 2)
        return SECONDS_SAVED * tokens * self.config.width * self.config.layers * passes

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        config, flow, seeds = self.config, self.flow, batch["seed"]
        clean, roles = self._streams(batch), self._drawn_roles(seeds)
        if config.shuffle_views:
            order = draws.uniform(seeds, "view order", [len(self.clip.cameras)]).argsort(1)
            for name in clean.keys() - {"actions"}:
                clean[name] = _reordered(clean[name], order)
                roles[name] = Role(*(_reordered(mask, order) for mask in roles[name]))
        low, high = flow.given_noise
        given_noise = low + (high - low) * draws.uniform(seeds, "given noise level")
        conditions = self.condition(clean, roles, seeds, given_noise if high else None)
        targets = self._targets(clean, conditions)

        cutoffs = None
        if structure := config.structured_noise:
            cutoffs = (
                draws.uniform(seeds, f"cutoff {structure.seed}").log() * -structure.mean_cutoff
            )
        noise = self._noise(targets, seeds, cutoffs)
        views, frames = len(self.clip.cameras), len(self.frames)
        shape = [views if flow.level_per_view else 1, frames if flow.level_per_frame else 1]
        levels = draw_levels(seeds, shape, flow).expand(-1, views, frames)
        noisy = {n: targets[n].lerp(noise[n], spread(n, levels)) for n in targets}
        outputs = self.denoise(noisy, levels, conditions, text_of(batch))

        entries = {}
        for name, output in outputs.items():
            errors = flow_errors(output, targets[name], noise[name], spread(name, levels), flow)
            entries[name] = self._entries(name, errors * conditions.generated(name))
        parts = {f"{name}_loss": values.mean() for name, values in entries.items()}
        loss = flow.loss_scale * torch.cat(list(entries.values())).mean()
        return {"loss": loss} | (parts if len(parts) > 1 else {})

    def question(self, sampling: SamplingConfig) -> Question:
        roles = {n: Role(*(mask[0] for mask in r)) for n, r in self._asked_roles(sampling).items()}
        from_target = []
        if self.config.structured_noise and roles["video"].generated.any():
            from_target.append("noise")
        # The rays of future frames can reveal the actions, as a wrist camera's path does.
        tells = (
            ["control", "rays"]
            if "actions" in roles and roles["actions"].generated
            else ["control"]
        )
        from_target += [
            name
            for name in tells
            if name in roles and (roles[name].given & roles["video"].generated).any()
        ]
        return Question({BATCH_KEYS[name]: role for name, role in roles.items()}, from_target)

    def predict(self, batch: Batch, sampling: SamplingConfig) -> Batch:
        flow, seeds, clean = self.flow, batch["seed"], self._streams(batch)
        roles = {
            name: Role(*(mask.to(seeds.device).expand(len(seeds), -1, -1) for mask in role))
            for name, role in self._asked_roles(sampling).items()
        }
        ones = torch.ones(len(seeds), device=seeds.device)
        given_noise = flow.given_noise[0] if sampling.given_noise is None else sampling.given_noise
        conditions = self.condition(clean, roles, seeds, given_noise * ones)
        cutoffs = None
        if structure := self.config.structured_noise:
            cutoffs = ones * (structure.mean_cutoff if sampling.cutoff is None else sampling.cutoff)
        text, negative = (_trimmed(batch.get(key)) for key in ("text", "negative_text"))

        def guess(noisy: Streams, level: float) -> Streams:
            levels = (level * ones).view(-1, 1, 1).expand_as(conditions.roles["video"].given)
            outputs = self.denoise(noisy, levels, conditions, text)
            if sampling.guidance != 1:
                against = self.denoise(noisy, levels, conditions, negative)
                outputs = {n: against[n].lerp(outputs[n], sampling.guidance) for n in outputs}
            return {n: denoised(outputs[n], noisy[n], level, flow) for n in outputs}

        noise = self._noise(self._targets(clean, conditions), seeds, cutoffs)
        levels = sampling_levels(flow, sampling)
        found = solve(guess, noise, levels, two_step=sampling.solver == "two_step")
        found["video"] = found["video"] + conditions.baseline
        return {
            BATCH_KEYS[name]: self._answer(name, values, clean[name], roles[name])
            for name, values in found.items()
        }

    def training_roles(self, seeds: Tensor) -> dict[str, Role]:
        return {BATCH_KEYS[name]: role for name, role in self._drawn_roles(seeds).items()}

    def _drawn_roles(self, seeds: Tensor) -> dict[str, Role]:
        roles = roles_of(draw_choices(seeds, self.config, self.clip), self.frames.stop)
        return {name: roles[name] for name in self.streams}

    def _asked_roles(self, sampling: SamplingConfig) -> dict[str, Role]:
        roles = roles_of(fixed_choices(sampling, self.config, self.clip), self.frames.stop)
        return {name: roles[name] for name in self.streams}

    def _streams(self, batch: Batch) -> Streams:
        streams = {name: batch[BATCH_KEYS[name]] for name in self.streams}
        if "actions" in streams:
            streams["actions"] = streams["actions"] * self.config.actions.scale
        return streams

    def _targets(self, clean: Streams, conditions: Conditions) -> Streams:
        targets = {name: self.as_tokens(name, clean[name]) for name in self.generated_streams}
        return targets | {"video": targets["video"] - conditions.baseline}

    def _noise(self, targets: Streams, seeds: Tensor, cutoffs: Tensor | None) -> Streams:
        """Draws the noise. Only structured noise uses more of the targets than their shapes."""
        noise = {n: draws.normal(seeds, f"{n} noise", t.shape[1:]) for n, t in targets.items()}
        if self.config.structured_noise and cutoffs is not None:
            first = (slice(None), slice(None), slice(self.config.structured_noise.channels))
            plain = noise["video"]
            plain[first] = structured_noise(targets["video"][first], plain[first], cutoffs)
        return noise

    def _entries(self, name: str, errors: Tensor) -> Tensor:
        """Returns a weighted mean per view, or one for actions. Given parts count as zero error."""
        if name == "actions":
            return self.config.actions.loss_weight * errors.mean()[None]
        means = errors.mean((0, 2, 3, 4, 5))
        weights = self.config.view_weights
        return (
            torch.stack([m * w for m, w in zip(means, weights, strict=True)]) if weights else means
        )

    def _answer(self, name: str, found: Tensor, clean: Tensor, role: Role) -> Tensor:
        """Combines the given and the generated parts of a stream, with zeros for the rest."""
        known = torch.where(spread(name, role.given), clean, 0)
        if name == "actions":
            return torch.where(role.generated, found, known) / self.config.actions.scale
        found = torch.cat([known[:, :, :, : self.frames.start], found], dim=3)
        return torch.where(spread(name, role.generated), found, known)


def _trimmed(text: Tensor | None) -> Text | None:
    """Returns a prompt with one weighted token in place of most of its padding."""
    if text is None:
        return None
    tokens, bias = text_of({"text": text} | without_zeros(text, TEXT_STEP)) or Text(text)
    return Text(tokens.contiguous().float(), bias)  # alike for both prompts, to compile once


def _reordered(views: Tensor, order: Tensor) -> Tensor:
    return views[torch.arange(len(order), device=order.device)[:, None], order]


class TaskMasks(NamedTuple):
    """The tasks and conditioning that were chosen for each of B samples."""

    tasks: dict[str, Tensor]
    """For every task, whether it is active: (B,)."""
    given_frames: Tensor
    """The number of latent conditioning frames: (B,)."""
    given_views: Tensor
    """The views that `dyn_view_synth` is conditioned on: (B, V)."""
    generates_control: Tensor
    """Whether `cross_modal` generates the control stream rather than the video: (B,)."""


def draw_choices(seeds: Tensor, config: VideoModelConfig, clip: ClipConfig) -> TaskMasks:
    """Draws each sample's tasks independently. If none is drawn, it gets the likeliest."""
    views, chances = len(clip.cameras), config.tasks.trained
    count, frames, direction, *rest = draws.uniform(seeds, "task", [3 + len(TASKS)]).unbind(1)
    tasks = {task: u < chances.get(task, 0) for task, u in zip(TASKS, rest, strict=True)}
    tasks[config.tasks.likeliest] |= ~torch.stack(list(tasks.values())).any(0)
    options = [clip.codec.latent_frames(given) for given in config.given_choices(clip)]
    ranks = draws.uniform(seeds, "given views", [views]).argsort(1)
    return TaskMasks(
        tasks,
        given_frames=sum(
            (option * ((frames * len(options)).long() == at) for at, option in enumerate(options)),
            start=torch.zeros_like(seeds),
        ),
        given_views=ranks <= (count * (views - 1)).long()[:, None],  # at least one, and not all
        generates_control=direction < 0.5,
    )


def fixed_choices(
    sampling: SamplingConfig, config: VideoModelConfig, clip: ClipConfig
) -> TaskMasks:
    """Returns the choices that `sampling` asks for, as a batch of one on the CPU."""
    return TaskMasks(
        {task: torch.tensor([task in config.asked(sampling)]) for task in TASKS},
        given_frames=torch.tensor([clip.codec.latent_frames(clip.window.given)]),
        given_views=torch.tensor([[v in sampling.given_views for v in range(len(clip.cameras))]]),
        generates_control=torch.tensor([sampling.generates == "control"]),
    )


def roles_of(choices: TaskMasks, frames: int) -> dict[str, Role]:
    """Returns each stream's role, with masks of (B, V, latent frames), or (B, 1, 1) for actions."""
    on = {task: drawn[:, None, None] for task, drawn in choices.tasks.items()}
    is_early = torch.arange(frames, device=choices.given_frames.device)
    is_early = is_early < choices.given_frames[:, None, None]
    makes_control = on["cross_modal"] & choices.generates_control[:, None, None]
    forecasts = on["forecast"] | on["world_model"]
    given = (
        (is_early & (forecasts | on["policy"]))
        | (choices.given_views[:, :, None] & on["dyn_view_synth"])
        | (on["inv_dyn"] | on["pose_est"] | makes_control)
    )
    makes_video = forecasts | on["dyn_view_synth"] | on["cross_modal"]
    makes_actions = on["policy"] | on["inv_dyn"]
    # A policy that generates no video must not see the future in another stream either.
    is_seen = given | makes_video
    return {
        "video": Role(given, makes_video & ~given),
        "control": Role(is_seen & ~makes_control, is_seen & makes_control),
        "rays": Role(is_seen & ~on["pose_est"], is_seen & on["pose_est"]),
        "actions": Role(on["world_model"] & ~makes_actions, makes_actions),
    }
