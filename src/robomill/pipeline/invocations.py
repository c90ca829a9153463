"""Puts a command on record with the trainings and pages that it asks for."""

from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path

from robomill.artifacts.invocations import (
    RECORDED_STEPS,
    SCORING_STEPS,
    Invocation,
    portable,
    record_invocation,
)
from robomill.pipeline.plan import Plan


def record_invocations(plan: Plan, wanted: Collection[str]) -> None:
    """Records the overrides of a plan, of its members and of its upstream experiments."""
    asking = {
        artifact: own
        for own in [*plan.earlier, *reversed(plan.members.values()), plan]  # the last one wins
        for step in RECORDED_STEPS
        if (artifact := own.links.get(step, "")) in wanted and artifact not in own.borrowed
    }
    for artifact, own in asking.items():
        if own.overrides is not None:
            record_invocation(plan.results, artifact, _invocation(own, own.overrides))


def _invocation(plan: Plan, words: list[str]) -> Invocation:
    sources = (source for own in plan.experiments for source in own.config.dataset.sources.values())
    return Invocation(
        experiment=plan.name,
        overrides=portable(words),
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        dataset=" + ".join(dict.fromkeys(_located(source.source) for source in sources)),
        scored_by=[plan.links[step] for step in SCORING_STEPS if step in plan.links],
    )


def _located(source: str) -> str:
    return source if "://" in source else str(Path(source).expanduser().resolve())
