"""Sets the scores of a sweep's members side by side, and marks the best where that is fair."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from robomill.evaluation.labels import MAKERS, WITHOUT_A_MODEL, MetricLabel, metric
from robomill.report.intervals import Resampled
from robomill.report.scores import CEILING, best_of
from robomill.report.sweep_results import (
    BY_GROUP,
    BY_TASK,
    STEPS,
    MemberResults,
    Score,
    ScoreSheet,
    Spread,
    differences,
    fingerprint,
)

SEED = "seed"
MOST_SCENES, MOST_FILMS = 3, 24  # of one table; but each member gets one


@dataclass(frozen=True)
class Column:
    """One metric. A row is a member, or the mean of those that differ only in their seed."""

    metric: MetricLabel
    scores: list[Score | None]
    is_ranked: bool = True
    """False for the single runs of a sweep over seeds, of which the best is only the luckiest."""

    @cached_property
    def present(self) -> dict[int, Score]:
        """Returns the scores by row, without the rows that have none."""
        return {row: score for row, score in enumerate(self.scores) if score}

    @cached_property
    def differences(self) -> list[str]:
        """Returns the names of the conditions that differ among the rows."""
        return differences([score.terms for score in self.present.values()])

    @cached_property
    def groups(self) -> dict[int, int]:
        """Returns a number from 1 for each row, which rows with equal conditions share."""
        numbers: dict[str, int] = {}
        return {
            row: numbers.setdefault(fingerprint(score.terms), len(numbers) + 1)
            for row, score in self.present.items()
        }

    @cached_property
    def best(self) -> list[int]:
        """Returns the rows that show the best value; none if all tie or conditions differ."""
        if self.differences or not self.is_ranked:
            return []
        return best_of({row: score.value for row, score in self.present.items()}, self.metric)

    @cached_property
    def winners(self) -> list[tuple[int, str]]:
        """Returns the row and the method of each best value, counting the baselines too."""
        if self.differences or not self.is_ranked:
            return []
        values = {
            (row, maker): value
            for row, score in self.present.items()
            for maker, value in ({"model": score.value} | score.baselines).items()
            if maker != CEILING
        }
        return best_of(values, self.metric)

    @property
    def is_close(self) -> bool:
        """Returns whether the 95% interval of a best row overlaps that of another row."""
        rows = self.present.items()
        return self._overlap({row: s.interval for row, s in rows if s.interval and not s.resampled})

    @property
    def lead_includes_zero(self) -> bool:
        """Returns whether the 95% interval of a best row's lead over another row includes zero.

        Resampled scores share the luck of their episodes, so overlapping intervals say little.
        """
        paired = {row: score.resampled for row, score in self.present.items() if score.resampled}
        return any(
            paired[best].lead(other, self.metric.sign).interval[0] <= 0
            for best in paired.keys() & self.best
            for row, other in paired.items()
            if row not in self.best
        )

    @property
    def spreads_overlap(self) -> bool:
        """Returns whether a best mean, ± its standard deviation, overlaps another row's."""
        return self._overlap(
            {
                row: (score.value - score.spread.std, score.value + score.spread.std)
                for row, score in self.present.items()
                if score.spread and score.spread.std is not None
            }
        )

    def _overlap(self, spans: dict[int, tuple[float, float]]) -> bool:
        return any(
            spans[best][0] <= high and low <= spans[best][1]
            for best in spans.keys() & self.best
            for row, (low, high) in spans.items()
            if row not in self.best
        )

    @cached_property
    def shared(self) -> dict[str, str]:
        """Returns the formatted values of the baselines that are the same in all rows."""
        return {maker: own[0] for maker, own in self._baselines.items() if len(set(own)) == 1}

    @property
    def own(self) -> list[str]:
        """Returns the baselines whose values differ among the rows."""
        return [maker for maker in self._baselines if maker not in self.shared]

    @property
    def unbeaten(self) -> list[str]:
        """Returns the model-free baselines that no row beats."""
        return [
            maker
            for maker in WITHOUT_A_MODEL
            if all(
                maker in score.baselines
                and self.metric.sign * score.value <= self.metric.sign * score.baselines[maker]
                for score in self.present.values()
            )
        ]

    @cached_property
    def _baselines(self) -> dict[str, list[str]]:
        rows = [score.baselines for score in self.present.values()]
        return {
            maker: [self.metric.shown(own[maker]) if maker in own else "" for own in rows]
            for maker in MAKERS
            if any(maker in own for own in rows)
        }


