"""Keys of the visuomotor policy, and the architectures of its pretrained image encoders."""

from dataclasses import field, replace
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from robomill.config.base import added, section
from robomill.config.data import Offsets, WindowConfig
from robomill.config.diffusion import (
    FlowConfig,
    SamplingConfig,
    require_policy_sampling,
    require_room_for_delay,
)
from robomill.config.encoders import Pretrained
from robomill.config.finetuning import StartKind
from robomill.config.footprint import Footprint, InputSizes
from robomill.config.model import Capabilities, ModelConfig, Needs
from robomill.config.samples import SampleConfig
from robomill.utils.errors import ConfigError

RESNET_WIDTHS = (64, 128, 256, 512)
PATCH = 14  # pixels, in DINOv2
TEXT_WIDTH = 256
LEVEL_CHANNELS = 64


class ResNetShape(NamedTuple):
    """Describes a ResNet v1.5, and names its published weights."""

    repository: str
    depths: tuple[int, ...]
    bottleneck: bool = False
    lr_scale: float = 0.1


class DinoShape(NamedTuple):
    """Describes a DINOv2, and names its published weights."""

    repository: str
    width: int
    heads: int
    layers: int = 12
    lr_scale: float = 0.02


PRETRAINED: dict[str, ResNetShape | DinoShape] = {
    "resnet18": ResNetShape("microsoft/resnet-18", (2, 2, 2, 2)),
    "resnet34": ResNetShape("microsoft/resnet-34", (3, 4, 6, 3)),
    "resnet50": ResNetShape("microsoft/resnet-50", (3, 4, 6, 3), bottleneck=True),
    "dinov2_small": DinoShape("facebook/dinov2-small", width=384, heads=6),
    "dinov2_base": DinoShape("facebook/dinov2-base", width=768, heads=12),
}
EncoderName = Literal["conv", "resnet18", "resnet34", "resnet50", "dinov2_small", "dinov2_base"]


def patch_grid(height: int, width: int) -> tuple[int, ...]:
    """Returns the rows and columns of patches that DINOv2 makes of an image of this size."""
    return tuple(max(round(side / PATCH), 1) for side in (height, width))


@section
class ConvConfig:
    """Configures the small encoder that learns from scratch."""

    widths: Annotated[list[PositiveInt], Field(min_length=1)] = field(
        default_factory=lambda: [64, 128, 128, 256, 256]
    )
    """The channels of each residual block. The stem has stride 4, and the second block stride 2."""


@section
class FlowHeadConfig:
    """Configures the flow-matching head."""

    draws: PositiveInt = 4
    """Noisy chunks per training sample. They share one forward pass of the image encoder."""
    shift: PositiveFloat = 1.0
    """Multiplies the noise-to-signal ratio of a uniformly drawn noise level."""

    @property
    def whole(self) -> FlowConfig:
        """The full `FlowConfig`. An MLP cannot pass a long chunk's noise through, so it predicts
        the clean chunk."""
        return FlowConfig(predict="clean", shift=self.shift)


