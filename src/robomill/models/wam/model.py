"""Learns to predict future frames and actions together, and acts without generating frames.

Shapes: B samples, N noisy chunks of each, S steps, and T latent frames.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.config.diffusion import SamplingConfig
from robomill.config.model import Blueprint
from robomill.models.base import Batch, Policy, Published, Question
from robomill.models.diffusion import draws
from robomill.models.diffusion.flow import (
    draw_levels,
    flow_errors,
    mean_within,
    sample_stream,
    shifted,
)
from robomill.models.diffusion.prefix import Prefix
from robomill.models.wam.config import WamConfig
from robomill.models.wam.network import ActionExpert, FirstFrameKVCache, VideoExpert
from robomill.models.wam.state_dict_adapter import starting_weights


class WorldActionModel(Policy):
    """A video expert and an action expert, both conditioned on the first frame.

    `predict` generates video only if `sampling.tasks` includes `forecast`.
    """

    can_replay = True
    continues_prefix = True
    reads_only_given = True

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        assert isinstance(blueprint.model, WamConfig) and blueprint.action_channels
        self.config = config = blueprint.model
        self.clip = blueprint.samples.clip
        context = blueprint.text_channels if config.text else None
        self.proprio = None
        if blueprint.state_channels:  # one more token of the context
            context = context or config.width
            self.proprio = nn.Linear(blueprint.state_channels, context)
        self.video = VideoExpert(config, self.clip, context)
        self.expert = ActionExpert(config, blueprint.action_channels, context)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return [*self.video.blocks, *self.expert.blocks]

    def published_weights(self, folder: Path) -> Published:
        return starting_weights(folder, self.blueprint, self.state_dict())

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        context = self._context(batch)
        video_loss, memories = self._video_loss(batch, context)
        actions_loss = self._actions_loss(batch, self.expert.read(memories), context)
        return {
            "loss": self.config.video_loss_weight * video_loss + actions_loss,
            "video_loss": video_loss,
            "actions_loss": actions_loss,
        }

    def predict(self, batch: Batch, sampling: SamplingConfig) -> Batch:
        seeds, context, first = batch["seed"], self._context(batch), batch["latents"][:, :, :, :1]
        zeros = torch.zeros(len(seeds), 1, device=seeds.device)
        memories = self.expert.read(self.video(first, zeros, context)[1])
        prefix = Prefix.given(batch)
        # An expert that was trained without prefixes gains by a short one, and loses by a long one.
        longest_prefix = self.config.max_delay or batch["actions"].shape[1] // 4

        def act(noisy: Tensor, level: float) -> Tensor:
            levels = zeros + level
            if prefix:
                noisy, levels = prefix.up_to(longest_prefix).as_clean(noisy, levels)
            return self.expert(noisy, levels, memories, context)

        def imagine(noisy: Tensor, level: float) -> Tensor:
            return self._future(first, noisy, zeros + level, context)[0]

        noise = draws.normal(seeds, "actions noise", (1, *batch["actions"].shape[1:]))
        actions = sample_stream(act, noise, self.config.expert.flow.whole, sampling, prefix)
        found = {"actions": actions[:, 0]}
        if not self.config.capabilities(sampling).only_acts:
            noise = draws.normal(seeds, "video noise", batch["latents"][:, :, :, 1:].shape[1:])
            future = sample_stream(imagine, noise, self.config.flow.whole, sampling)
            found["latents"] = torch.cat([first, future], dim=3)
        return found

    def question(self, sampling: SamplingConfig) -> Question:
        only_acts = self.config.capabilities(sampling).only_acts
        return Question(self._roles(1 if only_acts else self.clip.latent_shape[1]), [])

    def _context(self, batch: Batch) -> Tensor | None:
        tokens = [batch["text"].float()] if self.config.text else []
        if self.proprio:
            tokens.append(self.proprio(batch["state"])[:, None].float())
        return torch.cat(tokens, dim=1) if tokens else None

    def _future(
        self, first: Tensor, noisy: Tensor, level: Tensor, context: Tensor | None
    ) -> tuple[Tensor, list[FirstFrameKVCache]]:
        """Runs the video expert on `noisy` frames, which share one noise `level` (B, 1)."""
        levels = F.pad(level.expand(-1, noisy.shape[3]), (1, 0))
        output, memories = self.video(torch.cat([first, noisy], dim=3), levels, context)
        return output[:, :, :, 1:], memories

    def _video_loss(
        self, batch: Batch, context: Tensor | None
    ) -> tuple[Tensor, list[FirstFrameKVCache]]:
        seeds, flow = batch["seed"], self.config.flow.whole
        first, clean = batch["latents"].tensor_split([1], dim=3)
        noise = draws.normal(seeds, "video noise", clean.shape[1:])
        level = draw_levels(seeds, [1], flow)
        spread = level.view(-1, 1, 1, 1, 1, 1)
        output, memories = self._future(first, clean.lerp(noise, spread), level, context)
        errors = flow_errors(output, clean, noise, spread, flow).mean((1, 2, 4, 5))
        # A latent frame counts if the first of its frames lies within the episode.
        step = self.clip.window.frame_step
        spacing = step * self.clip.codec.time_stride
        return mean_within(errors, batch.get("length"), step, spacing), memories

    def _actions_loss(
        self, batch: Batch, memories: list[FirstFrameKVCache], context: Tensor | None
    ) -> Tensor:
        seeds, count = batch["seed"], self.config.expert.draws
        flow, clean = self.config.expert.flow.whole, batch["actions"][:, None]
        noise = draws.normal(seeds, "actions noise", (count, *clean.shape[2:]))
        levels = shifted(draws.uniform(seeds, "actions level", [count]), flow.shift)
        spread = levels[..., None, None]
        noisy = clean.lerp(noise, spread)
        if prefix := Prefix.drawn(batch, self.config.max_delay):
            noisy, levels = prefix.as_clean(noisy, levels)
        output = self.expert(noisy, levels, memories, context)
        errors = flow_errors(output, clean, noise, spread, flow).mean((1, 3))
        return mean_within(errors * ~prefix.held if prefix else errors, batch.get("length"))
