"""Keys for the frozen encoders."""

from dataclasses import field
from typing import Literal

from pydantic import PositiveInt

from robomill.config.base import Name, section


@section
class Pretrained:
    source: Name
    """A Hugging Face repository, or a folder or file that is local or at `s3://`."""
    revision: str = "main"
    folders: list[str] = field(default_factory=list)
    """Subfolders whose files make up the model; the top level if `files` is empty too."""
    files: list[str] = field(default_factory=list)
    """Paths or patterns within the source, such as a `.pth` file. They add to `folders`."""


@section
class TextConfig:
    encoder: Pretrained
    length: PositiveInt = 512
    """Tokens. Shorter prompts are padded with zero vectors."""
    overflow: Literal["error", "truncate"] = "error"


@section
class LinearCodecConfig:
    channels: PositiveInt = 96
    time_stride: PositiveInt = 4
    space_stride: PositiveInt = 8
    patches: PositiveInt = 100_000
    """About how many patches the fit sees."""
    whiten: bool = False
    """Give each channel unit variance, and not just all of them together."""

    def __post_init__(self) -> None:
        values = 3 * self.time_stride * self.space_stride**2
        if self.channels > values:
            raise ValueError(
                f"codec.linear.channels={self.channels} is more than a patch's {values} values."
            )


@section
class CodecConfig:
    kind: Literal["linear", "wan_vae", "pixels"]
    linear: LinearCodecConfig = field(default_factory=LinearCodecConfig)
    wan_vae: Pretrained
    cache_latents: bool = False
    """Encode every window once, before training, in place of at every step."""

    def __post_init__(self) -> None:
        if self.cache_latents and self.kind != "wan_vae":
            raise ValueError(
                "codec.cache_latents=true needs codec.kind=wan_vae: "
                f"codec.kind={self.kind} costs next to nothing in the train step."
            )
