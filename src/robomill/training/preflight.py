"""Checks the data, the texts and the weights of a training, on a CPU and before it starts."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.results import Results
from robomill.config.augment import AugmentConfig
from robomill.config.data import NormalizerConfig
from robomill.config.finetuning import FinetuningConfig
from robomill.config.language import Recipe
from robomill.config.model import ChannelStats
from robomill.config.step_settings import is_weights
from robomill.config.training import TrainLength
from robomill.data.curation.expectations import Check
from robomill.data.dataset import WindowDataset
from robomill.data.io.fingerprint import fingerprints
from robomill.data.language.blend import Turn
from robomill.data.language.samples import PLAIN, LanguageReader, script
from robomill.data.language.tokens import TextSpan
from robomill.data.sampler import StepSampler, fixed_draws
from robomill.data.store.prompts import Captions, Embeddings
from robomill.data.transforms.actions import Normalizer
from robomill.data.transforms.augment import augment
from robomill.models.base import Model, Origin, origin_table, weights_matching
from robomill.training.finetuning import adapt, summary
from robomill.utils.errors import ConfigError, EpisodeError, RobomillError, format_list
from robomill.utils.files import write_text

log = logging.getLogger(__name__)

MOST_ALIKE = 0.1  # the share of a dataset's prompts that a preset's cut may make alike
STARVED = 0.2  # of the share that a branch's weight asks for
VOCABULARIES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json", "merges.txt")


def check_batch(
    samples: WindowDataset, size: int, augmentation: AugmentConfig
) -> dict[str, list[int]]:
    """Reads a batch one sample at a time, since a global batch need not fit in memory.

    Returns the shapes that the whole batch would have.
    """
    draws, shapes = fixed_draws(samples.windows.spread(size)), {}
    for draw in draws:
        batch = augment(samples.batch([draw]), augmentation)
        if broken := [key for key, values in batch.items() if not values.isfinite().all()]:
            raise RobomillError(
                f"A training batch has values that are not finite in {format_list(broken)}."
            )
        shapes = {key: [len(draws), *values.shape[1:]] for key, values in batch.items()}
    return shapes


def check_cut_prompts(embeddings: Embeddings, captions: Captions) -> None:
    """Raises if cutting the prompts to `text.length` makes too many of them alike."""
    groups, total = embeddings.alike_when_cut(), len(captions.prompts)
    alike = [prompt for group in groups for prompt in group]
    if len(alike) > MOST_ALIKE * total:
        first, second = groups[0][:2]
        raise ConfigError(
            f"Cut to text.length={embeddings.length} tokens, {len(alike)} of the {total} prompts "
            f"cannot be told from another, such as {first[:200]!r} and {second[:200]!r}. Set "
            f"text.length={max(embeddings.tokens[prompt] for prompt in alike)}, or "
            "text.overflow=truncate to train on them as they are cut."
        )


def check_weights(
    model: Model, published: Path | None, config: FinetuningConfig, unsharded: list[str], out: Path
) -> None:
    """Checks and prints where the weights come from, which learn, and which stay unsharded."""
    origins = [Origin(name, "new", "") for name, w in model.named_parameters() if w.requires_grad]
    if published:
        origins = model.published_weights(published).origins
        table = origin_table(origins)
        write_text(out / "weights.txt", table + "\n")
        log.info(table)
    adapt(model, config)
    log.info(summary(model, origins))
    weights_matching(model, unsharded, "parallel.unsharded")


def require_torchao(keys: list[str]) -> None:
    """Raises if these overrides need the optional torchao package, and it is missing."""
    if keys and not find_spec("torchao"):
        raise ConfigError(f"{keys[0]} needs the torchao package: pip install torchao")


def source_shares(
    samples: WindowDataset, order: StepSampler, length: TrainLength, steps: int
) -> dict[str, Any]:
    """Returns each source's share of the samples, and how often the run shows its windows."""
    windows = {source: len(samples.only(source).windows) for source in samples.sources}
    episodes = {source: len(own) for source, own in samples.sources.items()}
    total, items = steps * length.batch_size, episodes if length.unit == "episodes" else windows
    drawn, sources = order.mixture.counts(total) if order.mixture else items, {}
    for source, count in windows.items():
        share = drawn[source] / sum(drawn.values())
        passes = share * total / count
        sources[source] = {"windows": count, "share": share, "passes": passes}
        log.info(
            f"{source}: {share:.1%} of the samples, {passes:.3g} passes over {count:,} windows"
        )
    return {"sources": sources}


