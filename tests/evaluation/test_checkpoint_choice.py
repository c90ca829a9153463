"""`evaluate.select`: held-out action error chooses the checkpoint that is exported."""

import json
import shutil

import pytest
from support import datasets
from support.loops import REACH
from support.project import Project

from robomill.artifacts.registry import find_step
from robomill.artifacts.results import Results
from robomill.config.export import WEIGHTS
from robomill.data.store.verdicts import episodes_of
from robomill.evaluation import checkpoint_choice
from robomill.evaluation.checkpoint_choice import best_step
from robomill.inference.model_lookup import find_model
from robomill.utils.errors import ConfigError, RobomillError

POLICY = [
    "model.text=false",
    "model.given_as=tokens",
    "model.tasks={forecast:0.5,world_model:0.5,policy:0.5}",
    "sampling.tasks=[policy]",
    "split.val_fraction=0.5",
    "evaluate.videos=0",
]
SELECTING = [*POLICY, "evaluate.select=true"]
OPTIMISTIC = "also chose this checkpoint, as the best of 2"


def changed(project, before, *changes):
    old, new = project.plan(*before).links, project.plan(*before, *changes).links
    return {step for step in new if new[step] != old[step]}


def test_the_lowest_error_wins_and_a_tie_goes_to_the_later_step():
    errors = {1: 0.5, 2: 0.2, 3: 0.2, 4: 0.3}
    assert best_step([{"step": step, "actions_mse": e} for step, e in errors.items()]) == 3


def test_the_choice_and_its_candidates_are_in_the_ids_but_cause_no_retraining(project):
    scored = {"evaluate", "export", "report"}
    assert changed(project, POLICY, "evaluate.select=true") == scored | {"preflight"}
    assert changed(project, SELECTING, "checkpoints.keep_last=1") == scored
    assert changed(project, POLICY, "checkpoints.keep_last=1") == set()


@pytest.mark.parametrize("episodes", ["null", "2"])
def test_with_a_simulator_the_checkpoint_that_is_played_is_exported(project, episodes):
    played = [*POLICY, f"rollouts.environment={REACH}", f"rollouts.select.episodes={episodes}"]
    plan = project.plan(*played, "evaluate.select=true")
    assert plan.links == project.plan(*played).links
    assert any("evaluate.select has no effect" in note for note in plan.notes)


def test_a_model_that_gives_no_actions_is_refused_before_training(project):
    with pytest.raises(ConfigError, match=r"no actions.*evaluate\.select=false"):
        project.plan("model.tasks.world_model=0", "evaluate.select=true")
    with pytest.raises(ConfigError, match=r"Set validation\.sets\.val\.tasks=\[policy\]"):
        project.build("preflight", *SELECTING, "sampling.tasks=[world_model]")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("trained"))
    table = datasets.write_v2(project.data) / "meta/episodes.jsonl"
    episodes = map(json.loads, table.read_text().splitlines())
    datasets.write_lines(table, [own | {"day": own["episode_index"]} for own in episodes])
    project.build("train", *POLICY)
    return project


@pytest.fixture
def overfitted(trained, monkeypatch):
    """A run whose last checkpoint has a higher error than the first, whatever training gave."""
    measure, penalties = checkpoint_choice.action_error, iter([0, 100])
    monkeypatch.setattr(checkpoint_choice, "action_error", lambda *a: measure(*a) + next(penalties))
    return trained


@pytest.mark.slow
def test_an_earlier_checkpoint_that_does_better_is_evaluated_exported_and_named(
    overfitted, tmp_path
):
    project, alone = overfitted, {}
    for step in (3, 6):
        export = project.build("export", *POLICY, f"train.steps={step}").out
        alone[step] = project.read("evaluate/metrics.json"), (export / WEIGHTS).read_bytes()
    errors = {step: scores["actions_mse"]["model"] for step, (scores, _) in alone.items()}
    assert errors[3] != errors[6]
    assert "selection" not in alone[6][0]

    export = project.build("export", *SELECTING).out
    page = (project.build("report", *SELECTING).out / "index.html").read_text()
    scores, card = project.read("evaluate/metrics.json"), (export / "README.md").read_text()
    assert (scores["step"], scores["target_step"]) == (3, 6)
    assert scores["selection"] == [
        {"step": 3, "actions_mse": errors[3]},
        {"step": 6, "actions_mse": errors[6] + 100},
    ]
    assert scores["sets"]["val"] == alone[3][0]["sets"]["val"] | {"best_of": 2}
    assert project.read("export/export.json")["step"] == 3
    assert (export / WEIGHTS).read_bytes() == alone[3][1]
    assert "went to step 6. Step 3 was chosen of 2" in card and OPTIMISTIC in card
    assert "Step 3 of 6 had the lowest" in page and OPTIMISTIC in page
    assert find_step("evaluate").summary(project.latest / "evaluate")["step"] == 3

    copy = project.copy_to(tmp_path / "copy")
    shutil.rmtree(copy.results / "export")
    assert find_model("demo", Results(copy.results)).settings.step == 3
    run = copy.run.folder.name
    shutil.rmtree(copy.results / "experiments")
    with pytest.raises(RobomillError, match="was scored at the steps 3, 6"):
        find_model(run, Results(copy.results))


@pytest.mark.slow
def test_a_set_of_other_episodes_is_not_called_optimistic(trained):
    first, second = episodes_of(trained.latest / "filter", "val")
    days = {"val": first, "test": second, "all": f"[{first},{second}]"}
    words = [f"validation.sets.{name}.where.day={day}" for name, day in days.items()]
    trained.build("evaluate", *SELECTING, *words)
    sets = trained.read("evaluate/metrics.json")["sets"]
    assert {name: "best_of" in own for name, own in sets.items()} == {
        "val": True,
        "test": False,
        "all": True,
    }


@pytest.mark.slow
def test_training_clips_choose_nothing(project):
    project.build("evaluate", *SELECTING, "split.val_fraction=0")
    scores = project.read("evaluate/metrics.json")
    assert (scores["split"], scores["step"]) == ("train", 6)
    assert "selection" not in scores and "best_of" not in scores


@pytest.mark.slow
def test_a_raised_target_chooses_again(trained, tmp_path):
    project = trained.copy_to(tmp_path / "copy")
    project.build("evaluate", *SELECTING, "train.steps=9", "train.schedule.length=6")
    scores = project.read("evaluate/metrics.json")
    errors = {row["step"]: row["actions_mse"] for row in scores["selection"]}
    assert list(errors) == [3, 6, 9]
    assert scores["actions_mse"]["model"] == errors[scores["step"]] == min(errors.values())


@pytest.mark.slow
def test_a_lost_checkpoint_is_never_replaced_by_another(overfitted, tmp_path):
    project, words = overfitted.copy_to(tmp_path / "copy"), [*SELECTING, "evaluate.clips=3"]
    project.build("evaluate", *words)
    shutil.rmtree(project.run.checkpoint(3))
    with pytest.raises(RobomillError, match=r"chose step 3, .* with evaluate\.select=false"):
        project.build("export", *words)
    refusal = project.snakemake(*words, "evaluate.clips=2", flags=["-n"], succeeds=False)
    assert "has none at step 3" in refusal.output
