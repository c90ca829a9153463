"""Scores a model on one set of clips, always beside the baselines."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from robomill.config.evaluation import MetricsConfig
from robomill.data.loader import batched
from robomill.data.transforms.actions import Values
from robomill.evaluation.actions import ActionErrors, Chunks
from robomill.evaluation.baselines import controls, deranged
from robomill.evaluation.custom_metrics import CustomScores
from robomill.evaluation.episode_scores import EpisodeScores
from robomill.evaluation.eval_set import EvalSet, SubtaskPrediction
from robomill.evaluation.metrics import Distance, MetricAccumulator, Within, within_episodes
from robomill.evaluation.predictions import PredictionWriter
from robomill.evaluation.videos import Scene
from robomill.models.base import Batch

FILMED = ("model", "shuffled_actions")


class Scores(NamedTuple):
    """The metrics, action errors and predicted subtasks of one evaluation set."""

    figures: dict[str, Any]
    errors: ActionErrors | None
    """None unless a policy is scored on one source."""
    namings: list[SubtaskPrediction]
    by_episode: EpisodeScores


def score(
    eval_set: EvalSet,
    metrics: MetricsConfig,
    lpips: Distance | None,
    batch_size: int,
    film: Callable[[Scene, int, int], None],
    custom_metrics: Sequence[str] = (),
    predictions: PredictionWriter | None = None,
) -> Scores:
    """Scores the model and the baselines. `film` gets each chosen scene, its episode and start."""
    custom = CustomScores(custom_metrics)
    pipeline, samples, draws = eval_set.pipeline, eval_set.samples, eval_set.draws
    clip, errors = pipeline.blueprint.samples.of(next(iter(samples.sources))).clip, None
    if samples.motion and "actions" in pipeline.generates:
        constant = samples.motion.transform.stats.constant
        errors = ActionErrors(clip.window.action_steps, constant, samples.motion.names)
    accumulators: dict[str, MetricAccumulator] = defaultdict(
        lambda: MetricAccumulator(pipeline.roles, metrics, lpips)
    )
    needs_other = len(draws) > 1 and ("actions" in pipeline.roles or "rays" in pipeline.generates)
    pipeline.expect(len(draws) * (1 + needs_other))  # a baseline may run the model again
    lots = zip(batched(draws, batch_size), batched(deranged(draws), batch_size), strict=True)
    namings: list[SubtaskPrediction] = []
    by_episode = EpisodeScores()
    for own, others in lots:
        batch = samples.batch(own)
        other = samples.without_pictures().batch(others) if needs_other else None
        streams, written = eval_set.ask(own, batch)
        namings += written
        guesses = {"model": streams} | controls(pipeline, batch, other)
        within = within_episodes(batch, clip)
        if predictions:
            predictions.add(eval_set, own, streams, within)
        episodes = [samples.windows[draw.window][0] for draw in own]
        if errors:
            chunks = Chunks.of(eval_set, own)
            raw = chunks.controls()
            guesses |= {maker: {"actions": chunks.normalised(raw[maker])} for maker in raw}
            raw = {"model": chunks.restored(guesses["model"]["actions"])} | raw
            for maker, actions in raw.items():
                normalised = (guesses[maker]["actions"].cpu() - batch["actions"]).numpy()
                errors.add(maker, chunks.errors(actions), normalised, within["actions"].numpy())
                if custom.scores("actions"):
                    for row, name, value in _add_actions(custom, maker, actions, chunks, within):
                        by_episode.add(episodes[row], name, maker, value)
        for maker, guess in guesses.items():
            for name, by_sample in accumulators[maker].add(guess, batch, within):
                for episode, values in zip(episodes, by_sample, strict=True):
                    by_episode.add(episode, name, maker, values.double().sum().item(), len(values))
            if "video" in guess and custom.scores("video"):
                counted = (
                    pipeline.roles["video"].generated & within["video"][:, None, : pipeline.frames]
                )
                for row, name, value in _add_videos(custom, maker, guess, batch, counted):
                    by_episode.add(episodes[row], name, maker, value)
        shown = {"truth": batch} | {maker: guesses[maker] for maker in FILMED if maker in guesses}
        for row, draw in enumerate(own):
            if draw in eval_set.filmed:
                film(eval_set.scene(draw, shown, row, written), *samples.windows[draw.window])
    by_view = {camera: _by_metric(accumulators, view) for view, camera in enumerate(clip.cameras)}
    scores = {
        "episodes": len(eval_set.episodes),
        "clips": len(draws),
        "generated": pipeline.generates,
        "from_target": pipeline.from_target,
        **_by_metric(accumulators, None),
        **custom.means(),
        "views": {camera: figures for camera, figures in by_view.items() if figures},
    }
    scores |= {"actions": errors.figures()} if errors else {}
    return Scores(scores, errors, namings, by_episode)


def _add_actions(
    custom: CustomScores, maker: str, actions: Values, chunks: Chunks, within: Within
) -> Iterator[tuple[int, str, float]]:
    """Measures each chunk, and yields (row, metric, value).

    A rotation is written in the form that is nearest to the recorded one.
    """
    nearest = chunks.truth + chunks.errors(actions)
    for row, counts in enumerate(within["actions"].numpy()):
        values = custom.add("actions", maker, nearest[row][counts], chunks.truth[row][counts])
        yield from ((row, *item) for item in values.items())


def _add_videos(
    custom: CustomScores, maker: str, guess: Batch, truth: Batch, counted: Tensor
) -> Iterator[tuple[int, str, float]]:
    """Measures each view of each clip, and yields (row, metric, value).

    `counted` (B, V, T) marks the frames that are scored.
    """
    _, views, frames = counted.shape
    clips = (guess["video"], truth["video"], counted)
    flat = (own[:, :, :frames].flatten(0, 1).cpu().numpy() for own in clips)
    for place, (predicted, recorded, counts) in enumerate(zip(*flat, strict=True)):
        values = custom.add("video", maker, predicted[counts], recorded[counts])
        yield from ((place // views, *item) for item in values.items())


def _by_metric(
    accumulators: Mapping[str, MetricAccumulator], view: int | None
) -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = defaultdict(dict)
    for maker, accumulator in accumulators.items():
        for metric, value in accumulator.figures(view).items():
            table[metric][maker] = value
    return dict(table)
