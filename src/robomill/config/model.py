"""What every model declares, without torch, and what it is built from."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import field, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import PlainValidator

from robomill.config.action_layout import FittedRotation
from robomill.config.base import ChosenBy, adapter, section
from robomill.config.class_lookup import find_class
from robomill.config.data import MAIN, Offsets, WindowConfig
from robomill.config.diffusion import SamplingConfig
from robomill.config.encoders import Pretrained
from robomill.config.finetuning import StartKind
from robomill.config.footprint import Footprint, InputSizes
from robomill.config.language import ActionCodes
from robomill.config.samples import ControlKind, SampleConfig, Tiling
from robomill.utils.errors import ConfigError

# Exports store the short name, so the classes are free to move. A new one also joins `FAMILIES`
# in values.py, which types its keys in YAML files.
TYPES = {
    "video": "robomill.models.video.config.VideoModelConfig",
    "wam": "robomill.models.wam.config.WamConfig",
    "vla": "robomill.models.vla.config.VlaConfig",
    "visuomotor": "robomill.models.visuomotor.config.VisuomotorConfig",
}
BLUEPRINT = "blueprint.json"
CODEC = "codec"
"""The folder beside a blueprint that holds its codec."""
FITTED_CODEC = "codec.safetensors"


@section
class Needs:
    """Declares a model's inputs. Only the steps that provide them are planned."""

    cameras: int
    """The number of cameras, which may be 0."""
    actions: bool
    text: bool
    vocabulary: int | None = None
    """The vocabulary size, if the model reads text as tokens instead of embeddings."""
    control: ControlKind | None = None
    """The kind of control image that accompanies each view."""
    rays: bool = False
    state: bool = False
    tiling: Tiling | None = None
    """Set if the cameras are tiled into one image before encoding."""
    takes_padding: bool = False
    """Whether it accepts `window.pad`. Past an episode's end its last row repeats, and `length`
    in a batch lets `loss` leave those rows out."""
    takes_chunk: bool = False
    """Whether it accepts `window.chunk`, whose actions reach beyond its frames."""
    masks: bool = False
    """Whether a batch says which source, cameras and channels are real. Only then may a source
    lack one of the cameras."""

    @property
    def embeddings(self) -> bool:
        """Whether the model reads text embeddings."""
        return self.text and not self.vocabulary


@section
class Capabilities:
    """Declares what a model can be used for. The planner checks this, never a model's class."""

    acts: bool = False
    """Whether it generates actions from what a robot has observed, as a policy does."""
    forecasts: bool = False
    """Whether it generates only the frames after the conditioning frames, so that it can run
    autoregressively. `horizon.frames` needs that."""
    follows_actions: bool = False
    """Whether it was trained to predict frames from actions. `dream.world` needs that."""
    reads_target: bool = False
    """Whether sampling needs the very clip that it is to generate, as structured noise does."""
    denoises: bool = True
    """Whether it samples with a solver, so that `sampling.steps` has an effect."""
    guides_prefix: bool = False
    """Whether `sampling.prefix_guidance` acts on it."""
    only_acts: bool = False
    """Whether actions are all that it generates, so that no frame is decoded."""


@section
class ModelConfig(ABC):
    """Serves as the base class of a model's config, and tells the planner what the model needs."""

    module: ClassVar[str]
    """The dotted name of the `Model` that this configures."""
    version: ClassVar[int]
    """Raised by hand whenever the same config would train to another result."""

    fixed_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that a run must share with the trained model that it starts from."""

    type: str
    """`video`, `wam`, `vla`, `visuomotor`, or your own dataclass as MODULE.CLASS. `model=NAME` sets
    it."""
    weights: Pretrained | None = None
    """The model's published weights, if it has any."""

    @property
    @abstractmethod
    def label(self) -> str:
        """A short name for the run's folder."""

    @property
    @abstractmethod
    def needs(self) -> Needs:
        """What the model reads."""

    @property
    def published(self) -> Pretrained | None:
        """The weights that `init=published` starts from. By default they are `weights`."""
        return self.weights

    def offsets(self, window: WindowConfig) -> Offsets:
        """Returns the rows of a sample. By default they are those that the `window` keys give."""
        return window.offsets

    def capabilities(self, sampling: SamplingConfig) -> Capabilities:
        """Returns what the model can do when it is sampled in this way."""
        return Capabilities(acts=self.needs.actions)

    def footprint(self, sizes: InputSizes) -> Footprint | None:
        """Returns the model's weights and activations, or None if they are not known."""
        return None

    def idle_keys(self, has_first_weights: bool) -> dict[str, str]:
        """Returns the model's keys or sections that have no effect, each with the reason."""
        return {}

    def check_diffusers(self, text_length: int) -> None:
        """Raises a ConfigError unless the model can be exported in diffusers' layout."""
        raise ConfigError(
            f"export.diffusers=true is for Cosmos and Wan video models, not a {self.type} model."
        )

    def check(self, samples: SampleConfig) -> None:
        """Raises a ConfigError if the model cannot take such samples."""

    def keys_fixed_by(self, earlier: Self) -> tuple[str, ...]:
        """Returns the keys that must match `earlier`, the model that this run starts from."""
        return self.fixed_keys

    def for_start(self, start: StartKind) -> Self:
        """Returns the config with the defaults that depend on the initial weights filled in."""
        return self

    def check_start(self, start: StartKind, samples: SampleConfig) -> None:
        """Raises a ConfigError if the model cannot start from such weights."""

    def check_sampling(self, ways: list[SamplingConfig], samples: SampleConfig) -> None:
        """Raises a ConfigError unless the model supports all these sampling settings.

        They are the export's and each validation set's, and differ only in their tasks.
        """

    def check_context(self, ranks: int, samples: SampleConfig) -> None:
        """Raises a ConfigError unless the model supports context parallelism over `ranks`."""
        if ranks > 1:
            raise ConfigError(
                f"parallel.context={ranks}: a {self.type} model cannot split its tokens."
            )


