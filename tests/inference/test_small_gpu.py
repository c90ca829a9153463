"""A batch of predictions that the GPU cannot hold runs in parts."""

import pytest
import torch
from support.fused import speaking_pipeline


def with_room_for(most, pipeline, monkeypatch):
    """Returns the sizes of the batches that the model is then given."""
    predict, sizes = pipeline._model.predict, []

    def cramped(batch, sampling):
        sizes.append(len(batch["seed"]))
        if sizes[-1] > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return predict(batch, sampling)

    monkeypatch.setattr(pipeline._model, "predict", cramped)
    return sizes


@pytest.mark.slow
def test_parts_give_what_the_whole_batch_does_and_their_size_is_remembered(tmp_path, monkeypatch):
    pipeline, _ = speaking_pipeline(tmp_path)
    batch = {"seed": torch.arange(5), "actions": torch.zeros(5, 4, 2)}
    batch["video"] = torch.randint(256, (5, 2, 1, 8, 8, 3), dtype=torch.uint8)
    cues = [{"task": "lift it " * count} for count in range(1, 6)]
    expected = pipeline(batch, cues)
    sizes = with_room_for(2, pipeline, monkeypatch)
    for _ in range(2):
        torch.testing.assert_close(pipeline(batch, cues), expected, rtol=0, atol=1e-4)
    assert sizes == [5, 3, 2, 2, 1, 2, 2, 1]
    with_room_for(0, pipeline, monkeypatch)
    with pytest.raises(torch.OutOfMemoryError):
        pipeline(batch, cues)
