"""Which checkpoints a run keeps."""

from robomill.artifacts.run import Run, read_progress
from robomill.config.watching import CheckpointsConfig


def superseded(run: Run, steps: list[int], config: CheckpointsConfig) -> list[int]:
    """Those of these checkpoints that can go: never the newest, or one that a target asks for."""
    saved = {step: read_progress(run.checkpoint(step)) for step in steps}
    if not saved:
        return []
    newest = max(saved)
    scheduled = [step for step, progress in saved.items() if progress.scheduled]
    kept = {newest, *run.target_steps(saved[newest].steps_per_epoch)}
    kept.update(scheduled[-config.keep_last :] if config.keep_last else scheduled)
    if config.keep_every:
        kept.update(step for step in scheduled if step % config.keep_every == 0)
    return [step for step in saved if step not in kept]
