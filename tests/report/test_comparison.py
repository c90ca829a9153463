"""The comparison of a sweep's members: what is ranked, and what must not be."""

import html
import math
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import datasets
from support.comparing import Untrained, compare, member
from support.corners import CORNERS, GOALS

from robomill.artifacts.run import Progress
from robomill.cli.run import _print_means
from robomill.evaluation.labels import overfitting, shortfalls
from robomill.report.curves import nth_pen, sweep_charts
from robomill.report.experiment import TrainedModel
from robomill.report.intervals import Resampled, resampled_means
from robomill.report.leaderboard import Leaderboard, settings_of, tables_of
from robomill.report.pages import PAGE, render
from robomill.report.sweep_results import (
    CLIPS,
    DATA,
    EPISODES,
    LATENTS,
    OBJECTIVE,
    PICTURES,
    QUESTION,
    UNITS,
    WINDOWS,
    MemberResults,
    Score,
    ScoreSheet,
    differences,
    loss_terms,
    read_member,
)
from robomill.utils.files import read_json

ALIKE = {"frames": 16}
POLICY = ["model=flashwam", "model.expert.width=24", "model.expert.ffn_width=32"]


def made_up(scores, films=(), **keys):
    sheet = ScoreSheet(scores, {scene: Path(scene) for scene in films})
    progress = Progress(step=0, steps_per_epoch=1, parameters=1)
    return MemberResults(str(keys), keys, progress, [], {"evaluate/val": sheet}, "0" * 12)


def table_of(metric, *values):
    scores = [{} if value is None else {metric: Score(value, ALIKE)} for value in values]
    return Leaderboard("evaluate/val", [made_up(own, lr=str(n)) for n, own in enumerate(scores)])


def page_of(members):
    facts = {"tables": tables_of(members), "settings": settings_of(members), "curves": []}
    facts |= {"request": None, "sources": [], "models": [TrainedModel("x", None, "2026", None)]}
    return render("comparison.html", experiment="x", members=members, **facts)


def words(members):
    page = page_of(members)
    return " ".join(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2]).split())


# Ranking


@pytest.mark.parametrize(
    ("metric", "values", "best"),
    [
        ("psnr", [20, 30, 25], [1]),
        ("lpips", [0.2, 0.3, 0.25], [0]),
        ("actions_mse", [None, 0.3, 0.0], [2]),
        ("psnr", [20, math.inf], [1]),
        ("psnr", [30.001, 30.002, 25], [0, 1]),
        ("psnr", [30.001, 30.002], []),
        ("psnr", [30, None], []),
    ],
)
def test_the_best_is_the_best_figure_that_shows(metric, values, best):
    assert table_of(metric, *values).columns[metric].best == best


def test_a_report_warns_of_a_control_that_does_as_well_and_of_a_rising_loss():
    scores = {
        "psnr": {"model": None, "repeat_last": 30, "codec": None},
        "ssim": {"model": 0.85, "repeat_last": 0.87},
        "actions_mse": {"model": 0.2, "hold_still": 0.3, "mean_action": 0.1},
    }
    assert [line.partition("beat ")[2] for line in shortfalls(scores)] == [
        "“Repeat the last given frame”.",
        "“The mean action of training”.",
    ]
    records = [{"step": n, "val_loss": loss} for n, loss in enumerate([0.3, 0.1, 0.105, 0.12])]
    assert overfitting(records[:3]) == overfitting([]) == []
    assert "lowest at step 1, and has risen from 0.1 to 0.12" in overfitting(records)[0]


def test_seeds_are_averaged_for_each_setting():
    values = {"a": [20, 22, 27], "b": [23, 24, 25], "c": [40, None, 40], "d": [1, 1, 1]}
    members = [
        made_up({"psnr": Score(v, ALIKE)} if (v := values[lr][seed]) else {}, seed=str(seed), lr=lr)
        for seed, lr in product(range(3), values)
    ]
    means = Leaderboard("evaluate/val", members).means["psnr"]
    assert (means.best, means.spreads_overlap) == ([1], True)
    page = words(members)
    assert (
        "a 3 23.00 ± 3.61 20.00 to 27.00 b 3 24.00 ± 1.00 23.00 to 25.00 "
        "c 3 — d 3 1.00 ± 0.00 1.00 to 1.00"
    ) in page
    assert "may lead by chance" in page
    clear = [own for own in members if own.keys["lr"] != "a"]
    assert "may lead by chance" not in words(clear)
    assert not table_of("psnr", 1, 2).means


