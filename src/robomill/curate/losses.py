"""Stops a run that would go on without much of a source."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from robomill.errors import RobomillError


@dataclass(frozen=True)
class Drop:
    cause: str
    """What the episodes that are dropped alike share: a finding's code, a key, or another word."""
    reason: str


def require_few_losses(
    wanted: Mapping[str, Sequence[int]], losses: Mapping[int, Drop], limit: float
) -> None:
    """`wanted` has the episodes of each source that were not deselected."""
    for source, episodes in wanted.items():
        kinds = defaultdict(list)
        for episode in filter(losses.__contains__, episodes):
            kinds[losses[episode].cause].append(episode)
        count = sum(map(len, kinds.values()))
        if count / len(episodes) <= limit:
            continue
        lines = [
            f"{count} of the {len(episodes)} selected episodes of the source {source} were "
            f"dropped, more than filter.max_dropped={limit:g} allows:"
        ]
        for kind, own in sorted(kinds.items(), key=lambda item: -len(item[1]))[:5]:
            example = losses[own[0]].reason.removeprefix(f"{kind}: ")
            lines.append(f"  {len(own)} for {kind}, such as episode {own[0]}: {example}")
        enough = math.ceil(100 * count / len(episodes)) / 100
        lines.append(f"Mend the cause, or set filter.max_dropped={enough:g} to use the rest.")
        raise RobomillError("\n".join(lines))