@section
class VisuomotorConfig(ModelConfig):
    """Configures a policy that maps images, the state and a task's text to a chunk of actions."""

    module: ClassVar[str] = "robomill.models.visuomotor.model.VisuomotorPolicy"
    version: ClassVar[int] = 2
    fixed_keys: ClassVar[tuple[str, ...]] = (
        *("views", "encoder", "conv.widths", "resnet_stages", "keypoints", "proprio"),
        *("text", "head", "width", "layers", "max_delay"),
    )

    views: NonNegativeInt = 1
    """The number of cameras, which share one image encoder. With 0, the policy sees no image."""
    encoder: EncoderName = "resnet18"
    """The image encoder. `conv` is small, and learns from scratch. The others start from their
    makers' weights on the Hub, unless `model.weights` names others or `init=random` is set."""
    conv: ConvConfig = field(default_factory=ConvConfig)
    resnet_stages: Annotated[int, Field(ge=1, le=4)] = 4
    """How many of a ResNet's four stages are used. With 3, its features have stride 16 and not 32,
    which suits small images."""
    encoder_lr_scale: PositiveFloat | None = None
    """Multiplies the image encoder's learning rate. By default it is 0.1 for a ResNet, 0.02 for
    DINOv2, and 1 for `conv` and with `init=random`."""
    keypoints: PositiveInt = 64
    """How many image positions a spatial softmax reads from each image's features."""

    proprio: bool = True
    """Whether the policy reads the state."""
    state_noise: NonNegativeFloat = 0.0
    """The standard deviation of the noise that the loss adds to the normalized state."""
    history: NonNegativeInt = 0
    """How many earlier observations the policy reads, besides the present one."""
    history_step: PositiveInt = 1
    """Rows from one of those observations to the next."""
    text: bool = False
    """Whether the policy reads the task's text, which also modulates the image encoder (FiLM)."""

    head: Literal["regression", "flow"] = "regression"
    """`regression` predicts the chunk in one pass, with an L1 loss. `flow` samples it by flow
    matching, which can follow demonstrations that solve a task in several ways."""
    flow: FlowHeadConfig = field(default_factory=FlowHeadConfig)
    width: PositiveInt = 1024
    """The hidden size of the MLP that gives the chunk."""
    layers: PositiveInt = 4
    """The number of residual blocks in that MLP."""
    max_delay: NonNegativeInt = added(0)
    """Train the policy to continue up to this many actions that are under way, for a robot that
    moves on while it predicts. Use the longest latency that you expect, in steps."""

    def __post_init__(self) -> None:
        if not (self.views or self.proprio):
            raise ValueError(
                "With model.views=0 and model.proprio=false the policy would observe nothing. "
                "Give it a camera or the state."
            )
        if self.history_step != 1 and not self.history:
            raise ValueError("model.history_step acts only with model.history above 0.")

    @property
    def label(self) -> str:
        return f"visuomotor-{self.encoder if self.views else 'state'}"

    @property
    def needs(self) -> Needs:
        return Needs(
            cameras=self.views,
            actions=True,
            text=self.text,
            state=self.proprio,
            takes_padding=True,
            takes_chunk=True,
        )

    @property
    def backbone(self) -> ResNetShape | DinoShape | None:
        """The encoder's architecture, or None for `conv` and for a policy without a camera."""
        shape = PRETRAINED.get(self.encoder) if self.views else None
        if isinstance(shape, ResNetShape):
            return shape._replace(depths=shape.depths[: self.resnet_stages])
        return shape

    @property
    def published(self) -> Pretrained | None:
        return self.weights or (self.backbone and Pretrained(source=self.backbone.repository))

    def offsets(self, window: WindowConfig) -> Offsets:
        if not self.history:
            return window.offsets
        observed = range(-self.history * self.history_step, 1, self.history_step)
        return Offsets(
            frames=observed if self.views else [0],
            state=observed if self.proprio else [0],
            actions=window.offsets.actions,
        )

    def capabilities(self, sampling: SamplingConfig) -> Capabilities:
        is_flow = self.head == "flow"
        return Capabilities(
            acts=True,
            denoises=is_flow,
            guides_prefix=is_flow and not self.max_delay,
            only_acts=True,
        )

    def idle_keys(self, has_first_weights: bool) -> dict[str, str]:
        idle = {} if self.head == "flow" else {"flow": "With model.head=regression"}
        if self.encoder != "conv":
            idle["conv"] = f"With model.encoder={self.encoder}"
        if not isinstance(self.backbone, ResNetShape):
            idle["resnet_stages"] = f"With model.encoder={self.encoder}"
        if not self.views:
            of_images = ["encoder", "conv", "resnet_stages", "encoder_lr_scale", "keypoints"]
            idle |= dict.fromkeys(of_images, "Without a camera")
        if not self.proprio:
            idle["state_noise"] = "With model.proprio=false"
        return idle

    def footprint(self, sizes: InputSizes) -> Footprint:
        from robomill.models.visuomotor.footprint import visuomotor_footprint  # imports this module

        return visuomotor_footprint(self, sizes)

    def check(self, samples: SampleConfig) -> None:
        clip = samples.clip
        if clip.codec.kind != "pixels":
            raise ConfigError(
                f"codec.kind={clip.codec.kind}: this model has an image encoder of its own. "
                "Set codec.kind=pixels."
            )
        if not clip.window.chunk or clip.window.offsets.frames[-1] or not clip.window.given:
            raise ConfigError(
                "This model predicts a chunk of actions and no frames. Set window.frames=1, "
                "window.given=1, and window.chunk to the chunk's length."
            )
        require_room_for_delay(self.max_delay, clip.window.action_steps)

    def keys_fixed_by(self, earlier: Self) -> tuple[str, ...]:
        idle = self.idle_keys(has_first_weights=True)
        return tuple(key for key in self.fixed_keys if key.partition(".")[0] not in idle)

    def for_start(self, start: StartKind) -> Self:
        if start == "random" and self.backbone and not self.encoder_lr_scale:
            return replace(self, encoder_lr_scale=1.0)  # there are no features to preserve
        return self

    def check_start(self, start: StartKind, samples: SampleConfig) -> None:
        if start == "published" and not self.backbone:
            cause = "model.encoder=conv" if self.views else "A policy without a camera"
            raise ConfigError(
                f"{cause} has no place for published weights. Set model.weights=null, or choose "
                "the model.encoder that they are for."
            )

    def check_sampling(self, ways: list[SamplingConfig], samples: SampleConfig) -> None:
        require_policy_sampling(ways, also=None)
