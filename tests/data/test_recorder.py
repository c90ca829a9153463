"""The recorder of trials: what it stores, going on in a recording, and kills."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import robomill
from robomill.config.export import TrialFormat
from robomill.data.formats.lerobot import recorder as recorder_module
from robomill.data.formats.lerobot.recorder import Recorder
from robomill.data.formats.lerobot.writer import ColumnSpec, LabeledEpisode, write_dataset
from robomill.utils.errors import RobomillError

TRIALS = TrialFormat(
    policy="export/arm-0123456789ab",
    fps=30.0,
    cameras=["top"],
    action="action",
    state="state",
    state_parts=["joints", "gripper"],
    names={"action": ["x", "y"]},
    only_task="Wipe.",
)


def image(step):
    return (np.arange(8 * 12 * 3).reshape(8, 12, 3) + step).astype(np.uint8)


def play(recorder, steps, task=None):
    recorder.start_episode(task)
    buffer = image(0)
    for step in range(steps):
        buffer[:] = image(step)  # as a camera's driver reuses its buffer
        recorder.add({"top": buffer, "joints": [step, 1], "gripper": 0.5}, [step, -step])


def record_until_killed(folder):
    with Recorder(folder, TRIALS) as recorder:
        while True:
            play(recorder, 40)
            print(recorder.end_episode(success=True), flush=True)


def test_episodes_are_read_back_with_their_success_task_and_policy(tmp_path):
    with Recorder(tmp_path, TRIALS, flip="vertical") as recorder:
        play(recorder, 70)
        assert recorder.end_episode(success=True) == 0
        assert len(robomill.open_dataset(tmp_path)) == 1
        play(recorder, 40, "Never ended.")
        play(recorder, 0)
        assert recorder.end_episode(success=True) is None
        play(recorder, 1, "Stir.")
        with pytest.raises(RobomillError, match=r"has top \(4, 12, 3\)"):
            recorder.add({"top": image(0)[:4], "state": [0, 0, 0]}, [0, 0])
        with pytest.raises(RobomillError, match="True or False, not 'n'"):
            recorder.end_episode("n")
        assert recorder.end_episode(success=False) == 1
        with pytest.raises(RobomillError, match="Another recorder"):
            Recorder(tmp_path, TRIALS)
        play(recorder, 40)
    with Recorder(tmp_path, replace(TRIALS, policy="other")) as recorder:
        play(recorder, 32, "Stir.")
        assert recorder.end_episode(success=True) == 2

    episodes = list(robomill.open_dataset(tmp_path).values())
    assert all(episode.attributes.pop("robomill_trial") for episode in episodes)
    assert [(len(e), e.row_tasks[0], e.attributes, e.findings) for e in episodes] == [
        (70, "Wipe.", {"success": True, "policy": TRIALS.policy}, []),
        (1, "Stir.", {"success": False, "policy": TRIALS.policy}, []),
        (32, "Stir.", {"success": True, "policy": "other"}, []),
    ]
    first = episodes[0]
    assert np.array_equal(list(first.frames("top", range(70))), [image(n)[::-1] for n in range(70)])
    assert first.column("state")[69].tolist() == [69, 1, 0.5]
    assert np.flatnonzero(first.column("next.success")).tolist() == [69]
    info, stats = (json.loads((tmp_path / f"meta/{n}.json").read_text()) for n in ("info", "stats"))
    assert (info["total_frames"], info["total_tasks"], info["fps"]) == (103, 2, 30)
    assert info["features"]["action"]["names"] == ["x", "y"]
    actions = np.concatenate([e.column("action") for e in episodes]).astype(float)
    np.testing.assert_allclose(stats["action"]["std"], actions.std(0))


@pytest.mark.slow
def test_other_datasets_are_not_written_to(tmp_path):
    episode = LabeledEpisode(0, "", {"next.success": np.ones(2, bool)})
    features = {"next.success": ColumnSpec("bool")}
    write_dataset(tmp_path / "demos", [episode], features=features, fps=30, robot_type=None)
    with pytest.raises(RobomillError, match="did not write"):
        Recorder(tmp_path / "demos", TRIALS)
    (tmp_path / "aloha").mkdir()
    (tmp_path / "aloha/episode_0.hdf5").touch()  # meta/info.json beside it would hide it
    with pytest.raises(RobomillError, match="did not write"):
        Recorder(tmp_path / "aloha", TRIALS)
    with Recorder(tmp_path / "trials", TRIALS) as recorder:
        play(recorder, 2)
        recorder.end_episode(success=True)
    for change in {"fps": 10.0}, {"names": {"action": ["y", "x"]}}, {"cameras": []}:
        with pytest.raises(RobomillError, match="Record into another folder"):
            Recorder(tmp_path / "trials", replace(TRIALS, **change))


@pytest.mark.slow
def test_a_disk_that_refuses_an_episode_costs_only_that_one(tmp_path):
    with Recorder(tmp_path, TRIALS) as recorder:
        # No file at all, then no data file, and then no episode table.
        for number, (most_bytes, steps) in enumerate([(0, 5), (8000, 400), (12000, 2)]):
            writer = psutil.Process(recorder._process.pid)
            writer.rlimit(psutil.RLIMIT_FSIZE, (most_bytes, psutil.RLIM_INFINITY))
            play(recorder, steps)
            with pytest.raises(RobomillError, match="could not be saved"):
                recorder.end_episode(success=True)
            writer.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
            play(recorder, 3)
            assert recorder.end_episode(success=True) == number
    assert [len(episode) for episode in robomill.open_dataset(tmp_path).values()] == [3, 3, 3]


@pytest.mark.slow
def test_a_stalled_writer_does_not_hold_up_the_steps(tmp_path, monkeypatch):
    large = {"top": np.full((480, 640, 3), 200, np.uint8), "state": [0, 0, 0]}
    with Recorder(tmp_path, TRIALS) as recorder:
        for limit in (2**31, 2**22):
            monkeypatch.setattr(recorder_module, "MOST_WAITING_BYTES", limit)
            os.kill(recorder._process.pid, signal.SIGSTOP)
            recorder.start_episode()
            for _ in range(40):  # far more than a pipe holds
                recorder.add(large, [0, 0])
            os.kill(recorder._process.pid, signal.SIGCONT)
            if limit == 2**31:
                assert recorder.end_episode(success=True) == 0
        with pytest.raises(RobomillError, match="fell behind"):
            recorder.end_episode(success=True)
    episode = robomill.open_dataset(tmp_path)[0]
    assert np.array_equal(next(iter(episode.frames("top", [39]))), large["top"])


@pytest.mark.slow
def test_a_kill_at_any_moment_loses_at_most_the_episode_under_way(tmp_path):
    script = f"from test_recorder import *; record_until_killed({str(tmp_path)!r})"
    script = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); {script}"
    for delay in (0, 0.004, 0.009, 0.015):
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
            ended = int(child.stdout.readline())
            (writer,) = psutil.Process(child.pid).children()
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(delay)
            writer.kill()
            child.kill()
            ended = max([ended, *map(int, child.stdout)])
        episodes = list(robomill.open_dataset(tmp_path).values())
        assert len(episodes) > ended
        assert {(len(e), e.attributes["success"], *e.findings) for e in episodes} == {(40, True)}
    with Recorder(tmp_path, TRIALS) as recorder:
        play(recorder, 3)
        assert recorder.end_episode(success=False) == len(episodes)
    assert len(list((tmp_path / "data").glob("*/*"))) == len(episodes) + 1