def check_scale(
    config: NormalizerConfig, column: str, stats: ChannelStats, is_action: bool
) -> Iterator[Check]:
    """Checks that a column's constant channels stay constant, and actions within the limit."""
    normalizer = Normalizer(stats, config.mode, config.least_range)
    constant = np.array(stats.constant)
    extremes = normalizer.normalise(np.array([stats.min, stats.max]))
    # Whatever a model puts out in a constant channel, the robot must get the constant.
    returned = normalizer.restore(extremes + 1)
    is_safe = (extremes == 0) & (returned >= stats.min) & (returned <= stats.max)
    yield Check(
        bool(is_safe[:, constant].all()),
        f"{column}: the constant channels ({format_list(np.flatnonzero(constant), 64)}) must "
        "normalise to 0, and come back as their constant",
    )
    if is_action:
        peaks = np.abs(extremes).max(axis=0)
        yield Check(
            bool(peaks.max() <= config.limit),
            f"normalizer.limit={config.limit:g}: with normalizer.mode={config.mode}, channel "
            f"{peaks.argmax()} of {column} reaches {peaks.max():.3g}; min_max stays within 1",
        )


def survey_texts(
    language: LanguageReader,
    captions: Captions,
    training: Mapping[int, int],
    held_out: Mapping[int, int],
    state_channels: int | None,
) -> dict[str, Any]:
    """Returns the longest text's tokens, each branch's share of the samples, and warnings.

    `training` and `held_out` have each episode's rows. Raises if a text is too long.
    """
    state = language.vocabulary.longest_state(state_channels) if state_channels else None
    lengths: dict[tuple[TextSpan, ...], int] = {}
    openings: dict[str, str] = {}  # the text before a first target, and whose it is
    alike = set()
    samples: dict[str, float] = defaultdict(float)
    for episode, rows in {**training, **held_out}.items():
        for branch, turns, task, count in _texts(language, captions.runs(episode), episode, rows):
            own = script(branch, turns, task, state)
            if (spans := tuple(own.spans)) not in lengths:
                lengths[spans] = len(language.encode(spans, episode))
            if len(spans) > 1 and openings.setdefault(spans[0].text, own.branch) != own.branch:
                alike.add(" and ".join(sorted([openings[spans[0].text], own.branch])))
            if episode in training:
                samples[own.branch] += count
    recipe = language.config.recipe
    if language.blend and not samples[acting := language.blend.acting_branch]:
        raise ConfigError(
            f"language.recipe: the policy would act by the branch {acting}, and no training frame "
            "has the annotations for it. Choose another recipe, or set language.recipe=null."
        )
    names = [*(recipe.branches if recipe else []), PLAIN]
    shares = {name: samples[name] / sum(training.values()) for name in names}
    warnings = [f"the branches {pair} can open with the same text" for pair in sorted(alike)]
    warnings += _starved(recipe, shares) if recipe else []
    return {"longest_text": max(lengths.values()), "branches": shares, "warnings": warnings}


def _starved(recipe: Recipe, shares: Mapping[str, float]) -> Iterator[str]:
    total = sum(branch.weight for branch in recipe.branches.values())
    for name, branch in recipe.branches.items():
        if not shares[name]:
            yield f"the branch {name} applies to no training frame"
        elif not branch.route and shares[name] < STARVED * branch.weight / total:
            yield (
                f"the branch {name} gets {shares[name]:.2%} of the samples, since few frames have "
                "its annotations. With `route: vqa` it would get all of those frames"
            )


def _texts(
    language: LanguageReader, tasks: list[tuple[int, str]], episode: int, rows: int
) -> Iterator[tuple[str | None, list[Turn], str, float]]:
    blend = language.blend
    try:
        found = list(blend.survey(language.annotations[episode], rows, tasks)) if blend else []
    except EpisodeError as error:
        raise ConfigError(f"language.recipe, in episode {episode}: {error}") from None
    for branch, turns, count in found or [(None, [], rows)]:
        texts = [task for _, task in tasks] if branch is None else [""]
        yield from ((branch, turns, task, count / len(texts)) for task in texts)


def require_same_files(results: Results, key: str, theirs: str, ours: str) -> None:
    """Raises unless two fetches hold the same weights and vocabulary, under any names and place.

    `theirs` is the fetch that the model of `init` was trained with, and `key` names both.
    """
    if not results.is_finished(theirs):
        cause = f"which is not in {results.root}, so yours cannot be compared with it"
    elif _content(results, theirs) != _content(results, ours):
        cause = "and yours has other content, which its weights would not fit"
    else:
        return
    raise ConfigError(
        f"The model of init was trained with {theirs} as {key}, {cause}. Set {key}.source and "
        f"{key}.revision as they were then. If yours is the same model all the same, set "
        f"init.same_files=[{key}]."
    )


def _content(results: Results, fetch: str) -> set[str | None]:
    folder = results.folder(fetch)
    names = [n for n in read_manifest(folder).files if is_weights(n) or n in VOCABULARIES]
    return set(fingerprints(results, folder, names).values())
