"""`my_arm` chooses its values from the dataset, as if the user had typed them."""

import shutil

import numpy as np
import pytest
from support import datasets
from support.channels import waves, write_robot
from support.hub import files_in, serving
from support.project import Project, blueprint_of

from robomill.artifacts.job import Job
from robomill.config.compose import compose_experiment
from robomill.data.formats.lerobot.reader import LeRobotReader
from robomill.data.transforms.actions import ActionTransform, StateTransform
from robomill.pipeline import survey
from robomill.pipeline.from_data import with_data_values
from robomill.pipeline.graph import plan_experiment
from robomill.pipeline.sweeps import plan_command
from robomill.utils.errors import ConfigError

NOTE = "Chosen from the dataset: "
WRIST = "observation.images.wrist"
OFF = "from_data={inputs:false,text:false,actions:false,frame_side:null,chunk_seconds:null,epochs:null,schedule:false}"  # noqa: E501


def composed(project, *words):
    places = [f"dataset.source={project.data}", f"results={project.results}"]
    return compose_experiment(["experiment=my_arm", *places, *words])


def chosen(project, *words):
    return with_data_values(composed(project, *words)).experiment


def film(project, camera, height, width):
    """Gives a camera videos of this size."""
    if camera != datasets.CAMERA:
        datasets.add_camera(project.data, camera)
    first = datasets.video_file(project.data, 0)
    pictures = datasets.pictures_of(0, datasets.LENGTHS[0])
    datasets.write_video(
        first.parent.with_name(camera) / first.name, pictures, size=(height, width)
    )


def without(project, feature):
    features = datasets.features_of(project.data)
    del features[feature]
    datasets.edit_info(project.data, features=features)
    datasets.drop_columns(project.data, feature)


@pytest.fixture
def arm(project):
    """Its actions are targets, which the state reaches a row later."""
    shutil.rmtree(project.data)
    write_robot(project.data, waves([0, 5, 9], 1, lead=1), waves([0, 5, 9], 1))
    return project


def test_a_command_lists_its_source_once_and_the_next_sees_a_change(arm, monkeypatch):
    listed, listing = [], LeRobotReader.listing
    monkeypatch.setattr(LeRobotReader, "listing", lambda own: listed.append(own) or listing(own))
    words = composed(arm, "size=tiny").overrides
    sweep = plan_command([*words, "seed=0,1"])
    assert len(listed) == 1
    before = plan_command([*words, "seed=0"]).links
    assert before == sweep.members["seed=0"].links
    datasets.data_file(arm.data, 1).write_bytes(datasets.data_file(arm.data, 0).read_bytes())
    assert plan_command([*words, "seed=0"]).links["filter"] != before["filter"]
    assert len(listed) == 3


def test_typing_the_noted_values_gives_the_same_ids(arm):
    plan = plan_experiment(composed(arm, "size=tiny"))
    (note,) = (own for own in plan.notes if own.startswith(NOTE))
    words = note.removeprefix(NOTE).split()
    assert {"model.views=1", "actions.anchors=[0,1,2]", "window.chunk=10"} < set(words)
    assert "fetch" not in {spec.step for spec in plan.specs.values()}
    typed = plan_experiment(composed(arm, "size=tiny", *words))
    assert typed.links == plan.links and not any(own.startswith(NOTE) for own in typed.notes)
    assert plan_experiment(composed(arm, "size=tiny", OFF, *words)).links == plan.links


@pytest.mark.parametrize(
    ("sizes", "expected", "shift"),
    [
        ([(480, 640), (240, 320)], (192, 256), 10),
        ([(360, 640)], (160, 288), 10),
        ([(480, 640), (640, 480)], (224, 224), 10),
        ([(84, 100)], (84, 100), 4),
    ],
)
def test_all_cameras_are_seen_at_their_aspect_ratio(project, sizes, expected, shift):
    for camera, size in zip([datasets.CAMERA, WRIST], sizes, strict=False):
        film(project, camera, *size)
    config = chosen(project)
    assert (config.model.views, config.train.augment.shift) == (len(sizes), shift)
    assert (config.frames.height, config.frames.width) == expected


def test_typed_keys_win_and_the_others_follow_them(project):
    film(project, WRIST, 480, 640)
    words = [f"dataset.cameras=[{WRIST}]", "frames.width=128", "window.chunk=7", "model.text=false"]
    config = chosen(project, *words, "train.steps=40", "validation.every=9")
    assert (config.model.views, config.frames.height, config.window.chunk) == (1, 96, 7)
    assert not config.model.text and config.validation.every == 9
    train = config.train
    assert (train.schedule.length, train.schedule.warmup, train.checkpoint_every) == (40, 2, 4)


