"""The rollouts step: its plan, its preflight, and the choice of a checkpoint."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import datasets, reach
from support.loops import LOOP, REACH, play, walker
from support.project import blueprint_of

from robomill.config.evaluation import Candidates
from robomill.config.export import WEIGHTS, RecordedColumn, Recordings
from robomill.config.language import PromptConfig
from robomill.config.limits import DEFAULT_LIMITS, RecordedMotion
from robomill.data.store.prompts import write_embeddings
from robomill.envs.base import View, find_adapter
from robomill.envs.vector import EnvSpec, VectorEnv
from robomill.evaluation.env_adapter import EnvObservationAdapter, require_like_recordings
from robomill.evaluation.robot_conditions import RolloutLimits
from robomill.evaluation.rollouts import model_policy, summarise
from robomill.inference.export import open_export
from robomill.inference.limits import ActionLimits
from robomill.inference.prompts import EmbeddedPrompts
from robomill.inference.recordings import CameraMeter
from robomill.report.experiment import step_facts
from robomill.report.pages import render
from robomill.utils.errors import ConfigError, RobomillError

POLICY = [
    "model.text=false",
    "model.given_as=tokens",
    "model.tasks={forecast:0.5,world_model:0.5,policy:0.5}",
    "sampling.tasks=[policy]",
    f"rollouts.environment={REACH}",
    "rollouts.episodes=5",
    "rollouts.execute=2",
]
WAM = [
    "model=flashwam",
    "model.text=false",
    "model.expert.width=24",
    "model.expert.ffn_width=32",
    f"rollouts.environment={REACH}",
]


def test_an_adapters_missing_library_is_named(tmp_path, monkeypatch):
    (tmp_path / "shelf.py").write_text("import shelf_sim")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match="No module named 'shelf_sim'"):
        find_adapter("shelf.Shelf", {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("rollouts.environment=no.such.Adapter", "no.such.Adapter cannot be imported"),
        ("rollouts.environment=support.reach.Reach", "is not a subclass"),
        ("rollouts.environment=support.reach.Unversioned", "no version of its own"),
        ("rollouts.environment=gymnasium", "rollouts.options={}: missing a required.*'id'"),
        ("dataset.flip=vertical", "as they were recorded, set rollouts.flip=vertical"),
        ("rollouts.execute=5", "rollouts.execute=5: a chunk has only 4"),
        ("sampling.prefix_guidance=5", "is for pi0.5, and for model.head=flow"),
        ("rollouts.delay=3", "a chunk of 4 actions would end before the next.*Use 2 or fewer"),
        ("rollouts={delay:2,execute:1}", "needs rollouts.execute from 2 to 2, and it is 1"),
        ("rollouts={delay:1,execute:null}", "needs rollouts.execute from 1 to 3, and it is null"),
        ("rollouts.select={episodes:3,first_seed:99998}", "first_seed=100005"),
    ],
)
def test_planning_refuses(project, change, message):
    key = change.partition("=")[0]
    with pytest.raises(ConfigError, match=message):
        project.plan(*(word for word in POLICY if not word.startswith(f"{key}=")), change)


def test_a_delay_is_refused_with_temporal_ensembling(project):
    with pytest.raises(ConfigError, match=r"needs each answer at once, and rollouts\.delay=1"):
        project.plan(*POLICY, "rollouts.delay=1", "sampling.ensemble.every=2")


def test_the_id_covers_just_what_decides_the_result(project, monkeypatch):
    def changed(before, *changes):
        old, new = project.plan(*before).links, project.plan(*before, *changes).links
        return {step for step in new if new[step] != old[step]}

    assert "rollouts" not in project.plan("model.text=false").links
    assert changed(POLICY, "rollouts.batch_size=2", "rollouts.cpus=1") == set()
    assert changed(POLICY, "rollouts.first_seed=1") == {"rollouts", "export", "report"}
    assert changed(POLICY, "rollouts.max_steps=3") == {"preflight", "rollouts", "export", "report"}
    assert changed(POLICY, "checkpoints.keep_last=1") == set()
    assert changed(POLICY, "rollouts.delay=1") == {"rollouts", "export", "report"}
    assert changed(POLICY, "rollouts.continue_chunks=false") == set()  # without a delay
    assert "rollouts" in changed([*POLICY, "rollouts.delay=1"], "rollouts.continue_chunks=false")
    selecting = [*POLICY, "rollouts.select.episodes=2"]
    chosen_anew = {"rollouts", "evaluate", "export", "report"}
    assert changed(selecting, "checkpoints.keep_last=1") == chosen_anew
    before = project.plan(*POLICY).links["rollouts"]
    monkeypatch.setattr(reach.ReachEnvironment, "version", 2)
    assert project.plan(*POLICY).links["rollouts"] != before


def test_the_candidates_are_the_scheduled_checkpoints_that_are_kept():
    every = Candidates(checkpoint_every=2, checkpoint_unit="steps", keep_last=None, keep_every=None)
    assert every.steps(7, steps_per_epoch=3) == [2, 4, 6, 7]
    assert replace(every, checkpoint_unit="epochs").steps(12, steps_per_epoch=3) == [6, 12]
    assert replace(every, keep_last=2, keep_every=4).steps(12, steps_per_epoch=3) == [4, 8, 10, 12]


# The fit of model and environment


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([w for w in POLICY if "sampling" not in w], r"not asked for actions.*tasks=\[policy\]"),
        ([*POLICY, "window.frames=9", "window.given=5"], "given 5 frames of its video"),
        ([*POLICY, "rollouts.options.channels=2"], "actions of 2 channels.*action has 3"),
        ([*POLICY, "rollouts.options.fps=20"], "takes 20 steps a second.*has 10"),
        ([*POLICY, "rollouts.options.cameras=[pixels/front,pixels/side]"], "as rollouts.cameras"),
        ([*POLICY, "rollouts.options.state=[positon]"], "Did you mean position"),
        ([*POLICY, "rollouts.options.fault=raise"], "the physics broke"),
        ([*POLICY, "rollouts.task=walk"], "needs a model with text"),
        ([*WAM, "rollouts.options.state=[]"], r"channels \[0, 1\].*only \[\]. Set state.channels"),
    ],
)
def test_preflight_refuses(shared, words, message):
    with pytest.raises(RobomillError, match=message):
        shared.build("preflight", *words)


@pytest.fixture(scope="module")
def blueprint(shared):
    return blueprint_of(shared.build("preflight", *WAM, "state.channels=[0]"))


def facts_of(state, cameras=("eye",)):
    pictures = {name: np.full((4, 4, 3), n, np.uint8) for n, name in enumerate(cameras)}
    return EnvSpec(action_channels=3, max_steps=5, fps=None, view=View(pictures, np.array(state)))


def test_hidden_channels_are_nan_and_cannot_be_anchors(blueprint):
    facts = facts_of([7.0])
    observation = EnvObservationAdapter(LOOP, facts, blueprint, None)({0: facts.view})
    np.testing.assert_equal(observation["observation.state"], [[7, np.nan]])
    actions = replace(blueprint.samples.actions, state="observation.state", anchors=[0, 1, None])
    relative = replace(blueprint, samples=replace(blueprint.samples, actions=actions))
    with pytest.raises(ConfigError, match=r"reveals only \[0\]. Set actions.anchors"):
        EnvObservationAdapter(LOOP, facts, relative, None)


def test_cameras_go_by_name_or_as_they_are_named(blueprint):
    facts = facts_of([0.0], cameras=["eye", datasets.CAMERA, "wrist"])
    for named, shade in [(None, 1), (["wrist"], 2)]:
        observation = EnvObservationAdapter(replace(LOOP, cameras=named), facts, blueprint, None)(
            {0: facts.view}
        )
        assert (observation[datasets.CAMERA] == shade).all()


def test_the_environments_images_are_flipped_as_the_key_says(blueprint):
    view = View({"eye": (image := datasets.picture(1, 2))}, np.zeros(1))
    observation = EnvObservationAdapter(
        replace(LOOP, flip="both"), facts_of([0.0]), blueprint, None
    )({0: view})
    np.testing.assert_equal(observation[datasets.CAMERA], image[None, ::-1, ::-1])


def test_an_environment_must_have_the_recordings_proportions_and_units(blueprint):
    meter, image = CameraMeter(), datasets.picture(1, 2)
    meter.add(image)
    state = RecordedColumn(min=[0, 0], max=[1, 1], example=[0, 0], checked=[0])
    recordings = Recordings(cameras={datasets.CAMERA: meter.result()}, state=state)
    for sent, value, message in [
        (image[:48], 1, "is 48 x 64"),
        (np.pad(image, [(8, 8), (0, 0), (0, 0)]), 1, "is padded"),
        (image, 500, "is 500 in channel 0"),
    ]:
        first = {datasets.CAMERA: sent, "observation.state": np.array([value, np.nan])}
        with pytest.raises(ConfigError, match=f"differs from the recordings.*{message}"):
            require_like_recordings(LOOP, blueprint.samples, recordings, first)


def test_the_task_is_the_datasets_only_one_or_must_be_named(blueprint, tmp_path):
    config = PromptConfig(template="Do: {task}.")

    def task(named, *texts):
        folder = tmp_path / f"{named}-{len(texts)}"
        folder.mkdir()
        prompts = ["", config.default, *(f"Do: {text}." for text in texts)]
        embeddings = iter(np.zeros((len(prompts), 2, 2), np.float16))
        write_embeddings(folder, dict.fromkeys(prompts, 1), embeddings)
        loop = replace(LOOP, task=named)
        return EnvObservationAdapter(
            loop, facts_of([0.0]), blueprint, EmbeddedPrompts(config, folder)
        ).texts[None]

    assert (task(None), task(None, "push"), task("pull", "push", "pull")) == ("", "push", "pull")
    with pytest.raises(ConfigError, match=r"Set rollouts.task to one of: 'push', 'pull'"):
        task(None, "push", "pull")
    with pytest.raises(ConfigError, match=r"rollouts.task='lift' has no embedding"):
        task("lift", "push")


# The step


def section(rollouts):
    return render("rollouts.html", rollouts=rollouts, trials=[])


def test_the_report_says_which_checkpoint_was_chosen():
    figures = summarise(play(LOOP, range(10, 14)))
    facts = {"environment": "<toy>", "execute": 2, "max_steps": 6, "first_seed": 10, "videos": []}
    selection = [{"step": step} | figures for step in (3, 6)]
    page = section(facts | figures | {"step": 3, "target_step": 6, "selection": selection})
    assert "Step 3 of 6 did best of 2 checkpoints" in page
    assert "episodes succeeded." in page
    assert "&lt;toy&gt;" in page and "Mean best closeness" in page
    assert not section(None).strip()
    late = {"step": 6, "target_step": 6, "selection": [], "delay": 2, "continue_chunks": False}
    assert "came 2 steps late, and did not continue" in section(facts | figures | late)


@pytest.mark.slow
def test_an_earlier_checkpoint_that_does_better_is_reported_evaluated_and_exported(
    project, monkeypatch
):
    def policy_of(checkpoint, *_):
        return walker if checkpoint.name.endswith("3") else lambda *given: 0 * walker(*given)

    monkeypatch.setattr(
        "robomill.evaluation.checkpoints.checkpoint_policy", lambda job, folder: folder
    )
    monkeypatch.setattr("robomill.evaluation.rollouts.model_policy", policy_of)
    project.build("export", *POLICY, "rollouts.select.episodes=6", "rollouts.videos=0")
    metrics = project.read("rollouts/metrics.json")
    assert (metrics["step"], metrics["target_step"]) == (3, 6)
    assert metrics["cameras"] == {datasets.CAMERA: "pixels/front"}
    assert metrics["means"] == summarise(play(LOOP, range(100_000, 100_005)))["means"]
    scores, weights = project.read("evaluate/metrics.json"), project.latest / "export" / WEIGHTS
    assert scores["step"] == project.read("export/export.json")["step"] == 3
    assert "Step 3 was chosen of 2" in weights.with_name("README.md").read_text()
    chosen = weights.read_bytes()
    assert (
        project.build("export", *POLICY[:4], "train.steps=3").out / WEIGHTS
    ).read_bytes() == chosen
    assert project.read("evaluate/metrics.json") == scores


@pytest.mark.slow
def test_rollouts_limit_each_action_with_the_state_of_its_own_step():
    def ramp(episodes, seeds):  # the toy moves by at most 1 a step, so its targets run ahead
        return np.tile([100.0, 100, 0], (len(episodes), 6, 1))

    known = dict.fromkeys(("min", "max", "peak"), [None] * 3)
    known |= {"kinds": ["position"] * 3, "step": [2] * 3, "anchors": [0, 1, None]}
    motion = RecordedMotion(lead=[2, 2, None], rotations=[], matrices=[], **known)
    limits = RolloutLimits(ActionLimits(motion, DEFAULT_LIMITS), 6)
    with VectorEnv(replace(LOOP, execute=6, batch_size=2), 1) as simulators:
        episodes = simulators.play(limits.around(ramp), range(3), each_action=limits.each_action)
    for episode in map(limits.counted, episodes):
        assert episode.actions[-1, :2] == pytest.approx(episode.last_state - 1 + 3)
        assert episode.limited_steps == episode.steps == 6


@pytest.mark.slow
def test_rollouts_play_with_the_limits_of_the_export(project, monkeypatch):
    def wild(model, config, facts, limits):
        return lambda episodes, seeds: np.full((len(episodes), 4, facts.action_channels), 1e3)

    monkeypatch.setattr("robomill.evaluation.rollouts.model_policy", wild)
    keys = ["rollouts.limits=true", "rollouts.margins.range_margin=0", "rollouts.videos=0"]
    project.build("export", *POLICY, "train.steps=0", *keys)
    metrics = project.read("rollouts/metrics.json")
    assert metrics["limits"] == {"range_margin": 0, "speed_factor": 1.5}
    assert metrics["means"]["limited_steps"] == metrics["means"]["steps"]
    actions = pd.read_parquet(project.latest / "rollouts/episodes.parquet").actions
    highest = project.read("export/export.json")["limits"]["main"]["motion"]["max"]
    for own in actions.map(np.stack):  # one that starts above the range stays there
        assert own[-1] == pytest.approx(np.maximum(highest, own[0]), rel=1e-5)
        assert own.max() < 100


@pytest.mark.slow
def test_the_dag_chooses_a_checkpoint_and_scores_it_as_its_export_would(project):
    words = [*POLICY, "rollouts.select.episodes=3", "rollouts.videos=1"]
    assert project.snakemake(*words).built_steps["rollouts"] == 1
    metrics = project.read("rollouts/metrics.json")
    assert [row["step"] for row in metrics["selection"]] == [3, 6]
    merits = [(r["success"], r["means"]["best_reward"], r["step"]) for r in metrics["selection"]]
    assert metrics["step"] == max(merits)[-1]
    episodes = pd.read_parquet(project.latest / "rollouts/episodes.parquet")
    trials = pd.read_parquet(project.latest / "rollouts/selection.parquet")
    assert list(episodes.seed) == [*range(100_000, 100_005)]
    assert list(trials.seed) == [*range(200_000, 200_003)] * 2
    assert metrics["means"]["best_closeness"] == pytest.approx(episodes.best_closeness.mean())
    assert "data:video/mp4" in section(step_facts(project.latest / "rollouts"))

    refusal = project.snakemake(*words, "train.checkpoint_every=2", flags=["-n"], succeeds=False)
    assert "has none at step 2, 4" in refusal.output
    project.snakemake(*words, "train.checkpoint_every=2", flags=["-n", "--until", "train"])

    project.build("export", *POLICY, "train.steps=3")
    model = open_export(project.latest / "export", device="cpu")
    loop = replace(LOOP, batch_size=1)
    with VectorEnv(loop, workers=1) as simulators:
        policy = model_policy(model, loop, simulators.facts)
        again = simulators.play(policy, range(200_000, 200_003))
    for episode in again:
        early, late = (np.stack(a)[:2] for a in trials[trials.seed == episode.seed].actions)
        np.testing.assert_allclose(episode.actions[:2], early, atol=1e-4)
        assert not np.allclose(early, late, atol=1e-4)


@pytest.mark.slow
def test_a_world_action_model_plays_with_text_and_without_the_planners_libraries(project):
    words = [word for word in WAM if word != "model.text=false"]
    words += ["rollouts.episodes=2", "rollouts.videos=0", f"rollouts.task={datasets.TASKS[0]}"]
    words += ["actions.mode=relative", "actions.anchors=[0,1,null]", "validation.videos=0"]
    project.build("train", *words)
    plan = project.plan(*words)
    spec = plan.results.write_spec(plan.specs[plan.links["rollouts"]])
    absent = ["av", "diffusers", "hydra", "snakemake", "transformers", "zarr"]
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent}));"
        "runpy.run_module('robomill.steps', run_name='__main__')"
    )
    subprocess.run([sys.executable, "-c", script, spec], check=True)
    assert project.read("rollouts/metrics.json")["episodes"] == 2
