"""The match step."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from robomill.artifacts.job import Job
from robomill.config.base import derived, section, user_key
from robomill.config.evaluation import ScoredModel
from robomill.config.export import RecordedSources, Recordings
from robomill.config.model import Blueprint
from robomill.steps import Step, Summary, flattened
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.files import read_json, write_json

if TYPE_CHECKING:
    from robomill.data.store.staged import Staged

log = logging.getLogger(__name__)

NO_ENCODER = (
    "needs the text encoder, which is not where the model's training had it. Name a copy as "
    "text.encoder.source."
)
LENIENT = "To score the dataset all the same, set evaluate.strict=false."
_OF_MODEL = derived("what the model was trained on (evaluate.model)")


@section
class Settings:
    """Says what a trained model expects of a dataset."""

    scored: ScoredModel
    columns: Annotated[dict[str, str], _OF_MODEL]
    """The staged columns that the model reads, by role."""
    channels: Annotated[dict[str, int | None], _OF_MODEL]
    """Their widths in training, where those are known."""
    trained: Annotated[Recordings, _OF_MODEL]
    cameras: Annotated[list[str], user_key("dataset.cameras")]
    recorded: RecordedSources
    strict: Annotated[bool, user_key("evaluate.strict")]
    mixed_rates: Annotated[bool, user_key("dataset.mixed_rates")]
    prompts: Annotated[list[str], derived("the prompts of validation.sets")]
    unknown_default: Annotated[str | None, _OF_MODEL]
    """The prompt of an episode without text, if training had several prompts and not this one."""
    lacks_encoder: Annotated[bool, derived("whether text.encoder is missing")]


class MatchStep(Step):
    """Checks what only the staged data shows, before a trained model is scored on a GPU.

    It has no `plan`: only `robomill eval` asks for it.
    """

    version = 1
    settings = Settings
    runs_on = "data"

    def run(self, job: Job) -> None:
        from robomill.artifacts.integrity import verify_checksums
        from robomill.checkpoint.blueprint import read_blueprint
        from robomill.data.curation.expectations import check_episode_rates
        from robomill.data.store.staged import Staged
        from robomill.data.store.verdicts import episodes_of

        settings, blueprint = job.settings(Settings), read_blueprint(job.input("model"))
        verify_checksums(job.input("model"))
        staged, kept = Staged(job.inputs("stage")), list(episodes_of(job.input("filter"), "train"))
        faults = list(_width_faults(settings, staged, kept[0]))
        if not settings.mixed_rates:
            checks = check_episode_rates(staged, job.input("filter"))
            faults += [f"{check.message}." for check in checks if not check.passed]
        if settings.strict and not faults:
            ordered = Staged(job.inputs("stage"), settings.scored.orders)
            faults += _unit_faults(settings, blueprint, ordered, kept)
            faults += _aspect_faults(job, settings, blueprint)
        faults += _text_faults(job, settings, blueprint, kept)
        if faults:
            raise RobomillError("\n  ".join(["The dataset does not match the model:", *faults]))
        write_json(job.out / "match.json", {"format": 1, "episodes": len(kept)})
        log.info(f"Episodes that match the model: {len(kept)}")

    def summary(self, folder: Path) -> Summary:
        return flattened(read_json(folder / "match.json"))


def _width_faults(settings: Settings, staged: "Staged", episode: int) -> Iterator[str]:
    """Looks at one episode, since the filter drops those of an unusual width."""
    for role, column in settings.columns.items():
        found, wanted = staged.column(column, [episode])[episode].shape[1], settings.channels[role]
        if wanted and found != wanted:
            yield (
                f"The model's {role} has {wanted} channels, and the dataset's has {found}. Set "
                f"dataset.{role} to the column that has them, or to a list of columns to join."
            )


def _unit_faults(
    settings: Settings, blueprint: Blueprint, staged: "Staged", episodes: list[int]
) -> Iterator[str]:
    """Finds columns that a server would refuse in most episodes, as being in other units."""
    import numpy as np

    from robomill.data.rotations import into_range
    from robomill.inference.input_checks import (
        UnlikeRecordingsError,
        recordings_in,
        require_in_range,
        rotations_of,
    )

    own = blueprint.of(settings.scored.like)
    trained = recordings_in(own, settings.trained)
    known = {
        "action": (trained.actions, own.action_stats),
        "state": (trained.state, own.state_stats),
    }
    for role, column in settings.columns.items():
        recorded, stats = known[role]
        if not recorded:
            continue
        rotations = rotations_of(recorded, (stats and stats.rotations) or [])
        low, high = np.array([recorded.min, recorded.max])
        causes = {}
        for episode, rows in staged.each_column(column, episodes):
            try:
                if rows.shape[1] == len(low):
                    require_in_range(
                        f"the {role}", into_range(rows, low, high, rotations), recorded
                    )
            except UnlikeRecordingsError as error:
                causes[episode] = error.finding
        if not causes:
            continue
        episode, cause = next(iter(causes.items()))
        finding = (
            f"{len(causes)} of {len(episodes)} episodes are far from the training data. In "
            f"episode {episode}, {cause}"
        )
        if 2 * len(causes) > len(episodes):
            yield f"{finding} Name a column in the model's units as dataset.{role}. {LENIENT}"
        else:
            log.warning(finding)


def _aspect_faults(job: Job, settings: Settings, blueprint: Blueprint) -> Iterator[str]:
    from robomill.inference.input_checks import has_recorded_aspect
    from robomill.inference.recordings import measure_cameras

    like, trained = settings.scored.like, settings.trained.cameras
    samples = blueprint.samples.of(like)
    clip = samples.clip
    if not trained or (clip.frames.fit == "crop" and not samples.actions):
        return
    measured = measure_cameras(job)[like]
    for view, camera in zip(clip.views_of(like), settings.cameras, strict=True):
        (height, width), recorded = measured[camera].shapes[0], trained.get(clip.cameras[view])
        if recorded and not has_recorded_aspect((height, width), recorded):
            shapes = format_list((f"{h} x {w}" for h, w in recorded.shapes), 4)
            yield (
                f"{camera} is {height} x {width} (height x width), and the model was trained on "
                f"{shapes}, so with frames.fit={clip.frames.fit} it would see the scene otherwise. "
                f"Name another camera as dataset.cameras. {LENIENT}"
            )


def _text_faults(
    job: Job, settings: Settings, blueprint: Blueprint, episodes: list[int]
) -> Iterator[str]:
    from robomill.data.language.tokens import Vocabulary
    from robomill.data.store.prompts import Captions, Embeddings

    if not job.has("captions"):
        return
    captions = Captions(job.inputs("captions"))
    prompts = sorted({prompt for episode in episodes for _, prompt in captions.runs(episode)})
    if settings.strict and settings.unknown_default in prompts:
        mute = [e for e in episodes if settings.unknown_default in dict(captions.runs(e)).values()]
        yield (
            f"Episodes {format_list(mute)} have no text, and all that the model learned from had "
            "one. Have them described with captions.describe=missing, give all the same prompt as "
            f"validation.sets.all.prompt, or leave them out with filter.exclude. {LENIENT}"
        )
    if language := blueprint.samples.language:
        vocabulary = Vocabulary(language, job.input("tokenizer"))
        for prompt in [*prompts, *settings.prompts]:
            vocabulary.require_readable("A prompt", prompt)
    if settings.lacks_encoder:
        cached = Embeddings(job.input("model_prompts")).tokens
        if new := [prompt for prompt in prompts if prompt not in cached]:
            listed = format_list(map(repr, new), 3)
            yield f"The model has no embedding of {listed}, and so {NO_ENCODER}"
