"""An undertrained export drives a stand-in arm: as the manual shows, and through a server."""

import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from support import datasets, preloading
from support.channels import STATE, waves, write_robot
from support.manual import Follower
from support.project import PROGRAMS, Project

import robomill
from robomill.inference.export import open_export
from robomill.inference.served_policy import ServedPolicy
from robomill.utils.errors import RobomillError

pytestmark = pytest.mark.slow
JOINTS = ["shoulder", "elbow"]
ACTIONS, STATES = (waves([90, -40], 30, lead) for lead in (1, 0))
# The model reads no state, so only the limits do.
KEYS = ["model=flashwam", "model.text=false", "model.proprio=false", "model.expert.width=12"]
KEYS += ["model.expert.ffn_width=8", "window.frames=9", "window.frame_step=1", "train.steps=0"]
KEYS += ["evaluate.videos=0", "split.val_fraction=0"]
IMAGE = datasets.picture(1, 2)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("arm"))
    write_robot(project.data, ACTIONS, STATES, JOINTS, JOINTS)
    export = project.build("export", *KEYS).out
    (link := project.results / "experiments/my_arm/export").parent.mkdir(parents=True)
    link.symlink_to(export)
    return project


@pytest.fixture(scope="module")
def export(project):
    return project.results / "experiments/my_arm/export"


@contextmanager
def server_of(export, *options, env):
    command = [PROGRAMS / "robomill", "serve", export, "--port=0", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as server:
        try:
            yield server, server.stdout.readline().split()[-1]
        finally:
            server.kill()


def test_the_manuals_example_moves_within_the_limits_and_records_it(project, export):
    printed = Follower(project.folder).follow("docs/robot.md")
    assert printed.startswith("Holding still.\n20 steps at 10 Hz")
    (episode,) = robomill.open_dataset(project.folder / "trials").values()
    actions, states = episode.column("action"), episode.column(STATE)
    assert len(actions) == 20 and episode.attributes["success"]
    assert export.resolve().name in episode.attributes["policy"]
    assert (np.abs(actions - states) <= 1.501 * np.abs(ACTIONS - STATES).max((0, 1))).all()


def test_trials_get_the_dataset_s_only_text_though_the_model_reads_none(tmp_path):
    project = Project(tmp_path)
    datasets.write_v2(project.data, images=True, tasks=["stack the cups"] * 2)
    assert (
        open_export(project.build("export", *KEYS).out).trial_format.only_task == "stack the cups"
    )


def test_a_state_that_only_the_limits_read_is_checked_and_needed(export):
    policy, request = ServedPolicy(open_export(export)), {datasets.CAMERA: IMAGE, "seed": 0}
    for corner in ([61, -69], [119, -11]):
        assert np.abs(policy.answer(request | {STATE: corner})["actions"][0] - corner).max() < 12
    assert not policy.limit_gaps and not policy.remarks(request | {STATE: [61, -69]})
    assert "only the range limits a chunk's first action" in policy.remarks(request)[0]
    with pytest.raises(RobomillError, match=r"channel 0 \(shoulder\).*Send it in their units"):
        policy.answer(request | {STATE: np.radians([61, -69])})
    with pytest.raises(RobomillError, match=f"Have observe.. give {STATE}, or"):
        robomill.control(export, lambda: request, pytest.fail, tuple)


def test_a_checkpoint_without_an_export_gets_the_same_limits(project, export, tmp_path):
    other = Project(tmp_path)
    write_robot(other.data, ACTIONS, STATES, JOINTS, JOINTS)
    checkpoint = other.build("train", *KEYS).out / "checkpoint"
    ours, theirs = (ServedPolicy(open_export(own)).metadata for own in (export, checkpoint))
    assert theirs["motion"] == ours["motion"] and "no stored score" in theirs["warnings"][0]


@pytest.mark.parametrize(
    ("blow", "message"), [(signal.SIGKILL, "is closed"), (signal.SIGSTOP, "gave no chunk within")]
)
def test_a_server_that_is_killed_or_frozen_stops_the_robot(export, tmp_path, blow, message):
    keys = [f"--key=top={datasets.CAMERA}", f"--key=q={STATE}", "--speed-factor=0.1"]
    actions, stops = [STATES[0, 0]], []
    env = preloading.environment() if blow == signal.SIGKILL else None  # a fork would not freeze
    with server_of(export, *keys, env=env) as (server, url):

        def act(action):
            actions.append(action)
            if len(actions) == 3:
                server.send_signal(blow)

        with pytest.raises(RobomillError, match=message):
            robomill.control(
                url,
                lambda: {"top": IMAGE, "q": actions[-1]},
                act,
                lambda: stops.append(len(actions)),
                steps=30,
                timeout=1,
                record=tmp_path / "trials",
                success=pytest.fail,
            )
        server.kill()
        assert "This model lost to holding still" in server.stderr.read()
    assert stops == [len(actions)] and len(actions) <= 1 + 8
    assert np.abs(np.diff(actions, axis=0)).max() < 0.8
    (episode,) = robomill.open_dataset(tmp_path / "trials").values()
    assert not episode.attributes["success"]
    np.testing.assert_allclose(episode.column("action"), actions[1:], rtol=1e-6)
