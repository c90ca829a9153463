"""What pi0.5 is fed, and what is planned and refused before it trains."""

import json
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import datasets
from support.errands import TASK
from support.project import CHECKOUT, blueprint_of
from support.speaking import LOOP, Speaking

from robomill.config.compose import compose_experiment
from robomill.config.language import Kind
from robomill.data.dataset import WindowDataset
from robomill.data.inputs import PreparedInputs
from robomill.data.language.fast import Fast
from robomill.data.language.prompt_builder import PromptBuilder
from robomill.data.sampler import SampleIndex
from robomill.evaluation.episode_scores import EpisodeScores
from robomill.evaluation.eval_set import SubtaskPrediction, subtask_figures
from robomill.utils.errors import ConfigError, RobomillError


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Speaking.start(tmp_path_factory.mktemp("errands"), episodes=4)


def batch_of(job, blueprint):
    samples = WindowDataset(PreparedInputs.of(job), blueprint, "train")
    draws = [SampleIndex(seed % len(samples.windows), seed) for seed in range(600)]
    return samples, draws, samples.batch(draws)


def test_the_recipe_has_its_settings():
    config = compose_experiment(["experiment=robocasa_pi05"]).experiment
    train, model = config.train, config.model
    assert (config.layout.readers, train.batch_size, config.window.action_steps) == (8, 8 * 36, 30)
    assert (train.lr, train.lr * train.schedule.floor) == pytest.approx((5e-5, 5e-6))
    assert (train.schedule.warmup, train.schedule.length, train.steps) == (1000, 5000, 5000)
    assert (model.losses.flow, model.head_lr_scale, model.insulate) == (5, 5, True)


def test_a_sample_has_the_annotation_of_its_frame_and_the_codes_of_its_actions(project):
    job = project.build("preflight")
    blueprint = blueprint_of(job)
    samples, draws, batch = batch_of(job, blueprint)
    language, branches = samples.language, Counter()
    prompt_builder = PromptBuilder(blueprint.samples, job.input("tokenizer"))
    for row, draw in enumerate(draws):
        own = {key: values[row, None] for key, values in batch.items()}
        branch, (tokens, kinds) = samples.wording(draw, own)["branch"], own_tokens(own)
        branches[branch] += 1
        subtask = language.subtask(*samples.windows[draw.window])
        assert own["acts"] == (branch == "execution") == (Kind.CODE in kinds)
        if branch == "subtask":
            padded = prompt_builder.asking(own, [{"task": TASK}], branch)
            asked = padded["tokens"][padded["kinds"] != Kind.PADDING]
            assert torch.equal(tokens[: len(asked)], asked) and kinds[len(asked)] == Kind.TARGET
            assert language.vocabulary.decode(tokens[kinds == Kind.TARGET].tolist()) == subtask
        if branch == "execution":
            asked = prompt_builder.acting(own, [{"task": TASK, "subtask": subtask}])
            real = asked["tokens"][asked["kinds"] != Kind.PADDING]
            assert torch.equal(tokens[kinds == Kind.PROMPT], real)
            assert asked["tokens"].shape[1] % 32 == 0
            codes = (1023 - tokens[kinds == Kind.CODE]).tolist()
            decoded = Fast(blueprint.action_codes).decode([codes], 8, 2)
            assert np.sqrt(np.mean((decoded - own["actions"].numpy()) ** 2)) <= 0.05
    foreseen = project.read("preflight/preflight.json")["branches"]
    assert {name: branches[name] / 600 for name in foreseen} == pytest.approx(foreseen, abs=0.05)
    assert set(branches) == {"subtask", "execution", "memory", "vqa"}


def own_tokens(batch):
    return batch["tokens"][0], batch["kinds"][0]


