"""Stores what a model predicts for each scored clip, as docs/evaluation.md describes it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robomill.data.sampler import SampleIndex
from robomill.evaluation.actions import Chunks
from robomill.evaluation.eval_set import EvalSet
from robomill.evaluation.metrics import Within
from robomill.models.base import Batch

TABLE, ARRAYS = "predictions.parquet", "predictions"


class PredictionWriter:
    """Collects a row for each clip, and writes generated frames and rays to a file for each."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rows: list[dict[str, Any]] = []

    def add(
        self, eval_set: EvalSet, draws: Sequence[SampleIndex], streams: Batch, within: Within
    ) -> None:
        """Adds the model's output for one batch, without what lies past an episode's end."""
        samples, pipeline = eval_set.samples, eval_set.pipeline
        chunks = {}
        if "actions" in pipeline.generates:
            recorded = Chunks.of(eval_set, draws)
            chunks = {
                "predicted": recorded.restored(streams["actions"]),
                "recorded": recorded.truth,
            }
        others = {key: streams[key].cpu() for key in pipeline.generates if key != "actions"}
        for place, draw in enumerate(draws):
            episode, start = samples.windows[draw.window]
            row: dict[str, Any] = {"set": eval_set.name, "episode": episode, "start": start}
            row |= {"seed": draw.seed, "prompt": samples.prompt(episode, start)}
            steps = int(within["actions"][place].sum())
            row |= {name: values[place, :steps].tolist() for name, values in chunks.items()}
            if others:
                frames = int(within["video"][place, : pipeline.frames].sum())
                row["file"] = f"{ARRAYS}/{eval_set.name}-episode-{episode}-frame-{start}.npz"
                arrays: dict[str, Any] = {
                    key: (values[place].float() if key == "rays" else values[place, :, :frames])
                    for key, values in others.items()
                }
                arrays["rows"] = samples.windows.frame_rows(episode, start)[:frames]
                (self._folder / ARRAYS).mkdir(exist_ok=True)
                np.savez_compressed(self._folder / row["file"], **arrays)
            self._rows.append(row)

    def close(self) -> None:
        """Writes the table. A set's rows have nulls in the columns that only other sets fill."""
        names = dict.fromkeys(name for row in self._rows for name in row)
        table = pa.table({name: [row.get(name) for row in self._rows] for name in names})
        pq.write_table(table, self._folder / TABLE)