def test_a_lucky_seed_is_not_the_best_and_does_not_beat_a_baseline():
    values = {"lucky": [10, 40], "steady": [27, 29]}
    members = [
        made_up({"psnr": Score(values[lr][n], ALIKE, {"repeat_last": 30})}, lr=lr, seed=str(n))
        for lr, n in product(values, range(2))
    ]
    table = Leaderboard("evaluate/val", members)
    assert (table.means["psnr"].best, table.columns["psnr"].best) == ([1], [])
    assert "no mean over the seeds beats “Repeat the last given frame”" in words(members)
    assert "lucky 1 40.00" in words(members).partition("Each run")[2]
    cautions = [
        "The best psnr may lead by chance. Its spread or 95% interval overlaps another's.",
        "No mean of psnr beats “Repeat the last given frame”.",
    ]
    shared = {"score": "evaluate/val/psnr", "seeds": 2, "group": 1, "cautions": cautions}
    assert list(table.mean_records()) == [
        shared | {"lr": lr, "mean": mean, "std": pytest.approx(std), "best": lr == "steady"} | ends
        for lr, mean, std, ends in [
            ("lucky", 25, 15 * math.sqrt(2), {"min": 10, "max": 40}),
            ("steady", 28, math.sqrt(2), {"min": 27, "max": 29}),
        ]
    ]


def test_a_split_that_is_tied_to_the_seed_is_named_and_the_means_still_compare():
    members = [
        made_up({"psnr": Score(lr + seed, {"the split": seed})}, lr=str(lr), seed=str(seed))
        for lr, seed in product([10, 20], [0, 1])
    ]
    assert Leaderboard("evaluate/val", members).means["psnr"].best == [1]
    assert "The seed also changes the split" in words(members)
    assert "No best is marked" not in words(members)


def test_seeds_that_agree_do_not_hide_that_intervals_overlap():
    members = [
        made_up({"psnr": Score(value, ALIKE, interval=(value - 5, value + 5))}, seed=seed, lr=lr)
        for seed, (lr, value) in product("01", {"a": 30, "b": 29}.items())
    ]
    assert "Its 95% interval overlaps" in words(members)


def test_an_exact_prediction_has_a_mean_and_no_spread():
    values = enumerate([math.inf, 30])
    members = [made_up({"psnr": Score(v, ALIKE)}, seed=str(seed)) for seed, v in values]
    assert "2 ∞ 30.00 to ∞ Each run" in words(members)


def test_unlike_members_have_no_best_among_their_means_either():
    members = [
        made_up({"psnr": Score(size + seed, {"frames": size})}, size=str(size), seed=str(seed))
        for size, seed in product([16, 32], [0, 1])
    ]
    table = Leaderboard("evaluate/val", members)
    assert table.columns["psnr"].best == table.means["psnr"].best == []
    assert "The members differ in frames." in words(members) and "33.00 [2]" in words(members)


def test_a_baseline_is_a_row_if_all_share_it_and_is_named_if_none_beats_it():
    members = [
        made_up({"psnr": Score(v, ALIKE, {"repeat_last": 30, "shuffled_actions": v - 1})}, lr="1")
        for v in (20, 25)
    ]
    column = Leaderboard("evaluate/val", members).columns["psnr"]
    assert (column.shared, column.own) == ({"repeat_last": "30.00"}, ["shuffled_actions"])
    assert "no member beats “Repeat the last given frame”" in words(members)
    members.append(made_up({"psnr": Score(31, ALIKE, {"repeat_last": 30})}, lr="2"))
    assert "no member beats" not in words(members)


def test_a_baseline_that_wins_is_marked_and_so_is_the_best_member():
    def marked(*values):
        baselines = {"repeat_last": 30, "codec": 40}
        page = page_of([made_up({"psnr": Score(v, ALIKE, baselines)}, lr=str(v)) for v in values])
        return re.findall(r'<td class="number (best|leader)">([\d.]+)', page)

    assert marked(20, 25) == [("leader", "25.00"), ("best", "30.00")]
    assert marked(20, 35) == [("best", "35.00")]


@pytest.mark.parametrize("seeds", [[{}], [{"seed": "0"}, {"seed": "1"}]])
def test_members_are_compared_episode_by_episode(seeds):
    def page(gains):
        members, episodes = [], np.arange(20.0, 28)
        for seed, (lr, means) in product(seeds, {"a": episodes, "b": episodes + gains}.items()):
            own = Resampled(resampled_means(means, np.ones(8)), 8)
            score = Score(means.mean(), ALIKE, interval=own.interval, resampled=own)
            members.append(made_up({"psnr": score}, lr=lr, **seed))
        return words(members)

    assert "by chance" not in page(0.1)  # though the two intervals are nearly the same
    assert "The 95% interval of its lead" in page(0.1 + np.tile([1, -1], 4))
    assert "too few for an interval" not in page(0.1)
    assert "too few for an interval" in words([made_up({"psnr": Score(1, ALIKE)}, lr="1")])


