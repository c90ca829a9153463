"""Learns a chunk of actions from images, the state and a task's text, by regression or by flow.

Shapes: B samples of V views and T observed steps, and N noisy chunks of each.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from robomill.config.diffusion import SamplingConfig
from robomill.config.model import Blueprint
from robomill.models.base import Batch, Policy, Published
from robomill.models.diffusion import draws
from robomill.models.diffusion.flow import draw_levels, flow_errors, mean_within, sample_stream
from robomill.models.diffusion.prefix import Prefix
from robomill.models.layers.blocks import zeroed
from robomill.models.layers.embeddings import sinusoid
from robomill.models.visuomotor.config import LEVEL_CHANNELS, TEXT_WIDTH, VisuomotorConfig
from robomill.models.visuomotor.encoders import build_encoder
from robomill.models.visuomotor.network import ChunkHead, Fp32Linear, SpatialPooling, TextPooling
from robomill.models.visuomotor.state_dict_adapter import starting_weights


class VisuomotorPolicy(Policy):
    """Projects each kind of input to the MLP's width, and maps their sum to a chunk."""

    can_replay = True

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        assert isinstance(blueprint.model, VisuomotorConfig) and blueprint.action_channels
        self.config = config = blueprint.model
        clip, width, observed = blueprint.samples.clip, config.width, 1 + config.history
        self.chunk_shape = (clip.window.action_steps, blueprint.action_channels)
        if config.views:
            self.encoder = build_encoder(config, *clip.canvas)
            channels = self.encoder.widths[-1]
            self.pooling = SpatialPooling(channels, config.keypoints)
            features = config.views * observed * (2 * config.keypoints + channels)
            self.images_in = Fp32Linear(features, width)
        if config.proprio:
            assert blueprint.state_channels
            self.state_in = Fp32Linear(observed * blueprint.state_channels, width)
        if config.text:
            assert blueprint.text_channels
            self.text = TextPooling(blueprint.text_channels)
            self.text_in = nn.Linear(TEXT_WIDTH, width)
        if config.text and config.views:  # zeros leave a pretrained encoder's features as they are
            self.film = zeroed(nn.Linear(TEXT_WIDTH, 2 * sum(self.encoder.widths)))
        if config.head == "flow":
            self.noisy_in = Fp32Linear(self.chunk_shape[0] * self.chunk_shape[1], width)
            self.level_in = nn.Linear(LEVEL_CHANNELS, width)
        if config.max_delay:
            self.prefix_in = Fp32Linear(
                self.chunk_shape[0] * self.chunk_shape[1], width, bias=False
            )
            self.held_in = nn.Linear(self.chunk_shape[0], width, bias=False)
        self.continues_prefix = config.head == "flow" or bool(config.max_delay)
        self.head = ChunkHead(width, config.layers, *self.chunk_shape)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        vision = [*self.encoder.blocks, self.pooling] if self.config.views else []
        return [*vision, *self.head.blocks]

    @property
    def rate_scales(self) -> dict[str, float]:
        backbone = self.config.backbone
        scale = self.config.encoder_lr_scale or (backbone.lr_scale if backbone else 1.0)
        return {name: scale for name, _ in self.named_parameters() if name.startswith("encoder.")}

    def published_weights(self, folder: Path) -> Published:
        return starting_weights(folder, self)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        seeds, actions = batch["seed"], batch["actions"]
        prefix = Prefix.drawn(batch, self.config.max_delay)
        context = self._context(batch, self.config.state_noise, prefix)
        if self.config.head == "regression":
            errors = (self.head(context) - actions).abs().mean(2)
        else:
            count, flow = self.config.flow.draws, self.config.flow.whole
            clean = prefix.over(actions[:, None]) if prefix else actions[:, None]
            noise = draws.normal(seeds, "actions noise", (count, *self.chunk_shape))
            levels = draw_levels(seeds, [count], flow)
            spread = levels[..., None, None]
            output = self._denoise(context, clean.lerp(noise, spread), levels)
            errors = flow_errors(output, clean, noise, spread, flow).mean((1, 3))
        errors = errors * ~prefix.held if prefix else errors
        return {"loss": mean_within(errors, batch.get("length"))}

    def predict(self, batch: Batch, sampling: SamplingConfig) -> Batch:
        prefix = Prefix.given(batch)
        context = self._context(batch, 0, prefix)
        if self.config.head == "regression":
            return {"actions": self.head(context)}

        def denoise(noisy: Tensor, level: float) -> Tensor:
            return self._denoise(context, noisy, noisy.new_full((len(noisy), 1), level))

        noise = draws.normal(batch["seed"], "actions noise", (1, *self.chunk_shape))
        chunks = sample_stream(denoise, noise, self.config.flow.whole, sampling, prefix)
        return {"actions": chunks[:, 0]}

    def _context(self, batch: Batch, state_noise: float, prefix: Prefix | None = None) -> Tensor:
        """Returns all that a sample observes as one vector (B, width)."""
        parts, task = [], None
        if self.config.text:
            task = self.text(batch["text"])
            parts.append(self.text_in(task))
        if self.config.views:
            parts.append(self.images_in(self._image_features(batch["latents"], task)))
        if self.config.proprio:
            states = batch["state"][:, None]
            if self.config.history:
                states = torch.cat([batch["past_states"], states], dim=1)
            if state_noise:
                noise = draws.normal(batch["seed"], "state noise", states.shape[1:])
                states = states + state_noise * noise
            parts.append(self.state_in(states.flatten(1)))
        if prefix and self.config.max_delay:
            held = prefix.up_to(self.config.max_delay).held.float()
            parts.append(self.prefix_in((prefix.actions * held[..., None]).flatten(1)))
            parts.append(self.held_in(held))
        return sum(parts[1:], parts[0])

    def _image_features(self, pixels: Tensor, task: Tensor | None) -> Tensor:
        """Encodes (B, V, 3, T, H, W) in one pass, and concatenates each sample's features."""
        # The convolutions are fastest with the channels last in memory, as the codec leaves them.
        images = pixels.movedim(2, -1).flatten(0, 2).contiguous().movedim(-1, 1)
        films = None
        if task is not None:
            by_image = self.film(task).repeat_interleave(len(images) // len(pixels), dim=0)
            films = by_image.split([2 * width for width in self.encoder.widths], dim=1)
        return self.pooling(self.encoder(images, films)).reshape(len(pixels), -1)

    def _denoise(self, context: Tensor, noisy: Tensor, levels: Tensor) -> Tensor:
        """Predicts the clean chunks from noisy ones (B, N, steps, channels) at `levels` (B, N)."""
        level = self.level_in(sinusoid(1000 * levels, LEVEL_CHANNELS))
        return self.head(context[:, None] + self.noisy_in(noisy.flatten(2)) + level)
