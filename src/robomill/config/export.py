"""Keys for exporting, and the schema of an export's folder."""

import re
from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from robomill.config.base import REPEATED, Fps, added, derived, section, unhashed
from robomill.config.data import Flip
from robomill.config.diffusion import SamplingConfig
from robomill.config.language import PromptConfig
from robomill.config.limits import RecordedMotion
from robomill.config.model import BLUEPRINT, CODEC
from robomill.config.samples import SampleConfig
from robomill.config.step_settings import HubFiles, LocalFiles, S3Files
from robomill.utils.files import CHECKSUMS

FORMAT = 1
SETTINGS = "export.json"
WEIGHTS = "model.safetensors"
PROMPTS = "prompts"
NEGATIVE = "negative_prompt"
SET_PROMPTS = "validation_prompts"
TOKENIZER = "tokenizer"
CARD = "README.md"
DIFFUSERS = "diffusers"
LEROBOT = "lerobot"
LEROBOT_CONFIG = "config.json"
"""The file by which LeRobot's `--policy.path` finds out what kind of policy a folder holds."""
TRAINED_ON = "trained_on.parquet"
CAMERAS = "cameras.json"
"""The file in which preflight keeps its `Cameras`."""
LOADED = (SETTINGS, BLUEPRINT, WEIGHTS, CODEC, PROMPTS, NEGATIVE, SET_PROMPTS, TOKENIZER, CHECKSUMS)
"""The files and folders that `robomill.load` reads, if they are there."""
CONTENTS = (*LOADED, CARD, DIFFUSERS, LEROBOT, LEROBOT_CONFIG, TRAINED_ON)

_WORD = r"\w(?:[\w.-]{0,94}\w)?"
PinnedFiles = HubFiles | S3Files | LocalFiles


@section
class TypicalView:
    """Summarizes a fixed camera's mean frame. `inference.orientation` computes and reads it."""

    edges: Annotated[list[float], Field(min_length=256, max_length=256)]
    flip_threshold: float
    """An image counts as flipped only if flipping it gives at least this correlation."""
    tints: tuple[float, float]
    """The lowest and the highest tint."""


@section
class RecordedCamera:
    """Describes a sample of one camera's training frames, as they are after `dataset.flip`."""

    shapes: Annotated[list[tuple[PositiveInt, PositiveInt]], Field(min_length=1)]
    """Each height and width that was recorded, the most common first."""
    min: int
    max: int
    """The range of the pixel values."""
    has_blank_frames: bool
    """Whether many frames look like floats that were cast to uint8, as black frames do."""
    has_flat_edges: bool
    """Whether some frames have one color all along an edge, as a padded image does."""
    black_bars: tuple[float, float]
    """The largest share of a frame's rows, and of its columns, that black bars take."""
    view: TypicalView | None
    """None unless the camera mostly shows the same scene."""


Cameras = dict[str, dict[str, RecordedCamera]]
"""Camera measurements, by source name and then by camera name."""


@section
class RecordedColumn:
    """Holds the range of each channel in the training rows, in the robot's units."""

    min: list[float]
    max: list[float]
    example: list[float]
    """A row that lies in that range."""
    checked: list[int]
    """The channels that the model reads, and that were not constant."""
    min_norm: float = 0.0
    """The smallest Euclidean norm of a row's `checked` channels."""
    names: list[str] = field(default_factory=list)
    """One for each channel, or none if the dataset does not name them."""

    def __post_init__(self) -> None:
        if len(self.min) != len(self.max) or not set(self.checked) <= set(range(len(self.min))):
            raise ValueError("A recorded column's min, max and checked have different channels.")


@section
class RecordedTasks:
    """Summarizes the texts of the training episodes, over all sources."""

    count: int
    """How many different prompts there were."""
    only: str | None
    """The task, if there was just one. It is empty if no episode had a text."""
    has_default: bool
    """Whether some rows had no text, and so were trained with `captions.default`."""
    are_described: bool = False
    """Whether a vision-language model wrote all of them, by `captions.describe`."""


@section
class Recordings:
    """Describes one source. Cameras and columns go by that source's own names."""

    format: str | None = None
    flip: Flip | None = None
    """The flip that training applied to the stored images."""
    action_offset: int | None = None
    row_step: int | None = None
    """The values of the source's keys of these names. Older exports have neither."""
    trim_idle: bool | None = None
    """The value of `filter.trim_idle`, which older exports lack too."""
    mirrored: bool = False
    """Whether training also showed mirror images, by `train.augment.mirror`."""
    cameras: dict[str, RecordedCamera] = field(default_factory=dict)
    actions: RecordedColumn | None = None
    state: RecordedColumn | None = None


@section
class LimitStatistics:
    """Holds what the limits on one source's actions are made from."""

    motion: RecordedMotion
    state: str | None = None
    """The column that the motion's anchors refer to. The model may not read it."""
    state_range: RecordedColumn | None = None
    """Its range, by which a state in other units is refused before it moves a target."""


