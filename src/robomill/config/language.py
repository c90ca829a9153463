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
    """The most codes. 256 of them are the bytes, and little data may not fill the rest."""
    scale: PositiveFloat = 10.0
    """Multiplies the coefficients before they are rounded. Higher is finer, and takes more
    tokens."""
    chunks: PositiveInt = 16_384
    """The most that are fitted on, the most other training chunks that are measured, and the most
    held-out ones."""
    length: PositiveInt = 256
    """The most tokens of one chunk."""
    max_error: PositiveFloat = unhashed(0.1)
    """The highest RMS error of normalised actions after a round trip."""
    max_channel_error: PositiveFloat = unhashed(0.2)
    """The same, for any one channel."""


@section
class FastConfig(FastFit):
    published: Pretrained | None = None
    """A tokenizer to check and use, in place of fitting one. It brings its own vocabulary and
    scale."""
    skip: NonNegativeInt = 1152
    """Ids at the end of the model's vocabulary that the codes leave alone."""

    @property
    def fit(self) -> FastFit:
        return FastFit(**{key.name: getattr(self, key.name) for key in fields(FastFit)})


@section
class LanguageConfig:
    tokenizer: Pretrained
    """Files among which is a `tokenizer.json`."""
    bos: Name
    """Its token for the start."""
    eos: Name
    """Its token for the end of a target."""
    length: PositiveInt = 200
    """Tokens of a sample's text. Preflight goes through all texts, and refuses a longer one."""
    recipe: str | None = None
    """A blend of prompts: the name of a built-in one or of one in `config/prompts/`, or a path. By
    default the task alone."""
    fast: FastConfig | None = None
    """The model also learns to write actions as tokens. `{}` turns it on."""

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
