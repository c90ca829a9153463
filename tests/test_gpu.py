"""What only a GPU can show. These need no fixture, so `--noconftest` runs them on bare PyTorch."""

import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from robomill.artifacts.run import Run
from robomill.config.parallel import Layout
from robomill.training.failures import diagnose
from robomill.training.memory import MIB, MemoryWatch
from robomill.training.world import World

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_a_leak_is_reported_with_the_line_that_allocates_it(tmp_path, capsys):
    layout = Layout(nodes=1, ranks=1, shard_size=1, context=1, cpus=1, memory_gb=1)
    world = World(0, torch.device("cuda", 0), layout, timedelta(minutes=1))
    watch, kept = MemoryWatch(world, Run(tmp_path), 2**40, is_recording=False), []
    for step in range(1, 20):
        batch = torch.ones(200 * MIB, dtype=torch.uint8, device="cuda")  # larger, but replaced
        kept.append(batch[: 10 * MIB].clone())
        figures = watch.read(step)
    assert figures["gpu_peak_mib/0"] > figures["gpu_mib/0"] >= 390
    output = capsys.readouterr().out
    assert re.search(r"GPU memory has risen.*runs out near step \d+", output)
    (line,) = re.findall(rf"20.0 MiB at {__file__}:(\d+)", output)
    assert "kept.append" in Path(__file__).read_text().splitlines()[int(line) - 1]
    assert list(tmp_path.glob("diagnostics/leak-*.pickle"))


def test_running_out_of_memory_leaves_a_snapshot(tmp_path):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.empty(2**50, device="cuda")
    ending = diagnose(caught.value, Run(tmp_path), rank=2, step=7)
    assert str(ending) == "out of memory at step 7 on rank 2"
    assert (tmp_path / "diagnostics/out-of-memory-step-7-rank-2.pickle").stat().st_size


def test_a_gpu_that_another_process_uses_is_refused():
    torch.ones(1, device="cuda")
    program = "from robomill.cluster.gpus import require_free_gpus; require_free_gpus()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "MiB in use by someone else" in done.stderr
