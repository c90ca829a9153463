"""Keys of the video world model."""

from collections.abc import Iterator
from dataclasses import field
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from robomill.config.base import Name, section
from robomill.config.diffusion import FlowConfig, SamplingConfig, StructuredNoiseConfig, TasksConfig
from robomill.config.footprint import Footprint, InputSizes
from robomill.config.model import Capabilities, ModelConfig, Needs
from robomill.config.samples import ClipConfig, ControlKind, SampleConfig
from robomill.utils.errors import ConfigError, format_list

Backbone = Literal["wan", "wan_control", "cosmos"]
Stream = Literal["video", "control", "reference", "rays"]

FORECASTS = {"forecast", "world_model"}
RAY_CHANNELS = 6
TIME_CHANNELS = 256
IMAGE_CHANNELS = 1280
CONTROL_TEXT_LENGTH = 512  # diffusers tells the image's tokens from the text's by this count
LEAST_COSMOS_HEAD = 12  # diffusers' rotation divides by zero for a smaller head


class Widths(NamedTuple):
    """Holds the sizes that Wan's modules need when they are used outside a video model."""

    width: int
    heads: int
    ffn_width: int
    backbone: Backbone = "wan"


class StreamChannels(NamedTuple):
    """The number of input and output channels of each stream, in the network's order."""

    inputs: dict[str, int]
    outputs: dict[str, int]


@section
class ActionConfig:
    """Configures how a video model is conditioned on actions, and how it predicts them."""

    span: Literal["frame", "chunk"] = "frame"
    """Whether a latent frame is conditioned on the actions that lead to it, or on the whole
    window's."""
    scale: PositiveFloat = 1.0
    """Multiplies the normalized actions. Predictions are divided by it."""
    pad_to: PositiveInt | None = None
    """Zero-pad conditioning actions to this many channels, so that one checkpoint serves more
    robots."""
    octaves: NonNegativeInt = 4
    """Octaves of sine and cosine features for each conditioning action value."""
    loss_weight: PositiveFloat = 1.0
    """The loss weight of generated actions, relative to one view."""


@section
class SurgeryConfig:
    """Configures how parameters that the initial checkpoint lacks are initialized."""

    views: Literal["previous", "first", "zero"] = "previous"
    """The view whose weights a new view copies. With `zero` its projections start at zero."""
    copy: dict[Stream, Stream] = field(default_factory=dict)
    """`{control: video}` starts a new stream as a copy of one of the checkpoint's, and not at
    zero."""
    fresh: list[Stream | Literal["views", "actions"]] = field(default_factory=list)
    """Parts that are initialized as new even though the checkpoint has them."""
    unused: list[Name] = field(default_factory=list)
    """Patterns for tensors or streams of the checkpoint that may be left out."""


