"""The filter step."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from robomill.artifacts.job import Job
from robomill.artifacts.spec import Spec
from robomill.config.action_layout import RotationChannels
from robomill.config.base import added, code_version, derived, section, user_key
from robomill.config.data import SPLIT
from robomill.config.filter import (
    USUAL_VAL_FRACTION,
    FilterRules,
    RepeatedRow,
    SplitConfig,
    TrimsPadding,
)
from robomill.config.samples import CHANNELS, Streams
from robomill.data.curation.episode_filter import find_filter
from robomill.steps import Step, Summary

if TYPE_CHECKING:
    from robomill.pipeline.graph import Graph
    from robomill.report.preview import Preview

log = logging.getLogger(__name__)


COLUMNS = ("episode", "dataset", "frames", "kept", "split", "start", "stop", "cause", "reason")


@section
class Settings:
    """Holds the rules for keeping, trimming and splitting episodes."""

    filter: FilterRules
    split: SplitConfig
    streams: Annotated[Streams, user_key("dataset")]
    min_rows: Annotated[int, derived("a window's rows (window.frames, frame_step, chunk and pad)")]
    stride: Annotated[int, derived("the stride of trimming (window.stride, filter.trim_idle)")]
    rotations: Annotated[Mapping[str, Mapping[str, Sequence[RotationChannels]]], CHANNELS] = added(
        {}
    )
    """By source and role. Older versions counted their wraparounds as motion and as jumps."""
    custom_versions: Annotated[dict[str, int], code_version("the version of filter.custom")] = (
        added({})
    )
    trims_padding: TrimsPadding = added(False)
    trims_repeated_row: RepeatedRow = added(False)


class FilterStep(Step):
    """Keeps or drops each episode, and splits those kept."""

    version = 5
    settings = Settings
    report_category = "Data"
    report_files = ("episodes.parquet", "findings.parquet")

    def plan(self, graph: "Graph") -> list[str]:
        rules, split, window = graph.filter_rules(), graph.config.split, graph.clip.window
        if split.val_fraction is None and SPLIT not in graph.attributes.names:
            split = replace(split, val_fraction=USUAL_VAL_FRACTION)
        settings = Settings(
            filter=rules,
            split=split,
            streams=graph.source.streams,
            min_rows=window.fewest_rows,
            stride=window.stride if rules.trim_idle else 1,
            rotations=graph.probe.multichannel() if rules.trim_idle or "jump" in rules.drop else {},
            custom_versions={name: find_filter(name).version for name in rules.custom},
            trims_padding=graph.pads_from_trimmed_end,
            trims_repeated_row=graph.trims_repeated_row,
        )
        episodes = sum(len(shard.episodes) for shard in graph.shards.values())
        label, plugins = f"{episodes}-episodes", list(map(find_filter, settings.filter.custom))
        return graph.add("filter", label, settings, graph.inputs("stage"), plugins=plugins)

    def run(self, job: Job) -> None:
        from robomill.data.curation.drop_limit import require_few_losses
        from robomill.data.curation.filter_result import Filtered
        from robomill.data.store.staged import Staged
        from robomill.data.store.verdicts import write_findings, write_verdicts

        Staged(job.inputs("stage")).require_no_machine_faults()
        filtered = Filtered(job.results, job.spec, job.out)
        comparison, verdicts = filtered.comparison, filtered.judge()
        write_findings(job.out, comparison.findings)
        write_verdicts(job.out, verdicts)
        require_few_losses(filtered.losses, job.settings(Settings).filter.max_dropped)
        filtered.save()
        for verdict in [verdict for verdict in verdicts if not verdict.kept][:20]:
            log.info(f"Dropped episode {verdict.episode}: {verdict.reason}")
        kept = {verdict.episode: verdict for verdict in verdicts if verdict.kept}
        warned = Counter(
            code for _, code in {(e, f.code) for e, f in comparison.findings if e in kept}
        )
        if warned:
            counted = ", ".join(f"{code} in {count}" for code, count in sorted(warned.items()))
            log.info(f"Warnings on kept episodes, which findings.parquet spells out: {counted}")
        if trimmed := sum(own.frames - (own.stop - own.start) for own in kept.values()):
            log.info(f"Trimmed {trimmed} rows of {sum(own.frames for own in kept.values())}")
        counts = self.summary(job.out)
        is_unsplit = job.settings(Settings).split.val_fraction == 0  # as in `robomill eval`
        sides = "{train} kept" if is_unsplit else "{train} to train, {val} held out"
        log.info(f"Episodes: {sides.format(**counts)}, {counts['dropped']} dropped")

    def is_evidence(self, spec: Spec) -> bool:
        """Keeps a model's split, since the dataset may have changed since."""
        return True

    def summary(self, folder: Path) -> Summary:
        from robomill.data.store.verdicts import read_verdicts

        verdicts = read_verdicts(folder)
        counts = Counter(verdict.split for verdict in verdicts)
        return {
            "episodes": len(verdicts),
            "train": counts["train"],
            "val": counts["val"],
            "dropped": counts[None],
            "kept_frames": sum(
                verdict.stop - verdict.start for verdict in verdicts if verdict.kept
            ),
        }

    def details(self, folder: Path) -> Summary:
        from robomill.data.store.verdicts import read_verdicts

        return {
            f"episode {v.episode}": f"{v.split}, rows {v.start}:{v.stop}" if v.kept else v.reason
            for v in read_verdicts(folder)
        }

    def preview(self, job: Job, preview: "Preview") -> None:
        """Lists the episodes, the dropped ones first."""
        episodes = sorted(preview.records("episodes"), key=lambda row: row["kept"])
        causes = Counter(row["cause"] for row in episodes if not row["kept"])
        preview.tables = {
            "causes": [
                {"cause": cause, "episodes": count} for cause, count in causes.most_common()
            ],
            "findings": list(_by_code(preview.records("findings"))),
            "episodes": [{name: row[name] for name in COLUMNS} for row in episodes],
        }


def _by_code(findings: Iterable[Summary]) -> Iterator[Summary]:
    groups = defaultdict(list)
    for finding in findings:
        groups[finding["severity"], finding["code"]].append(finding)
    for (severity, code), group in sorted(groups.items()):
        episodes = sorted({finding["episode"] for finding in group})
        yield {
            "code": code,
            "severity": severity,
            "episodes": episodes,
            "first": group[0]["message"],
        }