def test_codes_that_find_no_room_widen_the_batch(project):
    job = project.build("preflight")
    blueprint = blueprint_of(job)
    language = blueprint.samples.language
    language = replace(language, recipe=None, codes=replace(language.codes, length=1))
    tight, whole = (
        batch_of(job, replace(blueprint, samples=replace(blueprint.samples, language=own)))[2]
        for own in (replace(language, length=30), language)
    )
    width = tight["tokens"].shape[1]
    assert width > 31
    assert torch.equal(tight["tokens"], whole["tokens"][:, :width])
    assert (whole["kinds"][:, width:] == Kind.PADDING).all()


def test_a_run_that_an_earlier_release_trained_on_cut_chunks_is_refused(project, tmp_path):
    own = f"results={tmp_path}"
    plan = project.plan(own)
    log = plan.results.folder(plan.links["train"]).parent / "metrics.jsonl"
    log.parent.mkdir(parents=True)
    log.write_text('{"step": 1, "fast_cut": 0.0}\n')
    assert project.plan(own).links == plan.links
    log.write_text('{"step": 1, "fast_cut": 0.25}\n')
    with pytest.raises(ConfigError, match=r"language\.fast\.length"):
        project.plan(own)
    assert project.plan(own, "language.fast.length=300").links["train"] != plan.links["train"]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("language.length=30", r"language.length=30, and a text of episode \d can take"),
        ("language.fast.skip=800", "action codes would have the ids -"),
        ("language.fast.length=2", "language.fast.length=2"),
        ("train.cuda_graph=true", "counted on the host"),
        ("codec.kind=linear", "needs codec.kind=pixels"),
        ("frames.width=60", "the same multiple of model.vision.patch=12"),
        ("window.frames=2", "needs window.frames=1"),
        ("train.text_dropout=0.1", "need a model with text embeddings"),
        ("language.recipe=null language.fast=null", "would stay at its random start"),
        ("language.fast=null model.losses.fast=2", "model.losses.fast=2 needs language.fast"),
        ("language.recipe=", "language.recipe is empty"),
        ("language.fast.max_error=0.001", "over language.fast.max_error=0.001"),
        ("validation.sets.a.prompt=", "validation.sets.a.prompt is empty"),
        (f"validation.sets.a.prompt={'q' * 65}", "a.prompt has 65 tokens, over language.length=64"),
        (f"{LOOP[0]} rollouts.task={'q' * 65}", "rollouts.task has 65 tokens"),
        ("language=null", "such a model needs them"),
        ("filter.exclude=[4]", "filter.exclude"),
    ],
)
def test_what_cannot_work_stops_before_training(project, change, complaint):
    with pytest.raises(RobomillError, match=complaint):
        project.build("preflight", *change.split())


def test_a_recipe_that_the_annotations_cannot_fill_is_refused(tmp_path):
    project = Speaking.start(tmp_path, episodes=0)
    root = datasets.write_v2(tmp_path / "other", images=True)
    datasets.add_language(root, {0: [datasets.entry("plan", "wait", timestamp=0)]})
    with pytest.raises(ConfigError, match="would act by the branch execution, and no training"):
        project.build(
            "preflight", f"dataset.source={root}", "filter.require=[]", "actions.mode=absolute"
        )


def test_branches_that_open_alike_get_a_warning(project, tmp_path, capsys):
    text = (CHECKOUT / "config/prompts/subtask_memory_vqa.yaml").read_text()
    last = '"Completed subtask: ${completed_subtask}"'
    (tmp_path / "a.yaml").write_text(
        text.replace(last, f"{last}\n        if_present: completed_subtask")
    )
    project.build("preflight", f"language.recipe={tmp_path / 'a.yaml'}")
    assert "the branches memory and subtask can open with the same" in capsys.readouterr().out


