"""Keys for a model that reads its texts as tokens, and may learn to write some."""

from dataclasses import fields
from enum import IntEnum
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from robomill.config.base import Name, section, unhashed
from robomill.config.features import Pretrained


class Kind(IntEnum):
    """What a token is to the model."""

    PADDING = 0
    PROMPT = 1
    """It sees its whole run of such tokens, and all before."""
    TARGET = 2
    """Text that is learned. Like those below, it sees only what came before."""
    CODE = 3
    """A FAST token, which is learned, and hidden from the actions."""
    MARK = 4
    """Around the codes: hidden too, but not learned."""


@section
class FastFit:
    """The keys of the action_tokenizer step."""

    vocabulary: Annotated[int, Field(ge=256)] = 1024
    """At most so many codes, of which 256 are the bytes."""
    scale: PositiveFloat = 10.0
    """Multiplies the cosine coefficients before they are rounded."""
    chunks: PositiveInt = 16_384
    """At most so many are fitted on, and as many others are measured."""
    length: PositiveInt = 256
    """Tokens of one chunk."""
    max_error: PositiveFloat = unhashed(0.1)
    """RMS, of normalised actions after a round trip."""
    max_channel_error: PositiveFloat = unhashed(0.2)


@section
class FastConfig(FastFit):
    published: Pretrained | None = None
    """A tokenizer to check and use, in place of fitting one."""
    skip: NonNegativeInt = 1152
    """Ids at the end of the model's vocabulary that the codes leave alone. They count down."""

    @property
    def fit(self) -> FastFit:
        return FastFit(**{key.name: getattr(self, key.name) for key in fields(FastFit)})


@section
class LanguageConfig:
    tokenizer: Pretrained
    bos: Name
    eos: Name
    length: PositiveInt = 200
    """Tokens of a sample's text."""
    recipe: str | None = None
    """A blend of prompts: a built-in one's name, or a YAML file. By default the task alone."""
    fast: FastConfig | None = None

    def __post_init__(self) -> None:
        if self.recipe == "":
            raise ValueError("language.recipe is empty. Name a recipe, or set it to null.")


@section
class ActionCodes:
    """A FAST tokenizer."""

    format: Literal[1] = 1
    scale: PositiveFloat
    lowest: int | None
    """The rounded coefficient that is spelt as character 0. With None, characters stand for
    0, -1, 1, -2 and so on, and there is no lowest."""
    vocabulary: int
    """Every code lies below it."""
    merges: str
    """The byte-pair encoder, as the JSON of the `tokenizers` library."""
