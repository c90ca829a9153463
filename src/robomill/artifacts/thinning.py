"""Decides which checkpoints of finished runs `robomill gc --thin` may delete."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from robomill.artifacts.gc_roots import Lineage
from robomill.artifacts.integrity import UNREADABLE
from robomill.artifacts.invocations import SCORING_STEPS, recorded_invocation
from robomill.artifacts.results import Results
from robomill.artifacts.run import CHECKPOINT, CHECKPOINT_FILE, CHECKPOINTS, Run, read_progress
from robomill.artifacts.spec import FOLDER, own_folder
from robomill.utils.files import read_json

FOREIGN = "foreign files"
_CHECKPOINT_PATH = re.compile(rf"(train/{FOLDER})/{CHECKPOINTS}/step-(\d+)")


class Thinner:
    """Tells why a run, or one of its checkpoints, must be left alone.

    `needs` are the reasons for which artifacts are needed, by id.
    """

    def __init__(self, results: Results, lineage: Lineage, needs: Mapping[str, str]) -> None:
        self._results, self._lineage, self._needs = results, lineage, needs
        self._targets = defaultdict(list)
        for target in results.artifacts("train"):
            self._targets[own_folder(target)].append(target)

    def reason_to_leave(self, run: str) -> str | None:
        """Returns why all checkpoints of a run stay, or None if it can be thinned."""
        results, targets = self._results, self._targets[run]
        if reason := self._in_use.get(run):
            return reason
        if not targets or not all(map(results.is_finished, targets)):
            return "unfinished"
        records = filter(None, (recorded_invocation(results, target) for target in targets))
        if any(map(self._is_still_to_choose, (a for own in records for a in own.scored_by))):
            return "unfinished"
        try:
            for target in targets:  # or an earlier checkpoint is all that is left of it
                results.verify(target)
        except UNREADABLE:
            return "damaged"
        return "damaged" if run in self._chosen and self._chosen[run] is None else None

    def kept_steps(self, run: str) -> dict[int, str]:
        """Returns why each checkpoint stays, for a run that can be thinned."""
        training, targets = Run(self._results.folder(run)), self._targets[run]
        saved = training.saved_steps()
        kept = {step: FOREIGN for step in saved if _has_others(training.checkpoint(step))}
        for spec in (spec for target in targets for spec in self._lineage.specs(target)):
            if every := spec.config["checkpoints"]["keep_every"]:
                kept |= {step: "keep_every" for step in saved if step % every == 0}
        kept |= dict.fromkeys(self._read.get(run, []), "read")
        kept |= dict.fromkeys(self._chosen.get(run) or [], "chosen")
        ends = (read_progress(self._results.folder(t) / CHECKPOINT).step for t in targets)
        return kept | dict.fromkeys([*ends, *saved[-1:]], "target")

    @cached_property
    def _in_use(self) -> dict[str, str]:
        """The runs that are tagged or at work, or of which an experiment awaits more."""
        reasons = {}
        for artifact, reason in self._needs.items():
            if reason != "linked":
                reasons[own_folder(artifact)] = reason
            elif self._is_still_to_choose(artifact):
                runs = map(own_folder, self._lineage.read_by(artifact))
                reasons = dict.fromkeys(runs, "unfinished") | reasons
            elif not self._results.is_finished(artifact) and not _CHECKPOINT_PATH.match(artifact):
                reasons.setdefault(own_folder(artifact), "unfinished")
        return reasons

    def _is_still_to_choose(self, artifact: str) -> bool:
        """Returns whether it is an unfinished step that may score several checkpoints.

        That holds for one without a spec, which `gc` deletes once the links have moved on.
        """
        if self._results.is_finished(artifact):
            return False
        specs = self._lineage.specs(artifact)
        return not specs or any(spec.config.get("candidates") for spec in specs)

    @cached_property
    def _chosen(self) -> dict[str, set[int] | None]:
        """The steps that evaluations chose, by run, since an export is made from those again.

        None means that a choice cannot be read.
        """
        chosen: dict[str, set[int] | None] = {}
        for artifact in filter(self._results.is_finished, self._results.artifacts(*SCORING_STEPS)):
            for spec in self._lineage.specs(artifact):
                if spec.config.get("candidates"):
                    run = own_folder(spec.inputs["train"][0])
                    metrics = self._results.folder(artifact) / "metrics.json"
                    try:
                        step = read_json(metrics).get("step")
                    except UNREADABLE:
                        chosen[run] = None
                        continue
                    if step and (steps := chosen.setdefault(run, set())) is not None:
                        steps.add(step)
        return chosen

    @cached_property
    def _read(self) -> dict[str, set[int]]:
        """The steps that a command or a user's link has named by path, as `init=` does, by run.

        The same command reads that path again to find its ids, even if it has nothing to do.
        """
        read = defaultdict(set)
        for path in [*self._needs, *self._fetched_paths()]:
            if match := _CHECKPOINT_PATH.search(path):
                read[match[1]].add(int(match[2]))
        return read

    def _fetched_paths(self) -> Iterator[str]:
        for artifact, files in self._lineage.spec_files.items():
            for file in files if artifact.startswith("fetch/") else []:
                with suppress(*UNREADABLE, LookupError):  # only local files have a root
                    root = read_json(file)["config"]["files"]["root"]
                    yield from (root, str(Path(root).resolve()))


def _has_others(checkpoint: Path) -> bool:
    """Returns whether a checkpoint has a file that robomill did not write."""
    names = (path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*"))
    return not all(map(CHECKPOINT_FILE.fullmatch, names))