@pytest.mark.parametrize("route", ["", "\n    route: vqa"])
def test_a_branch_far_below_its_weight_gets_a_warning(project, tmp_path, capsys, route):
    root = datasets.write_v2(tmp_path / "data", lengths=[60, 60], images=True)
    question = [
        datasets.entry("vqa", "Well?", role, row=3, camera=datasets.CAMERA)
        for role in ("user", "assistant")
    ]
    entries = [datasets.entry("subtask", "wait", timestamp=0), *question]
    datasets.add_language(root, dict.fromkeys([0, 1], entries))
    text = (CHECKOUT / "config/prompts/subtask_memory_vqa.yaml").read_text()
    (tmp_path / "a.yaml").write_text(text.replace("  vqa:", f"  vqa:{route}"))
    keys = [f"dataset.source={root}", "actions.mode=absolute", "language.fast=null"]
    project.build("preflight", *keys, f"language.recipe={tmp_path / 'a.yaml'}")
    said = capsys.readouterr().out
    assert "the branch memory applies to no training frame" in said
    assert ("the branch vqa gets 0.29% of the samples" in said) == (not route)


def test_a_trial_on_a_source_without_annotations_goes_without(project, tmp_path):
    plan = project.plan(f"dataset.source={datasets.write_v2(tmp_path, images=True)}")
    assert plan.specs[plan.links["train"]].config["samples"]["language"]["recipe"] is None
    assert [re.split("[:=]", note)[0] for note in plan.notes[1:]] == [
        "This trial has 1 of model.views",
        "language.recipe",
        "filter.require",
    ]


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        ("language.recipe=subtask", set()),
        ("language.fast.skip=8", set()),
        ("model.insulate=false", set()),
        ("language.fast.scale=20", {"action_tokenizer"}),
        ("window.chunk=4", {"normalizer", "action_tokenizer"}),
        ("filter.exclude=[1]", {"filter", "normalizer", "action_tokenizer"}),
    ],
)
def test_a_knob_redoes_training_and_just_the_data_that_it_shapes(project, change, steps):
    before, after = project.plan(), project.plan(change)
    assert not {"codec", "text_embeddings"} & {spec.step for spec in before.specs.values()}
    redone = {spec.step for artifact, spec in after.specs.items() if artifact not in before.specs}
    assert redone == steps | {"preflight", "train", "evaluate", "export", "report"}


def test_another_limit_on_the_error_redoes_no_work(project):
    before, after = project.plan().links, project.plan("language.fast.max_error=0.2").links
    assert [step for step in before if before[step] != after[step]] == ["preflight"]


def test_a_published_action_tokenizer_reaches_the_model(project, tmp_path):
    fitted = blueprint_of(project.build("preflight")).action_codes
    (tmp_path / "tokenizer.json").write_text(fitted.merges)
    settings = {"scale": 7, "vocab_size": 512, "min_token": -60}
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    job = project.build("preflight", f"language.fast.published.source={tmp_path}")
    codes = blueprint_of(job).action_codes
    assert (codes.scale, codes.vocabulary, codes.lowest) == (7, 512, -60)


def test_a_recipe_counts_by_its_content(project):
    by_path = project.plan(f"language.recipe={CHECKOUT}/config/prompts/subtask_memory_vqa.yaml")
    assert by_path.links == project.plan().links


def test_subtasks_are_scored_beside_the_commonest_of_training():
    cases = [("a", "x", " x"), ("a", "x", "X"), ("a", "y", "y"), ("new", "y", ""), ("a", None, "")]
    training = [("a", "x"), ("b", "y"), ("b", "y")]
    namings = [SubtaskPrediction(place // 2, 0, *case) for place, case in enumerate(cases)]
    assert subtask_figures(namings, training, by_episode := EpisodeScores()) == {
        "subtask_frames": 4,
        "subtask_accuracy": {"model": 0.5, "commonest_subtask": 0.75},
    }
    assert [(row["episode"], row["maker"], row["mean"]) for row in by_episode.rows()] == [
        (0, "commonest_subtask", 1),
        (0, "model", 0.5),
        (1, "commonest_subtask", 0.5),
        (1, "model", 0.5),
    ]
