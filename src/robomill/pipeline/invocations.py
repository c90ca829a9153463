"""Puts a command on record with the trainings and pages that it asks for."""

from collections.abc import Collection

from robomill.artifacts.invocations import RECORDED_STEPS, portable, record_invocation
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
            record_invocation(plan.results, artifact, own.name, portable(own.overrides))
