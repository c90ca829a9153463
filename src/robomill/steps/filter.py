"""Keeps or drops each episode, and splits those kept."""

from collections import Counter

from robomill.artifacts.job import Job
from robomill.config.data import FilterRules, SplitConfig
from robomill.curate.filter import judge
from robomill.store.selection import write_verdicts
from robomill.store.staged import Staged


def run(job: Job) -> None:
    verdicts = judge(
        Staged(job.inputs("stage")),
        job.config("columns", list[str]),
        job.config("filter", FilterRules),
        job.config("split", SplitConfig),
        job.config("min_rows", int),
    )
    write_verdicts(job.out, verdicts)
    for verdict in [verdict for verdict in verdicts if not verdict.kept][:20]:
        print(f"Dropped episode {verdict.episode}: {verdict.reason}")
    counts = Counter(verdict.split for verdict in verdicts)
    print(f"Episodes: {counts['train']} to train, {counts['val']} held out, {counts[None]} dropped")