@pytest.mark.slow
def test_a_member_is_listed_with_the_hash_that_other_commands_take(sweep):
    ids = member(sweep)
    page = (compare(sweep, [({"lr": lr}, ids) for lr in "12"]) / PAGE).read_text()
    runs = re.findall(r"<td><code>([0-9a-f]{12})</code></td>", page)
    assert len(runs) == 2 and f"-{runs[0]}/steps-" in ids["train"]


@pytest.mark.slow
def test_swept_credentials_are_hidden_and_their_members_stay_apart(sweep):
    ids = member(sweep)
    swept = product(["https://me:hunter2@host/a", "https://me:hunter3@host/a"], "01")
    members = [({"rollouts.options.url": url, "seed": seed}, ids) for url, seed in swept]
    folder = compare(sweep, members)
    page = (folder / PAGE).read_text()
    assert "hunter" not in page and "https://***@host/a (2),seed=1" in page
    assert set(pd.read_parquet(folder / "means.parquet").seeds) == {2}


def test_a_member_that_did_not_film_the_common_scene_shows_its_own():
    members = [made_up({}, films, lr="1") for films in (["x"], ["a", "b"], ["b", "a"], [])]
    ((scene, films),) = Leaderboard("evaluate/val", members).scenes()
    assert (scene, [own for _, own, _ in films]) == ("a", ["x", "a", "a"])
    for count, scenes in [(2, 3), (24, 1), (30, 1)]:
        table = Leaderboard("evaluate/val", [made_up({}, "abcd", lr="1")] * count)
        assert [len(films) for _, films in table.scenes()] == [count] * scenes


def test_curves_are_overlaid_with_a_pen_for_each_of_24_members():
    pens = list(map(nth_pen, range(24)))
    record = {"step": 1, "loss": 0.0, "val/psnr": 9, "val/psnr/0": 9}
    charts = sweep_charts([[record]] * 23 + [[]], pens)
    assert len(set(pens)) == 24
    assert {title: len(figure.axes[0].lines) for title, figure in charts} == {
        "Training loss": 23,
        "val: PSNR, dB": 23,
    }


# Real members


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    project = Untrained(tmp_path_factory.mktemp("sweep"))
    datasets.write_v2(project.data)
    return project


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared", "change", "of_score", "of_loss"),
    [
        ([], "seed=1", [], []),
        ([], "model.width=32", [], []),
        ([], "model=cosmos_2b", [WINDOWS, QUESTION], [WINDOWS, CLIPS, UNITS, LATENTS, OBJECTIVE]),
        ([], "model.flow.shift=1", [], [OBJECTIVE]),
        ([], "codec.linear.channels=4", [], [LATENTS]),
        ([], "frames.height=32", [PICTURES], [PICTURES, LATENTS]),
        ([], "split.val_fraction=0.5", [EPISODES], [EPISODES, UNITS, LATENTS]),
        ([], "dataset.flip=vertical", [DATA, PICTURES], [DATA, PICTURES, LATENTS]),
        (POLICY, "normalizer.mode=z_score", [UNITS], [UNITS]),
        (POLICY, "frames.height=32", [], [PICTURES, LATENTS]),
    ],
)
def test_what_differs_between_two_members_is_named(sweep, shared, change, of_score, of_loss):
    folders = [
        {step: sweep.results / own for step, own in member(sweep, *shared, *more).items()}
        for more in ([], [change])
    ]
    table = Leaderboard("evaluate/val", [read_member("", {}, own) for own in folders])
    assert table.columns["actions_mse" if shared else "psnr"].differences == of_score
    assert differences([loss_terms(own["train"], own["filter"]) for own in folders]) == of_loss


@pytest.mark.slow
def test_losses_over_other_windows_are_not_ranked(sweep):
    """The key is in no id, so a member that was trained earlier may have had another value."""
    pair = [member(sweep), member(sweep, "seed=3", "validation.loss_samples=2")]
    terms = [
        loss_terms(*(sweep.results / ids[step] for step in ("train", "filter"))) for ids in pair
    ]
    assert differences(terms) == [CLIPS]


