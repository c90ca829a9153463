"""Decides which checkpoints a run keeps."""

import os

from robomill.artifacts.results import Results
from robomill.artifacts.run import CHECKPOINT_FILE, Run, read_progress, verify_checkpoint
from robomill.artifacts.trash import move_to_trash
from robomill.config.evaluation import Candidates
from robomill.config.training import CheckpointsConfig
from robomill.utils.errors import ConfigError, format_list
from robomill.utils.files import remove


def superseded(run: Run, steps: list[int], config: CheckpointsConfig) -> list[int]:
    """Returns the steps whose checkpoints can be deleted: never the newest, or a target's."""
    saved = {step: read_progress(run.checkpoint(step)) for step in steps}
    if not saved:
        return []
    newest = max(saved)
    scheduled = [step for step, progress in saved.items() if progress.scheduled]
    kept = {newest, *run.target_steps(saved[newest].steps_per_epoch)}
    counted = [step for step in scheduled if step == newest or step not in kept]
    kept.update(counted[-config.keep_last :] if config.keep_last else scheduled)
    if config.keep_every:
        kept.update(step for step in scheduled if step % config.keep_every == 0)
    return [step for step in saved if step not in kept]


def prune(run: Run, step: int) -> None:
    """Deletes a superseded checkpoint. Files that somebody has added to it go to the trash."""
    folder, results = run.checkpoint(step), Results(run.folder.parents[1])
    for path in sorted(folder.rglob("*")):
        is_own = CHECKPOINT_FILE.fullmatch(path.relative_to(folder).as_posix())
        if not is_own and os.path.lexists(path):  # or it has moved along with its folder
            move_to_trash(results, path.relative_to(results.root).as_posix())
    remove(folder)


def kept_candidates(run: Run, candidates: Candidates, target: int) -> list[int]:
    """Returns the steps of the checkpoints to choose among, and raises if one is missing.

    They follow from the config, not from what happens to be on disk: one id means one choice.
    """
    saved = run.saved_steps()
    steps_per_epoch = read_progress(run.checkpoint(saved[-1])).steps_per_epoch
    steps = candidates.steps(target, steps_per_epoch)
    if missing := [step for step in steps if step < saved[-1] and step not in saved]:
        raise ConfigError(
            "evaluate.select, rollouts.select and dream.checkpoints=all need the checkpoints of "
            "train.checkpoint_every="
            f"{candidates.checkpoint_every} and checkpoints.keep_last={candidates.keep_last}, but "
            f"{run.folder} has none at step {format_list(missing)}. Set these keys to fit those "
            f"that it has ({format_list(saved, 24)}), set evaluate.select=false, "
            "rollouts.select.episodes=null and dream.checkpoints=target, or train anew with "
            "--forcerun train."
        )
    for step in steps:
        verify_checkpoint(run.checkpoint(step))
    return steps
