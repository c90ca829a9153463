"""Keys of the vision-language-action model, pi0.5."""

from dataclasses import field
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from robomill.config.base import section
from robomill.config.diffusion import SamplingConfig, require_policy_sampling
from robomill.config.finetuning import StartKind
from robomill.config.footprint import Footprint, InputSizes
from robomill.config.model import Capabilities, ModelConfig, Needs
from robomill.config.samples import SampleConfig
from robomill.utils.errors import ConfigError

LOGITS_AT_ONCE = 2**27  # 512 MiB in fp32: 521 tokens of PaliGemma's vocabulary


@section
class VisionConfig:
    """Configures the SigLIP vision encoder."""

    width: PositiveInt
    """SigLIP's hidden size."""
    layers: PositiveInt
    """The number of SigLIP blocks."""
    heads: PositiveInt
    """The number of SigLIP attention heads, which must divide the width."""
    ffn_width: PositiveInt
    """The hidden size of SigLIP's feed-forward layers."""
    patch: PositiveInt = 14
    """The patch size, in pixels. Frames must be square, and a multiple of it."""


@section
class VlaExpertConfig:
    """Configures pi0.5's action expert."""

    width: PositiveInt
    """The action expert's hidden size. It has Gemma's depth and heads."""
    ffn_width: PositiveInt
    """The hidden size of the expert's feed-forward layers."""
    channels: PositiveInt | None = 32
    """Actions are zero-padded to this many channels. Null disables padding."""
    draws: PositiveInt = 1
    """Noisy chunks per training sample. They share one forward pass of the language model."""


@section
class LossWeights:
    """Holds the weights of pi0.5's three losses."""

    flow: PositiveFloat = 1.0
    """The weight of `flow_loss`."""
    text: PositiveFloat = 1.0
    """The weight of `text_loss`. It needs `language.recipe`."""
    fast: PositiveFloat = 1.0
    """The weight of `fast_loss`. It needs `language.fast`."""


@section
class VlaConfig(ModelConfig):
    """Configures pi0.5: a PaliGemma backbone with a flow-matching action expert."""

    module: ClassVar[str] = "robomill.models.vla.model.VisionLanguageActionModel"
    version: ClassVar[int] = 1
    fixed_keys: ClassVar[tuple[str, ...]] = (
        *("width", "layers", "heads", "head_size", "ffn_width", "vocabulary", "vision"),
        *("expert.width", "expert.ffn_width"),
    )

    width: PositiveInt
    """Gemma's hidden size."""
    layers: PositiveInt
    """The number of Gemma blocks."""
    heads: PositiveInt
    """The number of query heads. The heads of a layer share one key and value."""
    head_size: PositiveInt
    """The size of an attention head."""
    ffn_width: PositiveInt
    """The hidden size of Gemma's feed-forward layers."""
    vocabulary: PositiveInt
    """The vocabulary size, which must cover the tokenizer's ids. FAST ids count down from its end,
    less `language.fast.skip`, and may share ids with rare words, as in PaliGemma."""
    vision: VisionConfig
    expert: VlaExpertConfig

    views: PositiveInt = 1
    """The number of cameras, in the order of `dataset.cameras`."""
    proprio: bool = True
    """Whether the prompt includes the state."""
    insulate: bool = False
    """Knowledge insulation: stop the flow loss's gradient before PaliGemma. With no
    `language.recipe` and no FAST, only the expert then learns, which needs pretrained weights."""
    losses: LossWeights = field(default_factory=LossWeights)
    head_lr_scale: PositiveFloat = 1.0
    """Multiplies the learning rate of the token embedding, which is Gemma's head too."""

    def __post_init__(self) -> None:
        for key, value, factor in [
            ("head_size", self.head_size, 2),
            ("expert.width", self.expert.width, 2),
            ("vision.width", self.vision.width, self.vision.heads),
        ]:
            if value % factor:
                raise ValueError(f"model.{key}={value} must be a multiple of {factor}.")

    @property
    def label(self) -> str:
        return f"vla-{self.width}x{self.layers}"

    @property
    def needs(self) -> Needs:
        return Needs(
            cameras=self.views,
            actions=True,
            text=True,
            vocabulary=self.vocabulary,
            state=self.proprio,
            takes_padding=True,
            takes_chunk=True,
        )

    def capabilities(self, sampling: SamplingConfig) -> Capabilities:
        return Capabilities(acts=True, only_acts=True, guides_prefix=True)

    def footprint(self, sizes: InputSizes) -> Footprint:
        from robomill.models.vla.footprint import vla_footprint  # which imports this module

        return vla_footprint(self, sizes)

    def check(self, samples: SampleConfig) -> None:
        clip, patch = samples.clip, self.vision.patch
        if clip.codec.kind != "pixels":
            raise ConfigError(f"codec.kind={clip.codec.kind}: this model needs codec.kind=pixels.")
        if not clip.window.chunk or clip.window.given != 1:
            raise ConfigError(
                "This model acts on one frame. Set window.frames=1, window.given=1, and "
                "window.chunk to the number of actions."
            )
        if clip.frames.height != clip.frames.width or clip.frames.width % patch:
            raise ConfigError(
                f"frames.height={clip.frames.height} and frames.width={clip.frames.width} must be "
                f"the same multiple of model.vision.patch={patch}."
            )
        language = samples.language
        assert language
        for loss, key, is_on in [
            ("text", "recipe", language.recipe),
            ("fast", "fast", language.codes),
        ]:
            if (weight := getattr(self.losses, loss)) != 1 and not is_on:
                raise ConfigError(f"model.losses.{loss}={weight:g} needs language.{key}.")

    def check_start(self, start: StartKind, samples: SampleConfig) -> None:
        language = samples.language
        assert language
        if self.insulate and start == "random" and not (language.recipe or language.codes):
            raise ConfigError(
                "model.insulate=true with no language.recipe, language.fast or first weights: the "
                "vision-language model would stay at its random start. Set it to false."
            )

    def check_sampling(self, ways: list[SamplingConfig], samples: SampleConfig) -> None:
        require_policy_sampling(ways, also=None)
