"""Keys for the frozen encoders, and what the planner must know of them without torch."""

from collections.abc import Iterable
from dataclasses import field
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from pydantic import PositiveInt

from robomill.config.base import Name, section
from robomill.utils.errors import ConfigError


class VaeSize(NamedTuple):
    """Describes a published VAE, for estimates of memory."""

    parameters: int
    values_per_pixel: int
    """The size of the encoder's first activations, for each pixel of a frame."""


WAN_VAES = {16: VaeSize(126_892_531, 96), 48: VaeSize(704_688_668, 40)}
"""Wan2.1's and Wan2.2's, by their latent channels."""
PIXELS_AT_ONCE = 2**22  # about 1 GiB for each of the VAE's first tensors, in bf16
STEM = "Wan2.2_VAE"
# fmt: off
CONFIG: dict[str, Any] = {
    "_class_name": "AutoencoderKLWan",
    "z_dim": 48,
    "dim_mult": [1, 2, 4, 4],
    "temperal_downsample": [False, True, True],
    "is_residual": True,
    "patch_size": 2,
    "in_channels": 12,
    "out_channels": 12,
    "scale_factor_spatial": 16,
    "latents_mean": [
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557,
        -0.1382, 0.0542, 0.2813, 0.0891, 0.1570, -0.0098, 0.0375, -0.1825,
        -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230,
        -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.0520, 0.3748,
        0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ],
    "latents_std": [
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013,
        0.8158, 1.0344, 0.5894, 1.0901, 0.6885, 0.6165, 0.8454, 0.4978,
        0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093,
        0.5709, 0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887,
        0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ],
}
LPIPS_MIN_SIDE = 16
"""The smallest image side, in pixels. The VGG trunk halves an image four times."""


@section
class Pretrained:
    """Locates the files of a pretrained model."""

    source: Name
    """A repository on the Hugging Face Hub, or a folder or file that is local or at `s3://`."""
    revision: str = "main"
    """A branch, tag or commit on the Hub."""
    folders: list[str] = field(default_factory=list)
    """Subfolders whose files make up the model; the top level if `files` is empty too."""
    files: list[str] = field(default_factory=list)
    """Further paths, whose last part may be a pattern. A `.pt` or `.pth` file must be named."""


@section
class TextConfig:
    """Configures the text encoder that embeds prompts."""

    encoder: Pretrained
    """The text encoder: a T5, mT5 or UMT5."""
    length: PositiveInt = 512
    """The prompt length, in tokens. Shorter prompts are padded with zero vectors."""
    overflow: Literal["error", "truncate"] = "error"
    """What happens to a longer prompt. The run stops if truncation makes over a tenth of the
    prompts identical, unless you set `truncate` yourself or try a recipe at a smaller size."""


@section
class LinearCodecConfig:
    """Configures the linear codec, a PCA of video patches."""

    channels: PositiveInt = 96
    """Principal components that are kept of each patch."""
    time_stride: PositiveInt = 4
    """Frames in a patch."""
    space_stride: PositiveInt = 8
    """Pixels along each side of a patch."""
    patches: PositiveInt = 100_000
    """The approximate number of patches that the PCA is fitted on."""
    whiten: bool = False
    """Scale each channel to unit variance, instead of scaling all by one factor."""

    def __post_init__(self) -> None:
        values = 3 * self.time_stride * self.space_stride**2
        if self.channels > values:
            raise ValueError(
                f"codec.linear.channels={self.channels} is more than a patch's {values} values."
            )


@section
class CodecConfig:
    """Selects and configures the codec that turns frames into latents."""

    kind: Literal["linear", "wan_vae", "pixels"]
    """The codec. `linear` is a PCA that is fitted to the data. pi0.5 takes only `pixels`."""
    linear: LinearCodecConfig = field(default_factory=LinearCodecConfig)
    wan_vae: Pretrained
    """The VAE of Wan2.1 or Wan2.2."""
    cache_latents: bool = False
    """Encode every window once with the VAE, instead of at every step. The plan states the disk
    space needed."""

    def __post_init__(self) -> None:
        if self.cache_latents and self.kind != "wan_vae":
            raise ValueError(
                "codec.cache_latents=true needs codec.kind=wan_vae: "
                f"codec.kind={self.kind} costs next to nothing in the train step."
            )


# fmt: on


def wan22_config(files: Iterable[str]) -> dict[str, Any] | None:
    """Returns the diffusers config of the Wan2.2 VAE, without widths, if `files` has that VAE."""
    return CONFIG if any(PurePosixPath(name).stem == STEM for name in files) else None


def require_lpips() -> Path:
    """Returns the path of the lpips package's weights. Importing it would need torchvision."""
    try:
        return Path(str(distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth")))
    except PackageNotFoundError:
        raise ConfigError(
            "LPIPS needs the extra `lpips`: pip install 'robomill[lpips]', "
            "or, to do without torchvision, pip install --no-deps lpips"
        ) from None
