"""Predicts a clip's later latent frames from its first ones, the actions and the text."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from robomill.config.model import Blueprint
from robomill.config.training import SamplingConfig
from robomill.config.video_model import VideoModelConfig
from robomill.models.diffusion.flow import Network, flow_loss, flow_sample
from robomill.models.layers.patches import from_tokens, to_tokens
from robomill.models.layers.positions import grid_positions
from robomill.models.layers.wan import WanTransformer
from robomill.models.layers.wan_weights import read_published
from robomill.models.model import Batch, Model, require_fit
from robomill.models.video.actions import ActionEmbedding

MAX_TIMESTEP = 1000


class WorldModel(Model):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        assert isinstance(blueprint.model, VideoModelConfig)
        self.config = config = blueprint.model
        clip = blueprint.samples.clip
        channels, frames, height, width = clip.latent_shape
        self.given = clip.codec.latent_frames(clip.window.given)
        self.future_shape = (channels, frames - self.given, height, width)
        self.grid = (height // config.patch, width // config.patch)
        # The latent frames that are tokens.
        self.frames = range(0 if config.given_as == "tokens" else self.given, frames)
        token_channels = channels * config.patch**2
        self.transformer = WanTransformer(
            in_channels=token_channels * (1 + self.frames.start),
            out_channels=token_channels,
            text_channels=blueprint.text_channels,
            width=config.width,
            layers=config.layers,
            heads=config.heads,
            ffn_width=config.ffn_width,
        )
        if blueprint.action_channels:
            steps = clip.codec.time_stride * clip.window.frame_step
            self.action_embedding = ActionEmbedding(
                blueprint.action_channels, steps, config.action_octaves, config.width
            )
        if config.learned_positions:
            places = (self.grid[0] * self.grid[1], config.width)
            self.place_embedding = nn.Parameter(0.1 * torch.randn(places))
            if blueprint.action_channels:
                self.place_gain = nn.Parameter(torch.randn(places))

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return list(self.transformer.blocks)

    def published_weights(self, folder: Path) -> dict[str, Tensor]:
        tensors = read_published(folder, self.transformer)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        require_fit(self.transformer.state_dict(), shapes, folder)
        return {f"transformer.{name}": tensor for name, tensor in tensors.items()}

    def split_tokens(self, ranks: ProcessGroup) -> None:
        self.transformer.context_ranks = ranks

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        (latents,) = batch["latents"].unbind(1)
        given, future = latents[:, :, : self.given], latents[:, :, self.given :]
        network = self._network(given, batch.get("actions"), batch.get("text"))
        change = future - self._baseline(given)
        return {"loss": flow_loss(network, change, batch["seed"], self.config.flow)}

    def predict(self, batch: Batch, sampling: SamplingConfig) -> Batch:
        (given,) = batch["latents"].unbind(1)
        network = self._network(given, batch.get("actions"), batch.get("text"))
        if sampling.guidance != 1:
            against = self._network(given, batch.get("actions"), batch["negative_text"])
            network = _guided(network, against, sampling.guidance)
        flow = self.config.flow
        change = flow_sample(network, self.future_shape, batch["seed"], flow, sampling.steps)
        return {"latents": torch.cat([given, self._baseline(given) + change], dim=2)[:, None]}

    def _baseline(self, given: Tensor) -> Tensor | float:
        return given[:, :, -1:] if self.config.residual else 0

    def _network(self, given: Tensor, actions: Tensor | None, text: Tensor | None) -> Network:
        """The denoiser of the future frames, for these conditions."""
        patch, (_, future_frames, height, width) = self.config.patch, self.future_shape
        positions = grid_positions(self.frames, *self.grid, given.device)
        is_future = torch.arange(self.frames.start, self.frames.stop, device=given.device)
        is_future = is_future >= self.given
        conditions = self._conditions(actions)

        def denoise(noisy: Tensor, levels: Tensor) -> Tensor:
            if self.config.given_as == "tokens":
                latents = torch.cat([given, noisy], dim=2)
            else:
                stacked = given.flatten(1, 2)[:, :, None].expand(-1, -1, future_frames, -1, -1)
                latents = torch.cat([noisy, stacked], dim=1)
            timesteps = MAX_TIMESTEP * levels[:, None] * is_future
            tokens = self.transformer(
                to_tokens(latents, patch), positions, timesteps, text, **conditions
            )
            return from_tokens(tokens, patch, height, width)[:, :, -future_frames:]

        return denoise

    def _conditions(self, actions: Tensor | None) -> dict[str, Tensor]:
        conditions = {}
        if actions is not None:
            conditions["group_condition"] = self.action_embedding(actions)[:, self.frames.start :]
        if self.config.learned_positions:
            places = self.place_embedding.expand(1, len(self.frames), -1, -1)
            if actions is not None:
                places = places + conditions["group_condition"][:, :, None] * self.place_gain
            conditions["token_condition"] = places.flatten(1, 2)
        return conditions


def _guided(network: Network, against: Network, guidance: float) -> Network:
    return lambda noisy, levels: against(noisy, levels).lerp(network(noisy, levels), guidance)
