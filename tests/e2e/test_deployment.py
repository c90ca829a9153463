"""What evaluation scored is what an export gives, and what a robot gets from the server."""

import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from support import datasets
from support.project import PROGRAMS, Project
from support.robots import RefusalError, Robot
from support.speaking import BRIEF, Speaking
from websockets.exceptions import ConnectionClosedOK, InvalidStatus

import robomill
from robomill.evaluation.actions import Chunks
from robomill.evaluation.eval_set import EvalSet

STATE = "observation.state"
# A batch of several rounds otherwise.
KEYS = ["evaluate.batch_size=1", "evaluate.clips=4", "evaluate.videos=0", "validation.videos=0"]


def world_action_model(folder):
    datasets.write_v2(folder / "data", images=True)
    keys = ["model=flashwam", "model.expert.width=12", "model.expert.ffn_width=8"]
    return Project(folder), [*keys, "actions.mode=relative", "actions.anchors=[0,1,null]"]


def pi05(folder):
    return Speaking.start(folder, episodes=4), BRIEF


def evaluated(project, keys, monkeypatch):
    """Each window that the evaluate step asks about, with its seed, actions and subtask."""
    found, ask = [], EvalSet.ask

    def noted(trial, draws, batch):
        answer = ask(trial, draws, batch)
        (draw,), (actions,) = draws, Chunks.of(trial, draws).restored(answer.streams["actions"])
        subtask = answer.namings[0].written if answer.namings else None
        found.append((*trial.samples.windows[draw.window], draw.seed, actions, subtask))
        return answer

    monkeypatch.setattr(EvalSet, "ask", noted)
    project.build("evaluate", *keys)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ending"), [(world_action_model, signal.SIGTERM), (pi05, signal.SIGINT)]
)
def test_evaluation_export_and_server_give_equal_actions(family, ending, tmp_path, monkeypatch):
    project, keys = family(tmp_path)
    scored = evaluated(project, [*keys, *KEYS], monkeypatch)
    assert len({actions.tobytes() for *_, actions, _ in scored}) >= 4
    project.build("export", *keys, *KEYS)
    export = shutil.copytree(project.latest / "export", tmp_path / "export")
    shutil.rmtree(project.results)

    command = [PROGRAMS / "robomill", "serve", export, "--port", "0", "--device", "cpu"]
    command += ["--key", f"images/top={datasets.CAMERA}", "--key", f"x,y={STATE}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"ROBOMILL_API_KEY": "k"}, **pipes) as server:
        try:
            line = server.stdout.readline()
            assert line, server.stderr.read()
            port = int(line.removeprefix("Listening on ws://127.0.0.1:"))
            with pytest.raises(InvalidStatus, match="401"), Robot(port):
                pass
            key = {"additional_headers": {"Authorization": "Api-Key k"}}
            with Robot(port, **key) as robot, Robot(port, **key) as idle:
                request = compare(scored, project, robomill.load(export, device="cpu"), robot)
                with pytest.raises(RefusalError, match="prompt is int, not text"):
                    robot.infer(request | {"prompt": 1})
                server.send_signal(ending)
                with pytest.raises(ConnectionClosedOK, match="going away"):
                    idle.receive()
            assert "Traceback" not in server.communicate(timeout=60)[1]
            assert server.returncode == 0
        finally:
            server.kill()


def compare(scored, project, model, robot):
    """Gives the last request."""
    dataset = robomill.open_dataset(project.data)
    for number, start, seed, actions, subtask in scored:
        episode = dataset[number]
        (picture,), state = episode.frames(datasets.CAMERA, [start]), episode.column(STATE)[start]
        observation = {datasets.CAMERA: picture, STATE: state, "task": episode.task}
        loaded = model.predict(observation, seed=seed)
        request = {"images": {"top": picture.transpose(2, 0, 1)}, "x": state[:1], "y": state[1]}
        served = robot.infer(request | {"prompt": episode.task, "seed": seed})
        np.testing.assert_array_equal(loaded["action"], actions, strict=True)
        np.testing.assert_array_equal(served["limited"]["asked"], actions, strict=True)
        assert served.get("subtask") == loaded.get("subtask") == subtask
        assert episode.task in robot.metadata["prompts"]
    return request
