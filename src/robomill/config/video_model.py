"""Keys of the video world model."""

from dataclasses import field
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from robomill.config.base import section
from robomill.config.model import ModelConfig, Needs
from robomill.config.samples import SampleConfig
from robomill.errors import ConfigError


@section
class FlowConfig:
    predict: Literal["velocity", "clean"] = "velocity"
    """A model that is narrow beside its tokens cannot carry the noise through: use `clean`."""
    shift: PositiveFloat = 5.0
    """Above 1, training and sampling spend more time at high noise."""


@section
class VideoModelConfig(ModelConfig):
    module: ClassVar[str] = "robomill.models.video.world_model.WorldModel"
    version: ClassVar[int] = 1

    width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt
    ffn_width: PositiveInt
    patch: PositiveInt = 2
    """A token covers patch x patch latents of one frame."""
    flow: FlowConfig = field(default_factory=FlowConfig)
    given_as: Literal["tokens", "channels"] = "tokens"
    """Given frames as clean tokens, or, in half the time, as more channels of the noisy ones."""
    residual: bool = False
    """Generate the change from the last given latent, so that a still scene is the easy case."""
    learned_positions: bool = False
    """Adds a vector for each place, scaled by the actions. Models from scratch learn faster."""
    actions: bool = True
    action_octaves: NonNegativeInt = 4
    text: bool = True

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads) or self.width < 6 * self.heads:
            raise ValueError(
                f"model.width={self.width} must split into model.heads={self.heads} "
                "heads of an even size, 6 or more."
            )

    @property
    def label(self) -> str:
        return f"wan-{self.width}x{self.layers}"

    @property
    def needs(self) -> Needs:
        return Needs(cameras=1, actions=self.actions, text=self.text)

    def check(self, samples: SampleConfig) -> None:
        pixels = samples.clip.codec.space_stride * self.patch
        frames = samples.clip.frames
        if frames.height % pixels or frames.width % pixels:
            raise ConfigError(
                f"frames.height={frames.height} and frames.width={frames.width} must be multiples "
                f"of {pixels}: the codec's stride times model.patch={self.patch}."
            )

    def check_context(self, ranks: int, samples: SampleConfig) -> None:
        _, _, height, width = samples.clip.latent_shape
        tokens = height * width // self.patch**2
        if self.heads % ranks or tokens < ranks:
            raise ConfigError(
                f"parallel.context={ranks} must divide model.heads={self.heads}, "
                f"and be at most the {tokens} tokens of a frame."
            )
