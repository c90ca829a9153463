"""What makes a report fit to forward: its top, its intervals, its marks, and no credentials."""

import html
import json
import math
import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import datasets

from robomill.artifacts.job import Job
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.registry import find_step
from robomill.config.base import declared_keys
from robomill.config.compose import compose_experiment
from robomill.config.experiment import Experiment
from robomill.evaluation.labels import channel_colours
from robomill.pipeline.sweeps import plan_command
from robomill.report.checkpoints import checkpoint_table
from robomill.report.intervals import Resampled, read_resampled, resampled_means
from robomill.report.pages import render
from robomill.report.request import experiment_request
from robomill.report.scores import TOO_FEW, ScoreTable
from robomill.utils.credentials import shown_value, without_credentials


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.split("<body>")[-1])).split())


# Credentials


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("dataset.source", "s3://id:hunter/2@bucket/data", "s3://***@bucket/data"),
        ("rollouts.options.url", "https://hunter2@host/a@b", "https://***@host/a@b"),
        ("rollouts.options.url", "ws://me:hun@ter2@host:80", "ws://***@host:80"),
        ("rollouts.options.url", "https://host/a?X-Amz-Signature=hunter2", "https://host/a?***"),
        ("rollouts.options.api_key", "hunter2", "***"),
        ("rollouts.options.headers.X-Lab", "hunter2", "***"),
        ("rollouts.options", "{id:Lift,authToken:'hun,ter2',n:1}", "{id:Lift,authToken:***"),
        ("rollouts.options", '{"Password": "hunter2"}', '{"Password":***'),
        ("resources.env.ANY_NAME", "hunter2", "***"),
        ("resources.env", "{ANY_NAME:hunter2}", "***"),
        ("resources", "{gpus:2,env:{A:hunter2}}", "{gpus:2,env:***"),
        ("init.overrides", "seed=1 resources.env.A=hunter2", "seed=1 resources.env.A=***"),
        ("model.note", f"use hf_{'a1' * 17} here", "use *** here"),
    ],
)
def test_credentials_are_hidden(key, value, shown):
    assert shown_value(key, value) == shown
    assert without_credentials(f"'{key}={shown}'") == f"'{key}={shown}'"


def test_ordinary_keys_and_addresses_are_left_alone():
    hidden = {key.name for key in declared_keys(Experiment) if shown_value(key.name, "1") != "1"}
    assert hidden == {"resources.env"}
    for value in ["hf://lab/arm@v2", "hf://gpt2@main", "demo://pusht/8", "a@b:c", "which one?"]:
        assert shown_value("rollouts.options.image_key", value) == value


# The top of the page


def test_changed_keys_say_where_they_were_set_and_resolve_no_variable(monkeypatch):
    monkeypatch.setenv("LAB_PLACE", "hunter2")
    recipe = Path("config/experiment/mine.yaml")
    recipe.parent.mkdir(parents=True)
    recipe.write_text(
        "defaults: [override /model: wan]\nsize: tiny\nseed: 3\n"
        "dataset: {source: '${oc.env:LAB_PLACE}'}\ntrain: {lr: 0.5}\nsite: {account: lab}\n"
    )
    composed = compose_experiment(["experiment=mine", "seed=1", "seed=2", "results=elsewhere"])
    request = experiment_request(composed.with_values({"model.views": 2}))
    assert request.command == "robomill run experiment=mine seed=1 seed=2"
    assert {own.key: (own.value, own.origin) for own in request.keys} == {
        "seed": ("2", "command"),
        "dataset.source": ("${oc.env:LAB_PLACE}", "recipe"),
        "train.lr": ("0.5", "recipe"),
        "model.views": ("2", "dataset"),
    }


def test_a_sweep_has_its_command_as_typed(project):
    datasets.write_v2(project.data)
    plan = plan_command(project.overrides("model.text=false", "seed=range(2)"))
    config = plan.specs[plan.links["comparison"]].config
    assert config["request"]["command"].endswith(" 'seed=range(2)'")
    assert {"key": "seed", "value": "0 | 1", "origin": "command"} in config["request"]["keys"]
    assert config["sources"] == [str(project.data)]


def test_the_page_follows_from_its_spec_and_its_command_asks_for_it(original, tmp_path):
    plan = original.plan(
        "resources.env.A=hunter2", "resources={env:{B:hunter2}}", "wandb.entity=<b>it's</b>"
    )
    spec = plan.specs[plan.links["report"]]
    assert spec.id == original.plan().links["report"]
    assert "hunter2" not in json.dumps(spec.config)
    for out in (tmp_path / "a", tmp_path / "b"):
        out.mkdir()
        find_step("report").run(Job(out / "spec.json", spec, plan.results, out))
    page = (tmp_path / "a/index.html").read_text()
    assert page == (tmp_path / "b/index.html").read_text()
    assert "<b>it" not in page

    command = shlex.split(html.unescape(re.search('class="command">([^<]*)', page)[1]))
    assert command[:2] == ["robomill", "run"] and "wandb.entity=<b>it's</b>" in command
    assert [word for word in command if "env" in word.partition("/")[0]] == ["resources={env:***"]
    command.remove("resources={env:***")
    assert plan_command([*command[2:], f"results={original.results}"]).links["report"] == spec.id
    ended = read_manifest(original.latest / "train").finished
    top = words(page.partition("<nav")[0])
    assert f"ended on {ended[:10]} {ended[11:16]} UTC" in top
    assert "a world model" in top and "3 episodes for training, 1 held out" in top
    assert re.findall('<a href="#([^"]*)', page) == ["scores", "checkpoints", "training", "data"]
    assert TOO_FEW in page and 'class="interval"' not in page


