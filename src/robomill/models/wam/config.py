"""Keys of the world-action model: Fast-WAM, FlashWAM and what lies between."""

import json
from collections.abc import Iterator
from dataclasses import field
from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from robomill.config.base import added, section
from robomill.config.diffusion import (
    FlowConfig,
    SamplingConfig,
    require_policy_sampling,
    require_room_for_delay,
)
from robomill.config.finetuning import StartKind
from robomill.config.footprint import Footprint, InputSizes
from robomill.config.model import Capabilities, ModelConfig, Needs
from robomill.config.samples import SampleConfig, Tiling
from robomill.models.video.config import VideoModelConfig, Widths
from robomill.utils.errors import ConfigError

VIDEO_MODEL = f"{VideoModelConfig.__module__}.{VideoModelConfig.__name__}"
AS_PUBLISHED = {"text": True, "stem_width": None, "learned_positions": False}
"""The values that Wan's published weights need. Without text the context has another width, and the
other two would disturb what Wan has learned."""


@section
class ExpertFlow:
    """Holds the subset of the `FlowConfig` keys that an expert has."""

    predict: Literal["velocity", "clean"] = "velocity"
    """What the expert predicts. One whose width is close to its tokens' dimension cannot pass the
    noise through, and needs `clean`."""
    shift: PositiveFloat = 5.0
    """Multiplies the noise-to-signal ratio of a uniformly drawn noise level."""
    weighting: Literal["plain", "bell"] = "bell"
    """The loss weighting. `plain` is the squared error of the prediction, and `bell` favors the
    middle noise levels."""

    @property
    def whole(self) -> FlowConfig:
        """The full `FlowConfig`, with defaults for the other keys."""
        return FlowConfig(predict=self.predict, shift=self.shift, weighting=self.weighting)


@section
class ActionExpertConfig:
    """Configures the action expert of a world-action model."""

    width: PositiveInt
    """The action expert's hidden size. Its heads match the video expert's in number and size."""
    layers: PositiveInt
    """The number of action expert blocks, which may differ from the video expert's."""
    ffn_width: PositiveInt
    """The hidden size of the action expert's feed-forward layers."""
    reads: Literal["layers", "fused"] = "fused"
    """Which video keys and values the actions attend to. With `fused`, each head mixes all video
    layers by a learned softmax. With `layers`, each action layer reads one video layer: evenly
    spaced, and ending with the last."""
    undo_rope: bool = True
    """Remove the 3D RoPE from the video keys, and place them at the first action's position, since
    actions use 1D RoPE."""
    cross_attention: bool = False
    """Cross-attend to the text and the state. Without it, they reach the actions only through the
    video's keys and values."""
    init: Literal["random", "video"] = "random"
    """With `video`, the action expert starts as a resized copy of the published video expert, and
    needs as many layers."""
    flow: ExpertFlow = field(default_factory=ExpertFlow)
    """Flow matching for the actions, whose noise levels are independent of the video's."""
    draws: PositiveInt = 1
    """Noisy chunks per training sample. They share one forward pass of the video expert."""


