"""The example plug-in, from training to a robot's requests."""

import ast
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import preloading
from support.project import CHECKOUT, PROGRAMS, Project
from support.robots import Robot

import robomill

EXAMPLES = CHECKOUT / "examples"
SMALLER = [
    *("experiment=pusht_diffusion", "size=tiny", "dataset.source=demo://pusht/8", "train.steps=60"),
    *("train.log_every=1", "train.batch_size=8", "train.schedule.warmup=5", "sampling.steps=3"),
    *("rollouts.episodes=2", "rollouts.max_steps=20", "rollouts.cpus=1", "evaluate.clips=8"),
]


def test_it_imports_nothing_internal():
    files = list(EXAMPLES.glob("diffusion_policy/*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {
        alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
    }
    assert {name for name in modules if name.startswith("robomill")} == {"robomill.plugins"}


@pytest.mark.slow
def test_it_is_trained_rolled_out_exported_and_served(tmp_path, monkeypatch):
    for name in ("config", "diffusion_policy"):
        shutil.copytree(EXAMPLES / name, tmp_path / name)
    project = Project(tmp_path, "pusht_diffusion")
    project.robomill("run", *SMALLER)
    losses = project.figures("loss")
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:10])
    assert project.read("rollouts/metrics.json")["episodes"] == 2

    monkeypatch.syspath_prepend(tmp_path)
    __import__("diffusion_policy")
    export = project.latest / "export"
    (recorded,) = (info.parents[1] for info in project.results.glob("fetch/*/**/meta/info.json"))
    model, episode = robomill.load(export), robomill.open_dataset(recorded)[0]
    (camera,), column = episode.cameras, "observation.state"
    frames, states = episode.frames(camera, range(10)), episode.column(column)
    for frame, state in zip(frames, states, strict=False):
        request = model.observe({camera: frame, column: state})
    assert np.array_equal(request[camera], frames[8:])
    expected = model.predict(request, seed=3)["action"]
    assert expected.shape == (15, 2)
    standing = request | {camera: frames[[9, 9]]}
    assert not np.array_equal(model.predict(standing, seed=3)["action"], expected)

    command = [PROGRAMS / "robomill", "serve", export, "--port=0", "--import=diffusion_policy"]
    options = {"cwd": tmp_path, "env": preloading.environment(), "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as server:
        try:
            with Robot(int(server.stdout.readline().rpartition(":")[2])) as robot:
                np.testing.assert_equal(
                    robot.infer(request | {"seed": 3})["limited"]["asked"], expected
                )
        finally:
            server.terminate()
    del sys.modules["diffusion_policy"], sys.modules["diffusion_policy.network"]
