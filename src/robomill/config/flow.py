"""Keys of flow matching: how samples are noised, and how errors count."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from robomill.config.base import Fraction, section


@section
class FlowConfig:
    predict: Literal["velocity", "clean"] = "velocity"
    """A model about as narrow as its tokens cannot carry the noise through, and needs `clean`."""
    levels: Literal["uniform", "log_normal"] = "uniform"
    """How noise levels are drawn: as by Wan, or as by Cosmos."""
    shift: PositiveFloat = 5.0
    """Multiplies the ratio of noise to signal. Above 1, more time is spent at high noise."""
    shift_by_frames: bool = False
    """Multiply it by the root of the number of latent frames too, since more frames hide less."""
    weighting: Literal["plain", "edm", "bell"] = "plain"
    """`plain` is the squared error of what is predicted, and `edm` that of the clean sample times 1
    + 1 / sigma². `bell` favours the middle levels."""
    loss_scale: PositiveFloat = 1.0
    """Multiplies the loss."""
    level_per_view: bool = False
    """Draw a level for each view, in place of one for the sample."""
    level_per_frame: bool = False
    """Draw a level for each latent frame."""
    given_level: Fraction | None = 0.0
    """The level that given frames are said to have; null is that of the noisy ones."""
    given_noise: tuple[Fraction, Fraction] = (0.0, 0.0)
    """Noise on given frames has a standard deviation from this range."""

    def __post_init__(self) -> None:
        if self.given_noise[0] > self.given_noise[1]:
            raise ValueError(f"model.flow.given_noise={list(self.given_noise)} must rise.")
        if self.weighting == "bell" and self.levels != "uniform":
            raise ValueError("model.flow.weighting=bell needs model.flow.levels=uniform.")


@section
class StructuredNoiseConfig:
    mean_cutoff: Annotated[float, Field(gt=0)] = 10.0
    """In frequency bins. Each sample's cutoff is drawn from an exponential distribution."""
    channels: PositiveInt = 4
    """The first latent channels, which alone get it."""
    seed: NonNegativeInt = 0
    """Another gives the training samples other cutoffs."""
