"""LeRobot's side of loader.py, which runs it in LeRobot's environment.

Each line of its input is a request in JSON, and each line of its output the answer.
"""

import json
import sys
import time
from contextlib import redirect_stdout
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata
from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset
from torch.utils.data import DataLoader
from torchvision.transforms import v2

NAME = "local/any"


def upgrade(root: str) -> str:
    """To v3.0, the only format that it reads. The videos' packets are copied."""
    if json.loads(Path(root, "meta/info.json").read_text())["codebase_version"] != "v3.0":
        convert_dataset(NAME, root=root, push_to_hub=False)
    return ", ".join(f"{name} {version(name)}" for name in ("lerobot", "torchcodec", "torch"))


def to_lance(root: str, out: str) -> str:
    """Copies a dataset into the tables of the Lance back end. The videos stay as they are."""
    from lerobot_lancedb.convert import convert

    convert(Path(out), root=Path(root))
    return f"lancedb {version('lancedb')}"


@cache
def dataset(
    root: str, rows: tuple[int, ...], actions: int, size: tuple[int, int]
) -> LeRobotDataset:
    """Kept, so that its decoders stay open as they would in a training."""
    meta = LeRobotDatasetMetadata(NAME, root=root)
    offsets = dict.fromkeys(meta.camera_keys, rows) | {"action": range(actions)}
    is_sized = tuple(meta.features[meta.camera_keys[0]]["shape"][:2]) == size
    return LeRobotDataset(
        NAME,
        root=root,
        delta_timestamps={key: [row / meta.fps for row in own] for key, own in offsets.items()},
        image_transforms=None if is_sized else v2.Resize(size),
        video_backend="torchcodec",
        return_uint8=True,
    )


def read(
    root: str, rows: list[int], actions: int, size: list[int], batches: list[list[int]]
) -> float:
    """CPU seconds for the batches, whose samples are named by their first row."""
    samples = dataset(root, tuple(rows), actions, tuple(size))
    start = time.process_time()
    for batch in DataLoader(samples, batch_sampler=batches, collate_fn=_tensors_only):
        pictures = batch[samples.meta.camera_keys[0]]
        assert pictures.dtype == torch.uint8 and list(pictures.shape[-2:]) == size
    return time.process_time() - start


def _tensors_only(samples: list[dict[str, object]]) -> dict[str, torch.Tensor]:
    """Its language columns do not stack."""
    keys = [key for key, value in samples[0].items() if torch.is_tensor(value)]
    return {key: torch.stack([sample[key] for sample in samples]) for key in keys}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for line in sys.stdin:
        request = json.loads(line)
        with redirect_stdout(sys.stderr):
            works = {"upgrade": upgrade, "to_lance": to_lance, "read": read}
            answer = works[request.pop("do")](**request)
        print(json.dumps(answer), flush=True)
