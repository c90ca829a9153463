"""The files that `snakemake --report` shows. No rule declares them, since Snakemake deletes a
rule's outputs; so they are inputs of `rule all`, when nothing is executed."""

from collections.abc import Iterator
from typing import Any

from snakemake.io import ancient, report

from robomill.plan.steps import Plan

SHOWN = {  # by step: its category, and its files
    "comparison": ("Pages", ("index.html", "scores.parquet")),
    "report": ("Pages", ("index.html",)),
    "filter": ("Data", ("episodes.parquet", "findings.parquet")),
    "normalizer": ("Data", ("stats*.json",)),
    "action_tokenizer": ("Data", ("metrics.json",)),
    "preflight": ("Training", ("preflight.json",)),
    "train": ("Training", ("metrics.jsonl",)),
    "evaluate": ("Scores", ("metrics.json",)),
    "horizon": ("Scores", ("metrics.json",)),
    "rollouts": ("Scores", ("metrics.json",)),
    "dream": ("Scores", ("metrics.json",)),
    "export": ("Model", ("README.md",)),
}
MEDIA = {"plots/*": "Plots", "videos/*.mp4": "Videos"}  # of any of these steps
_NO_WILDCARDS = str.maketrans("{}", "()")


def exhibits(plan: Plan) -> list[Any]:
    """Those of the steps that are finished."""
    users: dict[str, list[str]] = {}
    for link, artifact in plan.links.items():
        member, _, step = link.rpartition("/")
        if step in SHOWN and plan.results.is_finished(artifact):
            users.setdefault(artifact, []).append(member)
    return [file for artifact, names in users.items() for file in _files(plan, artifact, names)]


def _files(plan: Plan, artifact: str, members: list[str]) -> Iterator[Any]:
    step, folder = plan.specs[artifact].step, plan.results.folder(artifact)
    own_category, patterns = SHOWN[step]
    is_shared = members == [""] or len(members) == len(plan.members)
    whose = {"member": "all" if is_shared else "; ".join(members)} if plan.members else {}
    for pattern, category in (dict.fromkeys(patterns, own_category) | MEDIA).items():
        for path in sorted(folder.glob(pattern)):
            labels = whose | {"step": step, "file": path.name}
            yield report(
                ancient(str(path)),
                category=category,
                labels={key: text.translate(_NO_WILDCARDS) for key, text in labels.items()},
            )
