"""A user's own metric, filter and transform, and what happens when their code is edited."""

import re
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from support import datasets
from support.probe import ProbeProject
from support.project import Project

import robomill
from robomill.checkpoint.format import inference_weights
from robomill.config.plugin_sources import PluginSource, source_hash
from robomill.data.transforms.augment import find_transform
from robomill.utils.errors import ConfigError, RobomillError

CODE = """
import numpy as np
from my_limits import LONGEST
from robomill.plugins import EpisodeFilter, Metric

class Short(EpisodeFilter):
    version = 1

    def reason_to_drop(self, episode):
        assert episode.action[0, 0] == 2 * episode.state[0, 0] == episode.id
        return f"{episode.tasks[0]} is slow" if len(episode.action) > LONGEST else None

class Vague(EpisodeFilter):
    version = 1

    def reason_to_drop(self, episode):
        return False

class Largest(Metric):
    version, stream = 1, "actions"

    def measure(self, predicted, recorded):
        return np.abs(predicted - recorded)[:, 1].max()

class Frames(Metric):
    version, stream = 1, "video"

    def measure(self, predicted, recorded):
        assert predicted.shape == recorded.shape and predicted.dtype == np.uint8
        return len(predicted)
"""
TRANSFORMS = """
from robomill.plugins import ImageTransform

class Invert(ImageTransform):
    version = 1

    def __call__(self, video, seeds):
        return 255 - video

class Floats(ImageTransform):
    version = 1

    def __call__(self, video, seeds):
        return video / 255
"""
SHORT = "filter.custom=[my_code.Short]"


def forget_imports():
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # it misses an edit within a second
    for name, text in {"code": CODE, "limits": "LONGEST = 16", "images": TRANSFORMS}.items():
        (tmp_path / f"my_{name}.py").write_text(text)
    yield ProbeProject.start(tmp_path)
    forget_imports()


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    forget_imports()


def test_a_filter_drops_episodes_with_its_reason(own):
    own.build("filter", SHORT)
    episodes = pd.read_parquet(own.latest / "filter/episodes.parquet")
    assert list(episodes.kept) == [True, True, True, False]
    assert episodes.reason[3] == f"my_code.Short: {datasets.TASKS[1]} is slow"
    with pytest.raises(RobomillError, match="gave False for episode 0"):
        own.build("filter", "filter.custom=[my_code.Vague]")


@pytest.mark.slow
def test_a_metric_scores_the_model_and_the_baselines_in_the_robots_units(own):
    keys = ["evaluate.metrics=[my_code.Largest]", "evaluate.clips=99"]
    assert own.plan(*keys).links["train"] == own.plan().links["train"]
    own.build("report", *keys)
    episodes = pd.read_parquet(own.latest / "filter/episodes.parquet")
    (length,), longest = (episodes.frames[episodes.split == side] for side in ("val", "train"))
    middle = (longest.max() - 1) / 2  # the model's normalized 0, in a channel that counts the rows
    errors = np.abs(np.arange(length) - middle)
    scores = own.read("evaluate/metrics.json")["my_code.Largest"]
    assert scores["model"] == pytest.approx(np.mean([errors[n:][:4].max() for n in range(length)]))
    assert "mean_action" in scores
    shares = pd.read_parquet(own.latest / "evaluate/episode_scores.parquet")
    shares = shares[shares.metric == "my_code.Largest"]
    assert dict(zip(shares.maker, shares["mean"], strict=True)) == pytest.approx(scores)
    assert "my_code.Largest" in (own.latest / "report/index.html").read_text()
    with pytest.raises(ConfigError, match="scores video, and the model generates only actions"):
        own.build("preflight", "evaluate.metrics=[my_code.Frames]")


@pytest.mark.slow
def test_a_video_metric_gets_only_the_generated_frames(own):
    world = Project(own.folder)
    world.build(
        "evaluate", "evaluate.metrics=[my_code.Frames]", "model.text=false", "train.steps=0"
    )
    scores = world.read("evaluate/metrics.json")["my_code.Frames"]
    assert (scores["model"], scores["repeat_last"]) == (4, 4)


@pytest.mark.slow
def test_a_transform_changes_what_is_trained_on(own):
    own.build("preflight")
    plain = robomill.training_dataset(*own.overrides()).batch(2)
    invert = "train.augment.custom=[my_images.Invert]"
    inverted = robomill.training_dataset(*own.overrides(invert)).batch(2)
    assert torch.equal(inverted["video"], 255 - plain["video"])
    torch.testing.assert_close(inverted["latents"], -plain["latents"])
    first = own.plan(invert).links["train"]
    edit(own.folder / "my_images.py", "version = 1", "version = 2")
    assert len({first, own.plan(invert).links["train"], own.plan().links["train"]}) == 3
    with pytest.raises(ConfigError, match=r"gave torch\.float32 .* must keep the type"):
        own.build("preflight", "train.augment.custom=[my_images.Floats]")


