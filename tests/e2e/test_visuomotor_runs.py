"""The visuomotor policy in the DAG: what is planned and refused, and a run up to its server."""

import numpy as np
import pytest
from support.project import Project

import robomill
from robomill.config.compose import compose_experiment
from robomill.inference.export import open_export
from robomill.inference.predictor import EpisodeMemory
from robomill.inference.served_policy import ServedPolicy
from robomill.pipeline.graph import plan_experiment
from robomill.utils.errors import ConfigError

PUSHT = ["experiment=demo", "model=visuomotor", "dataset.source=demo://pusht/8"]
PUSHT += ["state.channels=[0,1]", "rollouts.environment=pusht"]


def planned(*changes):
    return plan_experiment(compose_experiment([*PUSHT, *changes]))


def train_id(plan):
    return plan.links["train"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["codec.kind=linear"], "Set codec.kind=pixels"),
        (["window.chunk=null", "window.frames=5"], "window.chunk to the chunk's length"),
        (["model.views=0", "model.proprio=false"], "would observe nothing"),
        (["model.history_step=2"], "acts only with model.history"),
        (["sampling.ensemble.every=16"], "chunks of 16 actions would not overlap"),
        (["sampling.ensemble.every=2", "rollouts.execute=8"], "Set rollouts.execute=2"),
    ],
)
def test_what_cannot_work_is_refused_by_the_planner(changes, message):
    with pytest.raises(ConfigError, match=message):
        planned(*changes)


def test_a_world_model_is_not_ensembled():
    with pytest.raises(ConfigError, match="needs a policy"):
        plan_experiment(compose_experiment(["experiment=demo", "sampling.ensemble.every=1"]))


def test_ensembling_and_keys_without_effect_need_no_new_training():
    plan = planned("sampling.ensemble.every=2", "model.flow.draws=9", "sampling.steps=3")
    assert train_id(plan) == train_id(planned()) != train_id(planned("model.head=flow"))
    notes = " ".join(plan.notes)
    assert "model.flow.draws has no effect" in notes and "sampling.steps has no effect" in notes


def test_ensembling_keeps_the_offline_scores_and_changes_the_rest():
    usual, ensembled = planned().links, planned("sampling.ensemble.every=2").links
    assert ensembled["evaluate"] == usual["evaluate"]
    assert all(ensembled[step] != usual[step] for step in ("rollouts", "export"))


def test_a_random_encoder_learns_at_the_full_rate():
    random = ["model.encoder=resnet18", "init=random"]
    usual, full, slow = (
        train_id(planned(*random, f"model.encoder_lr_scale={scale}")) for scale in ("null", 1, 0.1)
    )
    assert usual == full != slow


def test_keys_without_effect_need_not_match_the_earlier_run():
    earlier = " ".join([*PUSHT[1:], "model.encoder=resnet18", "init=random"])
    start = ["init=demo", f"init.overrides={earlier}", "model.encoder=resnet18"]
    assert train_id(planned(*start, "model.conv.widths=[8]")) == train_id(planned(*start))
    with pytest.raises(ConfigError, match=r"Set model\.keypoints=16"):
        planned(*start, "model.keypoints=8")


def test_without_a_camera_no_encoder_is_fetched():
    plan = planned("model.encoder=resnet18", "model.views=0")
    assert not {"init", "frames"} & {spec.step for spec in plan.specs.values()}
    assert not plan.specs[train_id(plan)].inputs.get("weights")


@pytest.mark.slow
def test_a_pretrained_encoder_is_trained_rolled_out_and_served_with_ensembling(tmp_path):
    project = Project(tmp_path, "demo")
    words = [*PUSHT, "model.encoder=resnet18", "model.history=1", "actions.mode=relative"]
    words += ["actions.anchors=[0,1]", "train.steps=40", "train.batch_size=8", "train.log_every=1"]
    words += ["train.schedule.warmup=5", "train.lr=5e-4", "evaluate.clips=8", "rollouts.cpus=1"]
    words += ["rollouts.episodes=2", "rollouts.max_steps=20", "sampling.ensemble.every=4"]
    project.robomill("run", *words)
    losses = project.figures("loss")
    assert np.mean(losses[-10:]) < 0.9 * np.mean(losses[:10])
    assert project.read("rollouts/metrics.json")["execute"] == 4
    assert "It samples in" not in (project.latest / "export/README.md").read_text()

    (recorded,) = (info.parents[1] for info in project.results.glob("fetch/*/**/meta/info.json"))
    model, episode = robomill.load(project.latest / "export"), robomill.open_dataset(recorded)[0]
    (camera,), column = episode.cameras, "observation.state"
    first, second = (
        {camera: episode.frames(camera, rows), column: episode.column(column)[rows]}
        for rows in ([0, 1], [4, 5])
    )
    alone = model.predict(second)["action"]
    model.reset()
    answers = [model.predict(observation)["action"] for observation in (first, second)]
    assert answers[1].shape == (4, 2) and not np.allclose(answers[1], alone)

    served, memory = (
        ServedPolicy(open_export(project.latest / "export"), limits=None),
        EpisodeMemory(),
    )
    assert served.metadata["action_horizon"] == 4 and served.metadata["needs_reset"]
    for observation, expected in zip((first, second), answers, strict=True):
        np.testing.assert_equal(served.answer(observation, memory)["actions"], expected)
    np.testing.assert_equal(served.answer(second | {"reset": True}, memory)["actions"], alone)
