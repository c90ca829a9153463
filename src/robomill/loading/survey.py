"""Goes through every text that training can meet, before it starts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from robomill.config.recipe import Recipe
from robomill.errors import ConfigError, EpisodeError
from robomill.loading.language import PLAIN, Language, script
from robomill.store.prompts import Captions
from robomill.transforms.blend import Turn
from robomill.transforms.dialogue import Span

STARVED = 0.2  # of the share that a branch's weight asks for


def survey(
    language: Language,
    captions: Captions,
    training: Mapping[int, int],
    held_out: Mapping[int, int],
    state_channels: int | None,
) -> dict[str, Any]:
    """The longest text's tokens, each branch's share of the samples, and warnings.

    `training` and `held_out` have each episode's rows. Raises if a text is too long.
    """
    state = language.vocabulary.longest_state(state_channels) if state_channels else None
    lengths: dict[tuple[Span, ...], int] = {}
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
    language: Language, tasks: list[tuple[int, str]], episode: int, rows: int
) -> Iterator[tuple[str | None, list[Turn], str, float]]:
    blend = language.blend
    try:
        found = list(blend.survey(language.annotations[episode], rows, tasks)) if blend else []
    except EpisodeError as error:
        raise ConfigError(f"language.recipe, in episode {episode}: {error}") from None
    for branch, turns, count in found or [(None, [], rows)]:
        texts = [task for _, task in tasks] if branch is None else [""]
        yield from ((branch, turns, task, count / len(texts)) for task in texts)