@dataclass(frozen=True)
class Setting:
    """The members that differ only in their seed."""

    keys: dict[str, str]
    rows: list[int]


def settings_of(members: Sequence[MemberResults]) -> list[Setting]:
    """Groups the members that differ only in their seed."""
    rows = defaultdict(list)
    for row, member in enumerate(members):
        rows[tuple(item for item in member.keys.items() if item[0] != SEED)].append(row)
    return [Setting(dict(keys), own) for keys, own in rows.items()]


class Leaderboard:
    """One table of the members' scores, from the score sheets with one name."""

    def __init__(self, name: str, members: Sequence[MemberResults]) -> None:
        self.name = name
        self.step, _, self.set = name.partition("/")
        self.is_breakdown = name in (BY_GROUP, BY_TASK)
        """Whether each column is the success rate of one group or task of a suite."""
        self._members = members
        self._sheets = [member.sheets.get(name, ScoreSheet({})) for member in members]
        self._settings = settings_of(members)
        self.sweeps_seeds = SEED in members[0].keys
        self.columns = {
            key: Column(
                self._label(key),
                [sheet.scores.get(key) for sheet in self._sheets],
                not self.sweeps_seeds,
            )
            for key in dict.fromkeys(key for sheet in self._sheets for key in sheet.scores)
        }

    def _label(self, key: str) -> MetricLabel:
        return metric("success")._replace(title=key) if self.is_breakdown else metric(key)

    @cached_property
    def means(self) -> dict[str, Column]:
        """Returns columns of means over seeds, a row for each setting, if the seed is swept."""
        if not self.sweeps_seeds:
            return {}
        means = {
            key: Column(column.metric, [_mean(column, setting.rows) for setting in self._settings])
            for key, column in self.columns.items()
        }
        return {key: column for key, column in means.items() if column.present}

    @property
    def ranked(self) -> dict[str, Column]:
        """Returns the columns in which the best is marked: the means, if the seed is swept."""
        return self.means if self.sweeps_seeds else self.columns

    @property
    def tied_to_seed(self) -> list[str]:
        """Returns the conditions that change with the seed, such as a split that is tied to it."""
        names = (
            name
            for column in self.columns.values()
            for setting in self._settings
            if (own := [column.present[row].terms for row in setting.rows if row in column.present])
            for name in differences(own)
        )
        return list(dict.fromkeys(names))

    @property
    def unlike(self) -> dict[tuple[str, ...], list[str]]:
        """Returns the titles of the columns that cannot be ranked, by what differs."""
        titles = defaultdict(list)
        for column in self.ranked.values():
            if column.differences:
                titles[tuple(column.differences)].append(column.metric.title)
        return dict(titles)

    @property
    def cautions(self) -> dict[str, list[str]]:
        """Returns each warning with the members that it is about, or none if about all."""
        names = defaultdict(list)
        for member, sheet in zip(self._members, self._sheets, strict=True):
            for caution in sheet.cautions:
                names[caution].append(member.name)
        return {text: own if len(own) < len(self._members) else [] for text, own in names.items()}

    @property
    def lacks_intervals(self) -> bool:
        """Returns whether these are offline scores, of which some rest on too few episodes."""
        scores = (score for column in self.columns.values() for score in column.present.values())
        return self.step == "evaluate" and not all(score.interval for score in scores)

    def scenes(self) -> Iterator[tuple[str, list[tuple[MemberResults, str, Path]]]]:
        """Yields the scenes with the most videos. A member that lacks the first shows another."""
        filmed = [(m, s.films) for m, s in zip(self._members, self._sheets, strict=True) if s.films]
        counts = Counter(scene for _, films in filmed for scene in films)
        most = min(MOST_SCENES, MOST_FILMS // max(len(filmed), 1))
        for place, (scene, count) in enumerate(counts.most_common(max(most, 1))):
            if place and count < len(filmed):
                return
            shown = [scene if scene in films else next(iter(films)) for _, films in filmed]
            yield scene, [(m, s, films[s]) for (m, films), s in zip(filmed, shown, strict=True)]

    def figures(self, row: int) -> Iterator[tuple[str, Any]]:
        """Yields the column names and values of one member's row in scores.parquet."""
        for key, column in self.columns.items():
            score, name = column.scores[row], f"{self.name}/{key}"
            yield name, score and score.value
            yield f"{name}/group", column.groups.get(row)
            for maker in [*column.own, *column.shared]:
                yield f"{name}/{maker}", score and score.baselines.get(maker)

    def mean_records(self) -> Iterator[dict[str, Any]]:
        """Yields the rows of means.parquet: one for each score and setting."""
        for key, column in self.means.items():
            doubts = [] if self.is_breakdown else list(_doubts(key, column))
            for row, score in column.present.items():
                assert score.spread
                setting = self._settings[row]
                cautions = (text for run in setting.rows for text in self._sheets[run].cautions)
                yield {
                    "score": f"{self.name}/{key}",
                    **setting.keys,
                    "seeds": len(setting.rows),
                    "mean": score.value,
                    **vars(score.spread),
                    "best": row in column.best,
                    "group": column.groups[row],
                    "cautions": [*dict.fromkeys(cautions), *doubts],
                }


def tables_of(members: Sequence[MemberResults]) -> list[Leaderboard]:
    """Returns a leaderboard for each score sheet that any member has, in the page's order."""
    names = dict.fromkeys(name for member in members for name in member.sheets)
    return sorted(
        (Leaderboard(name, members) for name in names), key=lambda own: STEPS.index(own.step)
    )


def _doubts(key: str, means: Column) -> Iterator[str]:
    """Yields the warnings on a column of means, for those who see its best without the page."""
    if means.spreads_overlap or means.is_close:
        yield f"The best {key} may lead by chance. Its spread or 95% interval overlaps another's."
    elif means.lead_includes_zero:
        yield f"The best {key} may lead by chance. The 95% interval of its lead includes zero."
    for maker in means.unbeaten:
        yield f"No mean of {key} beats “{MAKERS[maker]}”."


def _mean(column: Column, rows: Sequence[int]) -> Score | None:
    """Returns the rows' mean and spread, or None if one has no score."""
    if not column.present.keys() >= set(rows):
        return None
    scores = [column.present[row] for row in rows]
    values = [score.value for score in scores]
    mean = statistics.fmean(values)
    std = statistics.stdev(values) if len(values) > 1 and math.isfinite(mean) else None
    baselines = {
        maker: statistics.fmean(score.baselines[maker] for score in scores)
        for maker in scores[0].baselines
        if all(maker in score.baselines for score in scores)
    }
    interval = None
    if intervals := [score.interval for score in scores if score.interval]:
        # All seeds play the same episodes, so more seeds do not remove the luck of those episodes.
        low, high = map(statistics.fmean, zip(*intervals, strict=True))
        interval = (low, high)
    # A recipe may tie more to the seed, such as the split. Means over the same splits compare.
    terms = {name: [score.terms[name] for score in scores] for name in scores[0].terms}
    spread = Spread(std, min(values), max(values))
    resampled = [score.resampled for score in scores if score.resampled]
    pooled = Resampled.mean(resampled) if len(resampled) == len(scores) else None
    return Score(mean, terms, baselines, interval, spread, pooled)