@pytest.mark.slow
def test_the_training_dataset_gives_the_batch_of_a_step(own):
    with pytest.raises(
        RobomillError, match=r"have not run: .* robomill run model=probe .* --until"
    ):
        robomill.training_dataset(*own.overrides())
    own.build("train", "train.steps=0")
    own.build("train")
    weights = inference_weights(
        (own.latest / "train").resolve().with_name("steps-0") / "checkpoint"
    )
    batch = robomill.training_dataset(*own.overrides()).batch(1)
    guess = batch["state"] @ weights["layer.weight"].T + weights["layer.bias"]
    loss = (guess[:, None] - batch["actions"]).square().mean()
    assert own.figures("loss")[0] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("my_code.py", "> LONGEST", ">= LONGEST"), ("my_limits.py", "16", "14")],
)
def test_an_edit_stops_planning_until_the_user_says_what_it_does(own, file, old, new):
    first = own.build("filter", SHORT).spec.id
    edit(own.folder / file, old, new)
    with pytest.raises(
        ConfigError, match=rf"my_code\.Short was edited since it made {first}"
    ) as stop:
        own.plan(SHORT)
    answer = re.search(r"'(accept_edits=.*)'", str(stop.value))[1]
    assert own.plan(SHORT, answer).links["filter"] == own.plan(SHORT).links["filter"] == first
    edit(own.folder / "my_code.py", "is slow", "is long")
    with pytest.raises(ConfigError, match="was edited"):  # an answer holds for one edit alone
        own.plan(SHORT, answer)
    edit(own.folder / "my_code.py", "version = 1", "version = 2")
    assert own.build("filter", SHORT).spec.id != first
    assert pd.read_parquet(own.latest / "filter/episodes.parquet").kept.sum() == 2


@pytest.mark.slow
def test_a_job_refuses_code_that_was_edited_after_planning(own):
    own.build("stage")
    plan = own.plan(SHORT)
    spec = plan.results.write_spec(plan.specs[plan.links["filter"]])
    edit(own.folder / "my_limits.py", "16", "14")
    job = own.call([sys.executable, "-m", "robomill.steps", str(spec)], succeeds=False)
    assert "my_code.Short was edited after" in job.output


@pytest.mark.slow
def test_an_edit_is_accepted_for_the_experiment_that_a_run_starts_from(own):
    (own.folder / "config/experiment").mkdir()
    recipe = "# @package _global_\ndefaults: [demo, override /model: probe]\n"
    recipe += f"dataset: {{source: {own.data}}}\nfilter: {{custom: [my_code.Short]}}"
    (own.folder / "config/experiment/first.yaml").write_text(recipe)
    own.build("filter", SHORT)
    edit(own.folder / "my_limits.py", "16", "17")
    with pytest.raises(ConfigError, match="was edited") as stop:
        own.plan("init=first")
    own.plan("init=first", re.search(r"'(accept_edits=.*)'", str(stop.value))[1])


@pytest.mark.slow
def test_a_result_without_a_hash_is_watched_from_its_first_plan_on(own, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(PluginSource, "of", lambda plugin: None)
        own.build("filter", SHORT)
    own.plan(SHORT)
    edit(own.folder / "my_limits.py", "16", "14")
    with pytest.raises(ConfigError, match="was edited"):
        own.plan(SHORT)


def test_each_step_that_runs_a_model_knows_its_code(own):
    specs = own.plan("rollouts.environment=support.reach.ReachEnvironment").specs.values()
    steps = {spec.step for spec in specs if "support.probe_config.ProbeConfig" in spec.plugins}
    assert steps == {"train", "evaluate", "rollouts", "export"}


def test_a_base_class_from_a_library_is_not_hashed(own):
    edit(
        own.folder / "my_images.py",
        "class Invert(",
        "from torch import nn\nclass Invert(nn.Module, ",
    )
    assert PluginSource.of(find_transform("my_images.Invert")).modules == ["my_images"]


def test_a_library_counts_no_more_for_being_outside_of_site_packages(own, monkeypatch):
    edit(own.folder / "my_limits.py", "LONGEST", "import my_library\nLONGEST")
    before = source_hash(["my_code"])
    (own.folder / "modules").mkdir()
    (own.folder / "modules/my_library.py").write_text("x = 1")
    monkeypatch.syspath_prepend(own.folder / "modules")
    assert source_hash(["my_code"]) == before


def test_comments_docstrings_and_layout_are_no_edit(own):
    before = source_hash(["my_code"])
    edit(own.folder / "my_limits.py", "LONGEST = 16", '"""Limits."""\n\nLONGEST = (\n16)  # rows')
    assert source_hash(["my_code"]) == before
    edit(own.folder / "my_limits.py", "16", "16.0")
    assert source_hash(["my_code"]) != before
