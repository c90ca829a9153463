"""How well a world model ranks checkpoints, by the simulator's figures for the same ones."""

from collections.abc import Sequence
from typing import Any

from scipy.stats import spearmanr

FEWEST = 3  # two checkpoints would agree perfectly every other time


def ranking(dream: dict[str, Any], rollouts: dict[str, Any] | None) -> dict[str, Any]:
    """From the two steps' metrics.json. The simulator's episodes are those of the selection."""
    score = dream["score"]
    played = (rollouts["selection"] or [rollouts]) if rollouts else []
    simulated = {row["step"]: row for row in played}

    def figures(row: dict[str, Any]) -> dict[str, float]:
        """The simulator need not have a measure of the same name."""
        means = {score: row["means"][score]} if score in row["means"] else {}
        return means | {"success": row["success"]}

    rows = [
        {
            "step": row["step"],
            "dream": figures(row),
            "simulator": figures(simulated[row["step"]]) if row["step"] in simulated else {},
        }
        for row in dream["checkpoints"]
    ]
    both = [row for row in rows if row["simulator"]]
    dreamt = [row["dream"][score] for row in both]
    names = both[0]["simulator"] if len(both) >= FEWEST else []
    return {
        "format": 1,
        "score": score,
        "checkpoints": rows,
        "spearman": {n: _spearman(dreamt, [row["simulator"][n] for row in both]) for n in names},
    }


def _spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    """None where one side ranks all alike."""
    if len(set(first)) == 1 or len(set(second)) == 1:
        return None
    return float(spearmanr(first, second).statistic)
