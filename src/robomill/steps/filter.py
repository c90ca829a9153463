"""Keeps or drops each episode, and splits those kept."""

from collections import Counter

from robomill.artifacts.job import Job
from robomill.config.filter import FilterRules, SplitConfig
from robomill.config.samples import Streams
from robomill.curate.comparison import as_filtered, compare
from robomill.curate.filter import judge
from robomill.curate.lengths import Windows
from robomill.store.selection import write_findings, write_verdicts
from robomill.store.staged import Staged


def run(job: Job) -> None:
    staged, streams = Staged(job.inputs("stage")), job.config("streams", Streams)
    rules = job.config("filter", FilterRules)
    comparison = as_filtered(compare(staged, streams.action, streams.state), rules)
    write_findings(job.out, comparison.findings)
    verdicts = judge(
        staged,
        comparison,
        streams.columns,
        rules,
        job.config("split", SplitConfig),
        Windows(job.config("min_rows", int), job.config("stride", int)),
    )
    write_verdicts(job.out, verdicts)
    for verdict in [verdict for verdict in verdicts if not verdict.kept][:20]:
        print(f"Dropped episode {verdict.episode}: {verdict.reason}")
    kept = {verdict.episode: verdict for verdict in verdicts if verdict.kept}
    warned = Counter(code for _, code in {(e, f.code) for e, f in comparison.findings if e in kept})
    if warned:
        counted = ", ".join(f"{code} in {count}" for code, count in sorted(warned.items()))
        print(f"Warnings on kept episodes, which findings.parquet spells out: {counted}")
    if trimmed := sum(own.frames - (own.stop - own.start) for own in kept.values()):
        print(f"Trimmed {trimmed} idle rows of {sum(own.frames for own in kept.values())}")
    counts = Counter(verdict.split for verdict in verdicts)
    print(f"Episodes: {counts['train']} to train, {counts['val']} held out, {counts[None]} dropped")