def parse_model(data: Any) -> ModelConfig:
    """Parses a model's keys into the dataclass that their `type` names."""
    return adapter(_named_type(data)).validate_python(data)


def _named_type(data: Any) -> type[ModelConfig]:
    name = data.get("type") if isinstance(data, dict) else None
    try:
        kind: type[ModelConfig] = find_class("model.type", str(name), ModelConfig, TYPES)
    except ConfigError as error:  # so that pydantic lists it with any other faults
        raise ValueError(str(error)) from None
    if not hasattr(kind, "module"):
        raise ValueError(f'model.type={name} names no network. Add `module = "MODULE.CLASS"`.')
    return kind


def require_known_type(blueprint: Mapping[str, Any], origin: str) -> None:
    """Raises unless `model.type` is built in or already imported.

    Parsing a blueprint imports that class, and an untrusted file must not choose what code runs.
    """
    model = blueprint.get("model")
    name = str(model.get("type") if isinstance(model, dict) else None)
    module, _, member = name.rpartition(".")
    kind = vars(sys.modules[module]).get(member) if module in sys.modules else None
    is_imported = isinstance(kind, type) and issubclass(kind, ModelConfig)
    if not (is_imported or name in TYPES):
        raise ConfigError(
            f"{origin} has model.type={name!r}, which is no model of robomill's. Loading imports "
            "no other code: if you trust that module, import it first, or pass it as --import."
        )


AnyModelConfig = Annotated[ModelConfig, PlainValidator(parse_model), ChosenBy(_named_type)]


@section
class ChannelStats:
    """Holds one column's statistics, with a value for each channel."""

    min: list[float]
    max: list[float]
    mean: list[float]
    std: list[float]
    q01: list[float]
    q99: list[float]
    constant: list[bool]
    rotations: list[FittedRotation] | None = None
    """The rotations that were made continuous first. None in statistics from older versions."""


@section
class SourceStats:
    """Holds the action and state statistics of one source."""

    action: ChannelStats | None
    state: ChannelStats | None


@section
class Blueprint:
    """Holds everything needed to build a model and prepare its inputs without the dataset."""

    format: Literal[1] = 1
    model: AnyModelConfig
    model_version: int
    samples: SampleConfig
    action_stats: ChannelStats | None
    state_stats: ChannelStats | None = None
    """The statistics of the whole state column, if the model reads any of it."""
    text_channels: int | None
    pretrained: dict[str, str] = field(default_factory=dict)
    """The ids of the text encoder, the tokenizer and the VAE, by their keys."""
    action_codes: ActionCodes | None = None
    source_stats: dict[str, SourceStats] = field(default_factory=dict)
    """The statistics of every source in a mixture. The two fields above are the first source's."""

    def of(self, source: str) -> "Blueprint":
        """Returns this blueprint with the names and statistics of one of its sources."""
        if source == MAIN:
            return self
        own, samples = self.source_stats[source], self.samples.of(source)
        return replace(self, samples=samples, action_stats=own.action, state_stats=own.state)

    @property
    def action_channels(self) -> int | None:
        """The number of action channels in the model, which is that of its widest source."""
        return _widest([self.action_stats, *(own.action for own in self.source_stats.values())])

    @property
    def state_channels(self) -> int | None:
        """The number of state channels that the model reads."""
        if not (state := self.samples.state):
            return None
        stats = [self.state_stats, *(own.state for own in self.source_stats.values())]
        return len(state.channels) if state.channels else _widest(stats)


def _widest(columns: list[ChannelStats | None]) -> int | None:
    return max((len(stats.mean) for stats in columns if stats), default=None)