def test_no_text_of_a_page_keeps_an_address_credentials():
    played = {"environment": "ws://me:hunter2@host", "step": 1, "selection": [], "videos": []}
    played |= dict.fromkeys(["success", "successes", "episodes", "first_seed", "max_steps"], 1)
    played |= {"execute": 1, "interval": [0, 1], "means": {}}
    page = render("rollouts.html", rollouts=played, trials=[])
    assert "Closed loop: ws://***@host" in page


# Intervals and marks


def table_of(folder, metric, by_maker, count=10):
    """`by_maker` has each episode's mean."""
    rows = [
        {"set": "val", "episode": n, "metric": metric, "maker": maker, "mean": v, "count": count}
        for maker, means in by_maker.items()
        for n, v in enumerate(map(float, means))
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / "episode_scores.parquet")
    scores = {maker: np.mean(means) for maker, means in by_maker.items()}
    if metric == "pixel_mse":
        metric, scores = "psnr", {m: -10 * math.log10(v) if v else None for m, v in scores.items()}
    return ScoreTable({metric: scores}, read_resampled(folder)["val"])


@pytest.mark.parametrize("episodes", [5, 20])
def test_intervals_cover_the_true_score(episodes):
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        values = resampled_means(random.normal(size=episodes), random.integers(8, 16, episodes))
        low, high = Resampled(values, episodes).interval
        covered.append(low <= 0 <= high)
    assert 0.89 <= np.mean(covered) <= 0.99


@pytest.mark.parametrize("channels", [3, 8, 32])
def test_no_two_channels_share_a_color(channels):
    assert len(set(channel_colours(channels))) == channels


def test_episodes_weigh_by_their_frames():
    values = resampled_means(np.array([0.0, 1.0]), np.array([1, 3]))
    assert set(values) == {0, 0.75, 1}


def test_more_clips_of_the_same_episodes_narrow_no_interval(tmp_path):
    few, many = (table_of(tmp_path, "ssim", {"model": range(6)}, count) for count in (1, 500))
    low, high = few.columns["ssim"]["model"].interval
    assert low < 2.5 < high and many.columns["ssim"]["model"].interval == pytest.approx((low, high))
    table = table_of(tmp_path, "ssim", {"model": range(4)}, count=500)
    assert (table.columns["ssim"]["model"].interval, table.doubts) == (None, [TOO_FEW])


def test_a_lead_is_judged_episode_by_episode(tmp_path):
    errors = np.arange(1.0, 9)
    rivals = {"hold_still": errors + 0.1, "mean_action": errors + 0.1 + np.tile([1, -1], 4)}
    table = table_of(tmp_path, "actions_mse", {"model": errors} | rivals)
    assert table.leads("actions_mse")["hold_still"].interval == pytest.approx((0.1, 0.1))
    (doubt,) = table.doubts
    assert "lead over “The mean action of training” may be chance" in doubt


def test_a_baseline_can_be_best_but_not_the_codec_nor_a_metric_without_a_direction(tmp_path):
    errors = {"model": [0.1] * 5, "repeat_last": [0, 0, 0, 0, 0.05], "codec": [0] * 5}
    cells = table_of(tmp_path, "pixel_mse", errors).columns["psnr"]
    assert [maker for maker, cell in cells.items() if cell.is_best] == ["repeat_last"]
    assert cells["model"].interval == pytest.approx((10, 10))
    assert cells["repeat_last"].interval[1] == cells["codec"].interval[0] == math.inf
    own = table_of(tmp_path, "my.Metric", errors).columns["my.Metric"]
    assert not any(cell.is_best for cell in own.values())


def test_checkpoints_have_their_own_metrics_and_each_column_its_best():
    records = [{"step": n, "loss": 1 / n, "val_loss": abs(n - 3.5)} for n in range(1, 7)]
    selection = [{"step": 2, "actions_mse": 0.1}, {"step": 6, "actions_mse": 0.2}]
    played = [
        {"step": step, "success": rate, "interval": [0, 1], "means": {"best_reward": 1}}
        for step, rate in {2: 0.25, 6: 0.5}.items()
    ]
    table = checkpoint_table([4, 6], records, {"selection": selection}, {"selection": played})
    assert table.steps == [2, 4, 6]
    assert {
        column.metric.title: [step for step, cell in column.cells.items() if cell.is_best]
        for column in table.columns
    } == {
        "Training loss": [],
        "Held-out loss": [4],
        "Squared error of normalized actions": [2],
        "Success": [6],
        "Mean best reward": [],
    }
    assert table.columns[3].cells[2] == (0.25, (0, 1), False)
