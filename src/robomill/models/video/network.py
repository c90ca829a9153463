"""The world model's network, which turns its streams into tokens and back.

Given actions enter through the timestep embedding, and generated ones as tokens.

Shapes: B samples, V views, C channels, and T x H x W latents.
"""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robomill.config.diffusion import FlowConfig
from robomill.config.model import Blueprint
from robomill.models.base import Model, Role
from robomill.models.diffusion import draws
from robomill.models.diffusion.flow import Streams
from robomill.models.layers.blocks import zeroed
from robomill.models.layers.embeddings import Text, from_tokens, grid_positions, to_tokens
from robomill.models.layers.transformer import ExtraTokens, Transformer
from robomill.models.video.config import ActionConfig, Backbone, StreamChannels, VideoModelConfig
from robomill.utils.errors import ConfigError

BATCH_KEYS = {"video": "latents", "control": "control", "rays": "rays", "actions": "actions"}


@dataclass(frozen=True)
class Conditions:
    """The inputs that stay fixed while a batch is denoised, for the frames that are tokens."""

    known: Streams
    """The conditioning values of each stream, and zero elsewhere."""
    roles: dict[str, Role]
    baseline: Tensor | float
    """The last conditioning frame if the model predicts a residual from it, and otherwise 0."""
    frame_condition: Tensor | None
    token_condition: Tensor | float

    def generated(self, name: str) -> Tensor:
        """Returns the mask of a stream's generated parts, shaped to broadcast over it."""
        return spread(name, self.roles[name].generated)