def test_the_keys_of_a_users_recipe_win_unless_the_size_replaces_them(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    (recipe := project.folder / "config/experiment/own.yaml").parent.mkdir(parents=True)
    recipe.write_text("defaults: [my_arm]\ntrain: {steps: 7000}\n")
    assert chosen(project, "experiment=own").train.schedule.length == 7000
    assert chosen(project, "experiment=own", "size=tiny").train.schedule.length == 300


def test_the_length_follows_the_frames(project):
    def length(*words):
        config = chosen(project, "train.batch_size=2", *words)
        return config.train.steps, config.train.schedule.length

    assert length() == (2000, 2000)
    assert length("from_data.epochs=100") == (2700, 2700)  # of 60 frames, a tenth is held out
    assert length("from_data.epochs=100000") == (40000, 40000)
    assert length("train.epochs=3") == (None, 81)
    assert length("train.steps=900", "train.schedule.length=60") == (900, 60)


def test_text_is_read_only_if_it_tells_episodes_apart(project):
    assert chosen(project).model.text
    assert not chosen(project, "dataset.episodes=[0,2]").model.text
    shutil.rmtree(project.data)
    datasets.write_v2(project.data, tasks=["stack the cups", " | "])
    assert not chosen(project).model.text


def test_a_task_is_found_between_the_episodes_that_are_probed(project, monkeypatch):
    monkeypatch.setattr(survey, "PROBED_EPISODES", (2,))
    assert chosen(project, "dataset.episodes=[0,1,2]").model.text  # 0 and 2 share their task


def test_actions_are_relative_only_where_the_state_follows_them(arm):
    assert chosen(arm).actions.mode == "relative"
    assert chosen(arm, "actions.mode=absolute").actions.anchors is None
    shutil.rmtree(arm.data)
    write_robot(arm.data, waves([0, 0, 0], 0.1, lead=6), waves([0, 5, 9], 1))
    config = chosen(arm)
    assert (config.actions.mode, config.normalizer.least_range) == ("absolute", 0)


@pytest.mark.slow
def test_the_jitter_of_a_resting_joint_is_not_scaled_up(tmp_path):
    project, names = Project(tmp_path), ["shoulder.pos", "elbow.pos", "wrist_roll.pos"]
    actions, states = waves([0, 5, 9], 40, lead=1), waves([0, 5, 9], 40)
    actions[..., 2], states[..., 2] = np.random.default_rng(0).uniform(9, 9.2, (2, 3, 1))
    write_robot(project.data, actions, states, names, names)
    words = ["experiment=my_arm", "size=tiny", "dataset.source=data"]
    project.robomill("run", *words, "--", "--until", "normalizer")
    plan = plan_experiment(composed(project, "size=tiny"))
    blueprint = blueprint_of(Job.read(plan.results.write_spec(plan.specs[plan.links["train"]])))
    action = ActionTransform(blueprint.samples.actions, blueprint.action_stats)
    state = StateTransform(blueprint.samples.state, blueprint.state_stats, None)
    for values in (action(actions[:, :10], states[:, :1]), state(states)):
        assert np.abs(values[..., 0]).max() > 0.5 and 0 < np.abs(values[..., 2]).max() < 0.2


def test_without_a_camera_nothing_is_fetched_or_augmented(arm):
    without(arm, datasets.CAMERA)
    plan = plan_experiment(composed(arm, "model.text=false"))
    assert plan.config.model.views == 0 and not plan.config.train.augment
    assert not {"fetch", "frames"} & {spec.step for spec in plan.specs.values()}
    with pytest.raises(ConfigError, match=r"train\.augment acts on images"):
        plan_experiment(composed(arm, "model.text=false", "train.augment.shift=3"))


def test_a_dataset_needs_no_state(project):
    without(project, "observation.state")
    config = plan_experiment(composed(project, "size=tiny")).config
    assert not config.model.proprio and config.actions.mode == "absolute"


def test_a_faulty_episode_is_left_to_staging(project):
    datasets.video_file(project.data, 0).write_bytes(b"")
    datasets.data_file(project.data, 1).write_bytes(b"broken")
    assert chosen(project).frames.height == datasets.SIDE


def test_a_remote_dataset_gives_the_same_values_and_then_needs_no_network(project, monkeypatch):
    source = "dataset.source=hf://maker/cups"
    with serving(monkeypatch, project.folder / "hf") as hub:
        hub.commit("datasets/maker/cups", files_in(project.data))
        notes = with_data_values(composed(project, source)).notes
    assert sum(".mp4" in str(name) for name in hub.downloads) == 1
    shutil.rmtree(project.results / "fetch")
    assert with_data_values(composed(project, source)).notes == notes
    assert with_data_values(composed(project)).notes == notes