def test_the_table_has_each_members_keys_and_scores(sweep):
    changes = [[], ["frames.height=32"], POLICY]
    members = [({"kind": f"0{n}"}, member(sweep, *own)) for n, own in enumerate(changes)]
    folder = compare(sweep, members)
    rows = pd.read_parquet(folder / "scores.parquet")
    found = [read_json(sweep.results / ids["evaluate"] / "metrics.json") for _, ids in members]
    assert (list(rows.kind), list(rows.step)) == (["00", "01", "02"], [0, 0, 0])
    for maker, column in {"model": "", "repeat_last": "/repeat_last"}.items():
        assert list(rows[f"evaluate/val/psnr{column}"][:2]) == [f["psnr"][maker] for f in found[:2]]
    assert list(rows["evaluate/val/psnr/group"][:2]) == [1, 2]
    assert list(rows["evaluate/val/actions_mse"].isna()) == [True, True, False]
    assert not (folder / "means.parquet").exists()
    page = (folder / "index.html").read_text()
    assert "No best is marked for PSNR" in page
    lowest = min(found[2]["actions_mse"].values())  # only the policy has this column
    assert re.findall(r' (?:best|leader)">([\d.]+)', page) == [f"{lowest:.4g}"]


@pytest.mark.slow
def test_a_suites_groups_and_tasks_are_averaged_over_seeds(sweep, monkeypatch):
    def policy_of(*_):
        """Solves each task on as many of its 2 episodes as `solved` says, and else stands still."""
        return lambda episodes, _: np.stack([chunk(own) for own in episodes])

    def chunk(episode):
        error = np.array(GOALS[episode.task]) - episode.views[0].state
        return np.tile([*error, 0], (4, 1)) * (episode.seed % 2 < solved.get(episode.task, 0))

    monkeypatch.setattr("robomill.evaluation.rollouts.model_policy", policy_of)
    near, far, away = GOALS
    keys = [*POLICY, "model.text=true", f"rollouts.environment={CORNERS}", "rollouts.episodes=2"]
    keys += ["rollouts.execute=1", "rollouts.max_steps=25", "rollouts.videos=1"]
    members, solved = [], {}
    for seed, learned in enumerate([{near: 2, far: 1}, {far: 2, away: 1}]):
        solved |= learned
        members.append(({"seed": str(seed)}, member(sweep, *keys, f"seed={seed}")))
    folder = compare(sweep, members)
    means = pd.read_parquet(folder / "means.parquet").set_index("score")
    expected = {
        "group_mean": [0.375, 0.75],
        "success": [3 / 6, 5 / 6],
        "groups/easy": [0.75, 1],
        "groups/<u>hard</u>": [0, 0.5],
        f"tasks/{far}": [0.5, 1],
    }
    runs = pd.read_parquet(folder / "scores.parquet")
    assert means.index[0] == "rollouts/group_mean"
    for name, rates in expected.items():
        assert list(runs[f"rollouts/{name}"]) == rates
        found = means.loc[f"rollouts/{name}", ["seeds", "mean", "std", "min", "max"]]
        assert list(found) == pytest.approx([2, np.mean(rates), np.std(rates, ddof=1), *rates])
    page = (folder / "index.html").read_text()
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())
    assert "2 56.2% ± 26.5% 37.5% to 75.0%" in text
    assert f"{far} 75.0% ± 35.4% 50.0% to 100.0%" in text
    assert "<u>hard</u> 25.0% ± 35.4%" in text

    fewer = member(sweep, *keys, "rollouts.tasks=[easy]", "rollouts.episodes=3")
    page = (compare(sweep, [({"n": "3"}, members[0][1]), ({"n": "2"}, fewer)]) / PAGE).read_text()
    assert "The members differ in the episodes that were played." in page


def test_the_terminal_has_the_means_and_what_flatters_them(sweep, capsys):
    pair = [
        ({"seed": seed}, member(sweep, f"seed={seed}", "split.val_fraction=0")) for seed in "01"
    ]
    folder = compare(sweep, pair)
    psnr = pd.read_parquet(folder / "scores.parquet")["evaluate/val/psnr"]
    capsys.readouterr()
    _print_means(folder)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    numbers = " ".join(f"{n:.5g}" for n in (psnr.mean(), psnr.std(), psnr.min(), psnr.max()))
    assert lines[2:4] == ["score seeds mean std min max", f"evaluate/val/psnr 2 {numbers}"]
    assert lines[-3].startswith("evaluate/val: No episode was held out.")
    assert lines[-2] == "evaluate/val: No mean of psnr beats “Repeat the last given frame”."


def test_the_step_needs_no_torch():
    modules = ("steps.comparison", "report.curves", "report.leaderboard", "report.pages")
    imports = ", ".join(f"robomill.{name}" for name in (*modules, "report.sweep_results"))
    code = f"import sys, {imports}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