@section
class VideoModelConfig(ModelConfig):
    """Configures the video diffusion transformer."""

    module: ClassVar[str] = "robomill.models.video.model.WorldModel"
    version: ClassVar[int] = 3
    fixed_keys: ClassVar[tuple[str, ...]] = (
        *("backbone", "width", "layers", "heads", "ffn_width", "adaln_rank", "rope_scale"),
        *("patch", "residual", "flow.predict"),
    )

    backbone: Backbone = "wan"
    """The architecture of the transformer blocks."""
    width: PositiveInt
    """The hidden size."""
    layers: PositiveInt
    """The number of transformer blocks."""
    heads: PositiveInt
    """The number of attention heads. Each head's size must be even."""
    ffn_width: PositiveInt
    """Hidden channels of a block's feed-forward part."""
    adaln_rank: PositiveInt | None = None
    """The rank of Cosmos's AdaLN modulation. Set it for that backbone only."""
    rope_scale: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 1.0, 1.0)
    """Stretches RoPE's longest wavelength over frames, rows and columns."""
    patch: PositiveInt = 2
    """A token covers patch x patch latents of one frame."""
    fp32_stream: bool = True
    """Keep the residual stream in fp32 even with `train.precision=bf16`. A bf16 stream, as in
    diffusers, takes less memory and time."""
    surgery: SurgeryConfig = field(default_factory=SurgeryConfig)

    views: PositiveInt = 1
    """The number of cameras, in the order of `dataset.cameras`."""
    view_projections: bool = True
    """Each view has its own input projection and head."""
    view_timesteps: bool = True
    """Each view has its own timestep embedder."""
    view_embedding_std: NonNegativeFloat = 0.06
    """The initial standard deviation of the learned embedding of each view but the first."""
    view_weights: list[NonNegativeFloat] | None = None
    """Each view's weight in the loss; by default 1."""
    shuffle_views: bool = False
    """Put each training sample's views in a random order."""

    control: ControlKind | None = None
    """A control image for each view: its edges, or one of `dataset.control_cameras`."""
    rays: bool = False
    """Give each latent its camera ray. `pose_est` turns it on."""
    text: bool = True
    """Cross-attention to the prompt's embedding."""
    actions: ActionConfig = field(default_factory=ActionConfig)
    tasks: TasksConfig = field(default_factory=TasksConfig)
    """The probability of each task, drawn independently. A sample that draws none gets the
    likeliest."""
    given_frames: (
        Annotated[list[NonNegativeInt], Field(min_length=1)] | Literal["random"] | None
    ) = None
    """The numbers of conditioning frames that training draws from; by default `window.given`.
    `random` is any count that the codec takes, below two thirds of the window."""

    flow: FlowConfig = field(default_factory=FlowConfig)
    structured_noise: StructuredNoiseConfig | None = None
    """Noise with the phase of the clean video at low frequencies. `{}` turns it on."""

    # For models from scratch.
    given_as: Literal["tokens", "channels"] = "tokens"
    """How conditioning frames enter the model. `channels` concatenates them to the noisy tokens,
    which shortens the sequence. It allows only `forecast` and `world_model`, with a fixed number of
    conditioning frames."""
    residual: bool = False
    """Generate the difference from the last conditioning latent, so that a still scene is easy."""
    learned_positions: bool = False
    """Add a learned embedding for each position, and another that the actions scale."""

    def __post_init__(self) -> None:
        least = 6 if set(self.rope_scale) == {1} else 12
        if self.width % (2 * self.heads) or self.width < least * self.heads:
            raise ValueError(
                f"model.width={self.width} must split into model.heads={self.heads} "
                f"heads of an even size, {least} or more."
            )
        if (self.backbone == "cosmos") != (self.adaln_rank is not None):
            raise ValueError("model.adaln_rank must be set for model.backbone=cosmos, and only so.")
        if self.backbone == "wan_control" and not self.text:
            raise ValueError("model.backbone=wan_control needs model.text=true.")
        if self.tasks.cross_modal and not self.control:
            raise ValueError("model.tasks.cross_modal needs a second stream: set model.control.")

    @property
    def label(self) -> str:
        return f"{self.backbone}-{self.width}x{self.layers}"

    @property
    def needs(self) -> Needs:
        return Needs(
            cameras=self.views,
            actions=bool(self.tasks.world_model) or self.tasks.predicts_actions,
            text=self.text,
            control=self.control,
            rays=self.rays or bool(self.tasks.pose_est),
        )

    def stream_channels(self, clip: ClipConfig) -> StreamChannels:
        """Returns the model's channels by stream.

        With `given_as=tokens`, a stream that can be generated has masks for given and generated.
        """
        size, inputs, outputs = clip.codec.channels, {}, {}
        for name, channels, is_there, is_generated in [
            ("video", size, True, True),
            ("reference", size, self.backbone == "wan_control", False),
            ("control", size, self.control, self.tasks.cross_modal),
            ("rays", RAY_CHANNELS, self.needs.rays, self.tasks.pose_est),
        ]:
            if is_there:
                inputs[name] = channels
            if is_generated:
                outputs[name] = channels
            if is_generated and self.given_as == "tokens":
                inputs |= {f"{name}_given": 1, f"{name}_generated": 1}
        if self.backbone == "cosmos" and set(self.tasks.trained) == {"forecast"}:
            # It generates whatever is not given. Without the second mask it is the published
            # network, which has no bias that could stand for it.
            inputs.pop("video_generated", None)
        if self.given_as == "channels":
            inputs["past"] = size * clip.codec.latent_frames(clip.window.given)
        return StreamChannels(inputs, outputs)

    def footprint(self, sizes: InputSizes) -> Footprint:
        from robomill.models.video.footprint import video_footprint  # which imports this module

        return video_footprint(self, sizes)

    def given_choices(self, clip: ClipConfig) -> list[int]:
        """Returns the numbers of conditioning frames that training draws from."""
        if self.given_frames == "random":
            return list(range(1, max(2 * clip.window.frames // 3, 2), clip.codec.time_stride))
        return self.given_frames or [clip.window.given]

    def asked(self, sampling: SamplingConfig) -> list[str]:
        """Returns the tasks that `sampling` asks for, or else the default ones."""
        usual = "world_model" if self.tasks.world_model else self.tasks.likeliest
        return (
            [*sampling.tasks] if sampling.tasks else [*dict.fromkeys([usual, *self.tasks.always])]
        )

    def capabilities(self, sampling: SamplingConfig) -> Capabilities:
        asked = set(self.asked(sampling))
        allowed = FORECASTS | ({"cross_modal"} if sampling.generates == "video" else set())
        return Capabilities(
            acts="policy" in asked,
            forecasts=bool(asked & FORECASTS) and asked <= allowed,
            follows_actions=bool(self.tasks.world_model),
            reads_target=bool(self.structured_noise),
        )

    def idle_keys(self, has_first_weights: bool) -> dict[str, str]:
        idle = {} if self.needs.actions else {"actions": "In a model without actions"}
        return idle | ({} if has_first_weights else {"surgery": "Without first weights"})

    def check_diffusers(self, text_length: int) -> None:
        if faults := list(_diffusers_faults(self, text_length)):
            refusal = "export.diffusers=true, but diffusers cannot express this model."
            raise ConfigError("\n  ".join([f"{refusal} Unset it, or set:", *faults]))

    def keys_fixed_by(self, earlier: Self) -> tuple[str, ...]:
        keys = self.fixed_keys
        if self.needs.actions and earlier.needs.actions and "actions" not in self.surgery.fresh:
            keys += ("actions.scale", "actions.span", "actions.octaves")
        if earlier.learned_positions and not self.surgery.unused:
            keys += ("learned_positions",)
        return keys

    def check(self, samples: SampleConfig) -> None:
        if faults := [*self._shape_faults(samples.clip), *self._task_faults(samples.clip)]:
            raise ConfigError("\n".join(faults))

    def check_sampling(self, ways: list[SamplingConfig], samples: SampleConfig) -> None:
        views, asked = len(samples.clip.cameras), {t for way in ways for t in self.asked(way)}
        faults = [fault for way in ways for fault in self._sampling_faults(way, views)]
        for key, task in {"generates": "cross_modal", "given_views": "dyn_view_synth"}.items():
            if task not in asked and getattr(ways[0], key) != getattr(SamplingConfig(), key):
                faults.append(
                    f"sampling.{key} acts only in {task}, which neither sampling.tasks nor a "
                    "validation set asks for."
                )
        if faults:
            raise ConfigError("\n".join(dict.fromkeys(faults)))

    def check_context(self, ranks: int, samples: SampleConfig) -> None:
        _, _, height, width = samples.clip.latent_shape
        tokens = height * width // self.patch**2
        if self.heads % ranks or tokens < ranks:
            raise ConfigError(
                f"parallel.context={ranks} must divide model.heads={self.heads}, "
                f"and be at most the {tokens} tokens of a frame."
            )

    def _shape_faults(self, clip: ClipConfig) -> Iterator[str]:
        pixels, frames, views = clip.codec.space_stride * self.patch, clip.frames, len(clip.cameras)
        if frames.height % pixels or frames.width % pixels:
            yield (
                f"frames.height={frames.height} and frames.width={frames.width} must be multiples "
                f"of {pixels}: the codec's stride times model.patch={self.patch}."
            )
        if self.view_weights is not None and len(self.view_weights) != views:
            yield f"model.view_weights={self.view_weights} needs one for each of {views} views."
        if self.structured_noise and self.structured_noise.channels > clip.codec.channels:
            yield (
                f"model.structured_noise.channels={self.structured_noise.channels} is more than "
                f"the codec's {clip.codec.channels}."
            )

    def _task_faults(self, clip: ClipConfig) -> Iterator[str]:
        window, stride, choices = clip.window, clip.codec.time_stride, self.given_choices(clip)
        if any(count >= window.frames or (count and (count - 1) % stride) for count in choices):
            yield (
                f"model.given_frames={self.given_frames}: each must be 0, or 1 plus a multiple of "
                f"{stride}, and below window.frames={window.frames}."
            )
        elif window.given not in choices:
            yield (
                f"window.given={window.given} is what sampling gives the model, but with "
                f"model.given_frames={self.given_frames} it trains on {format_list(choices)}."
            )
        if self.needs.actions and window.frames == 1:
            yield "model.tasks: world_model, policy and inv_dyn need window.frames above 1."
        if self.tasks.dyn_view_synth and len(clip.cameras) == 1:
            yield "model.tasks.dyn_view_synth needs two views or more, and there is one."
        only_forecasts = set(self.tasks.trained) <= {"forecast", "world_model"}
        if self.given_as == "channels" and not (only_forecasts and choices == [window.given or -1]):
            yield (
                "model.given_as=channels needs one fixed number of given frames, and no tasks but "
                "forecast and world_model. Set model.given_as=tokens."
            )

    def _sampling_faults(self, sampling: SamplingConfig, views: int) -> Iterator[str]:
        asked, given = self.asked(sampling), set(sampling.given_views)
        if untrained := [task for task in asked if task not in self.tasks.trained]:
            yield (
                f"Sampling asks for {format_list(untrained)}, "
                "whose probability in model.tasks is 0."
            )
        # These tasks condition on the first frames anyway, so they imply `forecast`.
        implied = ["forecast"] if {"world_model", "inv_dyn", "pose_est"} & set(asked) else []
        if absent := [task for task in self.tasks.always if task not in asked + implied]:
            yield (
                f"Sampling asks for {format_list(asked)} without {format_list(absent)}, which "
                "training never does. Ask for that too, or lower its probability of 1 in "
                "model.tasks."
            )
        if "dyn_view_synth" in asked and not (given and given < set(range(views))):
            yield f"sampling.given_views={sampling.given_views} must be some of the {views} views."
        if sampling.cutoff is not None and not self.structured_noise:
            yield "sampling.cutoff acts only with model.structured_noise."
        if sampling.shift and self.flow.levels != "uniform":
            yield "sampling.shift acts only with model.flow.levels=uniform."


def _diffusers_faults(model: VideoModelConfig, text_length: int) -> Iterator[str]:
    is_cosmos = model.backbone == "cosmos"
    keys: dict[str, tuple[object, object]] = {
        "model.views": (model.views, 1),
        "model.text": (model.text, True),
        "model.given_as": (model.given_as, "tokens"),
        "model.residual": (model.residual, False),
        "model.learned_positions": (model.learned_positions, False),
    }
    for task, chance in model.tasks.trained.items():
        keys[f"model.tasks.{task}"] = (chance, chance if task == "forecast" else 0)
    if not is_cosmos:
        keys["model.rope_scale"] = (list(model.rope_scale), [1, 1, 1])
    if model.backbone == "wan_control":
        keys["text.length"] = (text_length, CONTROL_TEXT_LENGTH)
    for key, (value, needed) in keys.items():
        if value != needed:
            yield f"{key}={_typed(needed)}, not {_typed(value)}"
    if is_cosmos and model.width < LEAST_COSMOS_HEAD * model.heads:
        yield f"model.width={LEAST_COSMOS_HEAD * model.heads} or more, not {model.width}"


def _typed(value: object) -> str:
    """Spells a value as on a command line."""
    return str(value).replace(" ", "").lower()