@section
class WamConfig(ModelConfig):
    """Configures a world-action model: a Wan video expert and an action expert."""

    module: ClassVar[str] = "robomill.models.wam.model.WorldActionModel"
    version: ClassVar[int] = 1
    fixed_keys: ClassVar[tuple[str, ...]] = (
        *("width", "layers", "heads", "ffn_width", "patch", "text", "proprio", "flow.predict"),
        *("stem_width", "learned_positions", "expert.width", "expert.layers", "expert.ffn_width"),
        *("expert.reads", "expert.undo_rope", "expert.cross_attention", "expert.flow.predict"),
    )

    width: PositiveInt
    """The video expert's hidden size."""
    layers: PositiveInt
    """The number of video expert blocks."""
    heads: PositiveInt
    """The number of attention heads. Each head's size must be even."""
    ffn_width: PositiveInt
    """The hidden size of the video expert's feed-forward layers."""
    patch: PositiveInt = 2
    """A token covers patch x patch latents of one frame."""
    flow: ExpertFlow = field(default_factory=ExpertFlow)
    video_loss_weight: NonNegativeFloat = 1.0
    """The weight of the video loss. The action loss has weight 1."""
    expert: ActionExpertConfig
    max_delay: NonNegativeInt = added(0)
    """Train the policy to continue up to this many actions that are under way, for a robot that
    moves on while it predicts. Use the longest latency that you expect, in steps."""

    views: PositiveInt = 1
    """The number of cameras, in the order of `dataset.cameras`. They are tiled into one image."""
    tiling: Tiling = "side_by_side"
    """How the cameras are tiled. With `first_above`, the others shrink to share a row under the
    first."""
    text: bool = True
    """Whether the context has the prompt's embedding."""
    proprio: bool = True
    """Whether the context has one more token, for the normalized state at the first row."""

    stem_width: PositiveInt | None = None
    """For training from scratch: the channels of three convolutions over the first frame's latents,
    whose output is added to its tokens."""
    learned_positions: bool = False
    """For training from scratch: add a learned embedding for each position, besides RoPE."""

    def __post_init__(self) -> None:
        self.video_expert  # noqa: B018 (it checks the widths)
        if self.views == 1 and self.tiling != "side_by_side":
            raise ValueError(f"model.tiling={self.tiling} needs model.views above 1.")
        if self.expert.cross_attention and not (self.text or self.proprio):
            raise ValueError("model.expert.cross_attention needs model.text or model.proprio.")
        if self.expert.init == "video" and self.expert.layers != self.layers:
            raise ValueError(
                f"model.expert.init=video starts each action layer from its video layer, but "
                f"model.expert.layers={self.expert.layers} and model.layers={self.layers}. "
                "Set model.expert.init=random."
            )

    @property
    def label(self) -> str:
        return f"wam-{self.width}x{self.layers}-{self.expert.layers}"

    @property
    def needs(self) -> Needs:
        return Needs(
            cameras=self.views,
            actions=True,
            text=self.text,
            state=self.proprio,
            tiling=self.tiling,
            takes_padding=True,
        )

    @property
    def video_expert(self) -> VideoModelConfig:
        """The config of the video expert, as a Wan video model."""
        sizes = {key: getattr(self, key) for key in ("width", "layers", "heads", "ffn_width")}
        return VideoModelConfig(type=VIDEO_MODEL, patch=self.patch, text=self.text, **sizes)

    @property
    def action_expert(self) -> Widths:
        """The sizes of the action expert's blocks."""
        return Widths(self.expert.width, self.heads, self.expert.ffn_width)

    def capabilities(self, sampling: SamplingConfig) -> Capabilities:
        only_acts = "forecast" not in (sampling.tasks or [])
        return Capabilities(acts=True, only_acts=only_acts)

    def footprint(self, sizes: InputSizes) -> Footprint:
        from robomill.models.wam.footprint import wam_footprint  # which imports this module

        return wam_footprint(self, sizes)

    def check(self, samples: SampleConfig) -> None:
        clip = samples.clip
        (height, width), pixels = clip.canvas, clip.codec.space_stride * self.patch
        if height % pixels or width % pixels:
            raise ConfigError(
                f"frames.height={clip.frames.height} and frames.width={clip.frames.width} give an "
                f"image of {height} x {width}, whose sides must be multiples of {pixels}: the "
                f"codec's stride times model.patch={self.patch}."
            )
        if clip.window.given != 1:
            raise ConfigError(f"window.given={clip.window.given}: this model acts on one frame.")
        require_room_for_delay(self.max_delay, clip.window.action_steps)

    def check_start(self, start: StartKind, samples: SampleConfig) -> None:
        if start == "random" and self.expert.init == "video":
            raise ConfigError(
                "model.expert.init=video needs published weights. Set model.expert.init=random."
            )
        if start == "published" and (faults := list(self._unlike_wan())):
            raise ConfigError("\n".join(faults))

    def check_sampling(self, ways: list[SamplingConfig], samples: SampleConfig) -> None:
        require_policy_sampling(ways, also="forecast")

    def _unlike_wan(self) -> Iterator[str]:
        for key, needed in AS_PUBLISHED.items():
            if (value := getattr(self, key)) != needed:
                yield (
                    f"model.{key}={json.dumps(value)} does not fit the published weights. "
                    f"Set model.{key}={json.dumps(needed)}, or init=random."
                )