@section
class TrialFormat:
    """Says how a policy's trials are recorded, so that they mix with its training data.

    A server can send it to a client as `plain(format)`, which `parse` reads back.
    """

    policy: str
    """The id of the policy's export or checkpoint."""
    fps: float | None
    cameras: list[str]
    action: str
    state: str | None
    """The columns' names. `state` is None if the policy reads none."""
    state_parts: list[str] = field(default_factory=list)
    """The columns that the state was joined from, in which an observation may give it."""
    names: dict[str, list[str]] = field(default_factory=dict)
    """The names of the channels of the `action` and of the `state`, where they have any."""
    only_task: str | None = None
    """The task of all training episodes, if they had the same one."""

    @classmethod
    def of(
        cls, samples: SampleConfig, policy: str, fps: float | None, only_task: str | None = None
    ) -> "TrialFormat":
        """Returns the format of a policy with these samples."""
        assert samples.actions
        state = samples.state.column if samples.state else samples.actions.state
        return cls(
            policy=policy,
            fps=fps,
            cameras=samples.clip.cameras,
            action=samples.actions.column,
            state=state,
            state_parts=samples.joined.get(state or "", []),
            names=samples.names,
            only_task=only_task,
        )


# The attributes of a recorded trial.
POLICY, SUCCESS = "policy", "success"
ENVIRONMENT, SEED, TASK_NAME = "environment", "seed", "task_name"  # only in a simulator
TRIAL_MARK = "robomill_trial"  # always true; by it the planner knows a recording of trials


def is_hub_id(text: str) -> bool:
    """Returns whether `text` is a valid Hugging Face repository id, `owner/name`."""
    is_reserved = "--" in text or ".." in text or text.endswith(".git")
    return bool(re.fullmatch(f"{_WORD}/{_WORD}", text, re.ASCII)) and not is_reserved


@section
class ExportConfig:
    """Configures the export of the trained model."""

    hub: str | None = None
    """The Hugging Face repository to push the export to, as `owner/name`."""
    private: bool = True
    """Whether that repository is private."""
    diffusers: bool = False
    """Also write the model in diffusers' format."""
    lerobot: bool = False
    """Also write pi0.5 in LeRobot's layout, with its normalizer and tokenizer."""

    def __post_init__(self) -> None:
        if self.hub is not None and not is_hub_id(self.hub):
            raise ValueError(
                f"export.hub={self.hub!r} is no name of a repository. Write owner/name, each of "
                "at most 96 letters, digits and single - _ . between them."
            )


@section
class TextSettings:
    """Records how prompts were embedded for training, so that new ones are embedded alike."""

    encoder: Annotated[PinnedFiles, REPEATED]
    length: PositiveInt
    overflow: Literal["error", "truncate"]
    cleans: Annotated[bool, REPEATED] = added(False)
    """Whether a prompt is first cleaned as Wan does it."""


@section
class ExportSettings:
    """Defines the content of an export's `export.json`."""

    format: Literal[1] = 1
    sampling: SamplingConfig
    captions: PromptConfig
    has_negative: bool
    fps: dict[str, float | None]
    """The frame rate of each source, by name."""
    precision: Literal["bf16", "fp32"]
    """The training precision, which inference on a GPU uses too."""
    prompts: list[str] = field(default_factory=list)
    """The dataset's prompts, if the model reads tokens."""
    text: TextSettings | None = None
    """Set if the model reads text embeddings."""
    recordings: dict[str, Recordings] = field(default_factory=dict)
    """A summary of each source's training data, by name. Older exports have none."""
    tasks: RecordedTasks | None = None
    unread_task: str | None = added(None)
    """The dataset's only text, if the model reads none. Its trials are recorded with it."""
    step: int | None = None
    """The training step of the weights."""
    limits: dict[str, LimitStatistics] = added({})
    """Holds the statistics for a policy's limits, by source. Older exports have none."""
    action_errors: dict[str, float] = added({})
    """The `actions_mse` of the model and its baselines on the first validation set, if known."""


@section
class RecordedSource:
    """Tells a step how to find and describe the recordings of a source."""

    format: str
    flip: Flip
    names: dict[str, list[str]]
    """The names of the channels of the `action` and of the `state`, where they have any."""
    path: str | None = unhashed(None)
    """None if fetch steps download its files."""


RecordedSources = Annotated[dict[str, RecordedSource], derived("how the sources were recorded")]


@section
class CardSource:
    """Holds what the model card says about a dataset."""

    name: str
    format: str
    fps: Fps
    repository: str | None = unhashed(None)
    """Set if the dataset is on the Hub. Other locations are not disclosed."""


@section
class StartingWeights:
    """Describes a run's initial weights for the model card, unless they were random."""

    is_trained: bool
    """Whether robomill trained them. Otherwise they are published weights."""
    hub: HubFiles | None