class VideoNetwork(Model):
    """The layers and the denoising step of the world model. `WorldModel` adds the objective."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.config = config = video_config(blueprint)
        self.clip = clip = blueprint.samples.clip
        _, frames, height, width = clip.latent_shape
        self.grid = (height // config.patch, width // config.patch)
        past = clip.codec.latent_frames(clip.window.given) if config.given_as == "channels" else 0
        self.frames = range(past, frames)  # the latent frames that are tokens
        self.flow = flow_over(frames, config.flow)

        self.channels = channels = channels_of(blueprint)
        actions = blueprint.action_channels or 0
        self.streams = [name for name in BATCH_KEYS if name in channels.inputs]
        self.streams += ["actions"] * config.needs.actions
        self.generated_streams = [*channels.outputs, *["actions"] * config.tasks.predicts_actions]
        self.transformer = Transformer(
            config,
            in_channels=sum(channels.inputs.values()) * config.patch**2,
            out_channels=sum(channels.outputs.values()) * config.patch**2,
            text_channels=blueprint.text_channels,
            views=len(clip.cameras),
            extra_channels=actions if config.tasks.predicts_actions else None,
        )
        steps = clip.codec.time_stride * clip.window.frame_step
        if config.tasks.world_model:
            if actions > (config.actions.pad_to or actions):
                raise ConfigError(
                    f"model.actions.pad_to={config.actions.pad_to}, "
                    f"but the actions have {actions} channels."
                )
            sizes = (4 * config.width, self.transformer.condition_width)
            self.action_embedding = ActionEmbedding(config.actions, actions, frames, steps, sizes)
        if config.tasks.predicts_actions:
            self.action_tokens = ActionTokens(actions, frames, steps, config.width)
        if config.learned_positions:
            places = (math.prod(self.grid), config.width)
            self.place_embedding = nn.Parameter(0.1 * torch.randn(places))
            if config.tasks.world_model:
                self.place_gain = nn.Parameter(torch.randn(places))

    def as_tokens(self, name: str, values: Tensor) -> Tensor:
        """Drops the leading frames that enter as channels rather than as tokens, if any."""
        return values if name == "actions" else values[:, :, :, self.frames.start :]

    def condition(
        self, clean: Streams, roles: dict[str, Role], seeds: Tensor, given_noise: Tensor | None
    ) -> Conditions:
        """Builds the conditions from the parts of `clean` that `roles` marks as given.

        `given_noise` (B,) is the standard deviation of the noise added to the conditioning video.
        """
        first, video, is_given = self.frames.start, clean["video"], roles["video"].given
        if given_noise is not None:
            noise = draws.normal(seeds, "given noise", video.shape[1:])
            clean = clean | {"video": video + given_noise.view(-1, 1, 1, 1, 1, 1) * noise}
        whole = {n: torch.where(spread(n, roles[n].given), clean[n], 0) for n in clean}
        known = {name: self.as_tokens(name, values) for name, values in whole.items()}
        if first:
            past = whole["video"][:, :, :, :first].flatten(2, 3)[:, :, :, None]
            known["past"] = past.expand(-1, -1, -1, len(self.frames), -1, -1)
        if "reference" in self.channels.inputs:  # the first frame, if it is given
            padding = (0, 0, 0, 0, 0, self.frames.stop - 1)
            known["reference"] = F.pad(whole["video"][:, :, :, :1], padding)[:, :, :, first:]
        baseline: Tensor | float = 0
        if self.config.residual:
            is_last = is_given & ~F.pad(is_given[:, :, 1:], (0, 1))
            baseline = (whole["video"] * spread("video", is_last)).sum(3, keepdim=True)
        frame_condition = None
        if self.config.tasks.world_model:
            embedded = self.action_embedding(known["actions"], roles["actions"].given)
            frame_condition = embedded[:, first:]
        roles = {
            name: role if name == "actions" else Role(*(mask[:, :, first:] for mask in role))
            for name, role in roles.items()
        }
        return Conditions(known, roles, baseline, frame_condition, self._places(frame_condition))

    def denoise(
        self, noisy: Streams, levels: Tensor, conditions: Conditions, text: Text | None
    ) -> Streams:
        """Runs the network once at noise `levels` (B, V, T).

        Returns what `flow.predict` names, for each stream that can be generated.
        """
        patch, (height, width) = self.config.patch, noisy["video"].shape[-2:]
        inputs, roles, extra = dict(conditions.known), conditions.roles, None
        for name, values in noisy.items():
            inputs[name] = torch.where(conditions.generated(name), values, inputs[name])
        if "actions" in noisy:
            level = self._said(spread("actions", levels), roles["actions"].generated)
            extra = self.action_tokens(inputs["actions"], roles["actions"], level.flatten())
        is_generated = torch.stack([roles[name].generated for name in self.channels.outputs]).any(0)
        for name in self.channels.outputs:
            for kind, mask in roles[name]._asdict().items():
                inputs[f"{name}_{kind}"] = spread(name, mask).expand(-1, -1, -1, -1, height, width)
        tokens, actions = self.transformer(
            to_tokens(torch.cat([inputs[name] for name in self.channels.inputs], dim=2), patch),
            grid_positions(self.frames, *self.grid, levels.device),
            self._said(levels, is_generated),
            text,
            frame_condition=conditions.frame_condition,
            token_condition=conditions.token_condition,
            extra=extra,
        )
        sizes = self.channels.outputs
        parts = from_tokens(tokens, patch, height, width).split(list(sizes.values()), dim=2)
        return dict(zip(sizes, parts, strict=True)) | ({"actions": actions} if extra else {})

    def _said(self, levels: Tensor, is_generated: Tensor) -> Tensor:
        """Returns the noise levels to embed, with any `given_level` where nothing is generated."""
        given_level = self.flow.given_level
        return levels if given_level is None else torch.where(is_generated, levels, given_level)

    def _places(self, frame_condition: Tensor | None) -> Tensor | float:
        if not self.config.learned_positions:
            return 0
        places = self.place_embedding.expand(1, len(self.frames), -1, -1)
        if frame_condition is not None:
            places = places + frame_condition[:, :, None, : self.config.width] * self.place_gain
        return places.flatten(1, 2)


def flow_over(latent_frames: int, flow: FlowConfig) -> FlowConfig:
    """Returns `flow` with the timestep shift at which a clip of this length is trained."""
    gain = math.sqrt(latent_frames) if flow.shift_by_frames else 1
    return replace(flow, shift=flow.shift * gain)


def spread(name: str, values: Tensor) -> Tensor:
    """Reshapes (B, V, T) to broadcast over a stream. Actions use the first view's last frame."""
    return values[:, :1, -1:] if name == "actions" else values[:, :, None, :, None, None]


class ActionEmbedding(nn.Module):
    """Embeds the given actions, to be added to each latent frame's timestep embedding.

    Its output starts at zero, so published weights first compute what they did without it.
    """

    def __init__(
        self, config: ActionConfig, channels: int, frames: int, steps: int, sizes: tuple[int, int]
    ) -> None:
        """`steps` actions lead to each latent frame but the first. `sizes` is (hidden, output)."""
        super().__init__()
        self.config = config
        self.frames = frames
        self.channels = config.pad_to or channels
        self.steps = steps * (frames - 1 if config.span == "chunk" else 1)
        step_features = self.channels * (1 + 2 * config.octaves) + 1  # with the flag "given"
        self.hidden = nn.Linear(self.steps * step_features, sizes[0])
        self.out = zeroed(nn.Linear(*sizes))

    def forward(self, actions: Tensor, given: Tensor) -> Tensor:
        """Maps actions (B, steps, channels) and their mask (B, 1, 1) to (B, latent frames, out)."""
        actions = F.pad(actions, (0, self.channels - actions.shape[-1]))
        # Fourier features let a small network tell nearby positions apart.
        rates = math.pi * 2.0 ** torch.arange(self.config.octaves, device=actions.device)
        angles = (actions[..., None] * rates).flatten(2)
        features = [actions, angles.sin(), angles.cos(), torch.ones_like(actions[..., :1])]
        groups = (torch.cat(features, dim=-1) * given).unflatten(1, (-1, self.steps)).flatten(2)
        embedded = self.out(F.gelu(self.hidden(groups), approximate="tanh")).float()
        if self.config.span == "chunk":
            return embedded.expand(-1, self.frames, -1)
        return F.pad(embedded, (0, 0, 1, 0))


class ActionTokens(nn.Module):
    """Makes a token of each action step, positioned in time between the latent frames."""

    def __init__(self, channels: int, frames: int, steps: int, width: int) -> None:
        super().__init__()
        self.steps = steps
        self.input = nn.Linear(channels + 2, width)
        self.places = nn.Parameter(0.1 * torch.randn((frames - 1) * steps, width))

    def forward(self, actions: Tensor, role: Role, level: Tensor) -> ExtraTokens:
        masks = [mask.expand(-1, actions.shape[1], 1) for mask in role]
        tokens = self.input(torch.cat([actions, *masks], dim=-1)).float() + self.places
        times = torch.arange(1, len(self.places) + 1, device=actions.device) / self.steps
        return ExtraTokens(tokens, F.pad(times[:, None], (0, 2)), level)


def video_config(blueprint: Blueprint) -> VideoModelConfig:
    """Returns the blueprint's model config, which must be a video model's."""
    assert isinstance(blueprint.model, VideoModelConfig)
    return blueprint.model


def channels_of(blueprint: Blueprint) -> StreamChannels:
    """Returns the channels of a blueprint's video model, by stream."""
    return video_config(blueprint).stream_channels(blueprint.samples.clip)


def published_channels(backbone: Backbone, size: int) -> StreamChannels:
    """Returns a published backbone's channels, for latents with `size` channels.

    Cosmos's third stream marks padding, and is zero for unpadded images.
    """
    inputs = {
        "wan": {"video": size},
        "wan_control": {"video": size, "control": size, "reference": size},
        "cosmos": {"video": size, "video_given": 1, "padding": 1},
    }
    return StreamChannels(inputs[backbone], {"video": size})


def ranges(streams: dict[str, int]) -> dict[str, slice]:
    """Returns each stream's slice of the concatenated channels."""
    ends = zip(streams.items(), accumulate(streams.values()), strict=True)
    return {name: slice(end - size, end) for (name, size), end in ends}
