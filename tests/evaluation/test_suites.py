"""Suites: tasks that are played together, their texts, scores and videos."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.browser import chromium, visit
from support.comparing import compare, member
from support.corners import CORNERS, CUPS, DRAWER, GOALS, LIMITS, TASKS
from support.loops import play, walker

from robomill.config.evaluation import LoopConfig
from robomill.config.language import PromptConfig
from robomill.data.store.prompts import write_embeddings
from robomill.envs.base import Task, View
from robomill.envs.episode import EpisodeKey, RolloutEpisode
from robomill.envs.suite import chosen_tasks
from robomill.envs.vector import VectorEnv, noise_seed
from robomill.evaluation.env_adapter import task_texts
from robomill.evaluation.rollouts import film, mean_interval, summarise, wilson_interval
from robomill.inference.predictor import Predictor
from robomill.inference.prompts import EmbeddedPrompts, Prompts
from robomill.steps.rollouts import _merit
from robomill.utils.errors import ConfigError, RobomillError

SUITE = LoopConfig(environment=CORNERS, execute=2)
NEAR, FAR, AWAY = GOALS
POLICY = [
    "model.given_as=tokens",
    "model.tasks={forecast:0.5,world_model:0.5,policy:0.5}",
    "sampling.tasks=[policy]",
    f"rollouts.environment={CORNERS}",
    "rollouts.episodes=2",
]


def to_goal(episodes, seeds):
    """Walks to the goal of each episode's task."""
    relative = [replace(e, views={0: View({}, e.views[0].state - GOALS[e.task])}) for e in episodes]
    return walker(relative, seeds)


def played(**successes):
    """Makes up ten episodes of each task, of which so many succeed."""
    return [
        RolloutEpisode(seed, seed < hits, {"best_reward": 0}, np.zeros((1, 3)), np.zeros(2), task)
        for task, hits in successes.items()
        for seed in range(10)
    ]


# The loop


def test_every_task_plays_the_same_seeds_for_any_workers_and_batch():
    batches = []

    def policy(episodes, seeds):
        batches.append({episode.task for episode in episodes})
        assert len(set(seeds)) == len(seeds)
        return to_goal(episodes, seeds)

    alone = play(replace(SUITE, batch_size=1), range(5, 11), to_goal)
    together = play(replace(SUITE, batch_size=7), range(5, 11), policy, workers=2)
    assert [e.key for e in together] == [(seed, task) for task in GOALS for seed in range(5, 11)]
    assert [e.record for e in alone] == [e.record for e in together]
    assert batches[0] == set(GOALS)
    for episode in together:
        start = np.random.RandomState(episode.seed).uniform(1, 9, 2)
        end = start + np.clip(episode.actions[:, :2], -1, 1).sum(0)
        np.testing.assert_allclose(episode.last_state, end)
        assert episode.success == (np.abs(end - GOALS[episode.task]).max() < 0.5)
        assert episode.success or episode.steps == LIMITS[episode.task]
    assert {e.success for e in together if e.task == FAR} == {True, False}


def test_the_noise_without_a_suite_is_that_of_the_seed():
    assert noise_seed(EpisodeKey(7), 1) == noise_seed(7, 1) != noise_seed(EpisodeKey(7, "a"), 1)


def test_simulators_keep_their_task_while_it_has_episodes(tmp_path):
    config = replace(SUITE, batch_size=3, max_steps=1, options={"log": str(tmp_path / "log")})
    with VectorEnv(config, workers=2, episodes=1) as simulators:
        assert len(simulators._workers) == 2  # one episode of each of three tasks
        for _ in range(2):
            assert {episode.steps for episode in simulators.play(to_goal, range(8))} == {1}
    assert Counter((tmp_path / "log").read_text().split()) == dict.fromkeys(GOALS, 1)


def test_tasks_are_chosen_by_name_or_by_group():
    assert chosen_tasks("toy", TASKS, ["easy"]) == TASKS[:2]
    assert chosen_tasks("toy", TASKS, ["away", "near"]) == TASKS[::2]


@pytest.mark.parametrize(
    ("offered", "names", "message"),
    [
        (TASKS, ["naer"], "no task or group naer. Did you mean near"),
        ([], ["near"], "toy has no tasks"),
        (TASKS * 2, None, "several tasks named near"),
        ([*TASKS, Task("loose", "")], None, "no group for loose"),
        (["near"], None, "Give a `Task` of strings"),
        ([Task("", "go")], None, "name or group is empty"),
    ],
)
def test_wrong_tasks_are_refused(offered, names, message):
    with pytest.raises(ConfigError, match=message):
        chosen_tasks("toy", offered, names)


# Texts


def test_each_task_gets_a_text_that_the_model_can_take(tmp_path):
    config = PromptConfig(template="Do: {task}")
    prompts = ["", config.default, f"Do: {CUPS}"]
    write_embeddings(tmp_path, dict.fromkeys(prompts, 1), iter(np.zeros((3, 2, 2), np.float16)))
    embedded, any_text = EmbeddedPrompts(config, tmp_path), Prompts(config, prompts)
    assert task_texts(SUITE, TASKS, any_text) == {NEAR: CUPS, FAR: DRAWER, AWAY: DRAWER}
    assert task_texts(SUITE, TASKS[:1], embedded) == {NEAR: CUPS}
    assert task_texts(replace(SUITE, task=CUPS), TASKS[2:], embedded) == {AWAY: CUPS}
    assert task_texts(SUITE, TASKS[1:], None) == {FAR: "", AWAY: ""}
    for loop, given, message in [
        (SUITE, embedded, f"2 of the 3 tasks.*away.*nearest is '{CUPS}'"),
        (SUITE, None, r"2 texts, and the model reads none.*rollouts.tasks=\[near\]"),
        (replace(SUITE, task=CUPS), any_text, "would replace the texts of all 3 tasks"),
    ]:
        with pytest.raises(ConfigError, match=message):
            task_texts(loop, TASKS, given)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("rollouts.tasks=null", "the model reads none"),
        ("rollouts.options.fault=camera", r"front uint8 \(42, 42, 3\).* for away"),
        ("rollouts.options.fault=channels", "action_channels=4 for away"),
        ("rollouts.options.fault=endless", "no time limit for away"),
        ("rollouts.options.fault=measures", "Only some episodes have best_libraries"),
    ],
)
def test_preflight_tries_every_task(shared, change, message):
    alike = [] if "tasks" in change else ["rollouts.options.tasks=[[near,go],[away,go]]"]
    with pytest.raises(RobomillError, match=message):
        shared.build("preflight", *POLICY, "model.text=false", *alike, change)


# Scores and videos


def test_success_is_given_by_task_by_group_and_as_the_mean_of_the_groups():
    tasks = [Task("a", "", "easy"), Task("b", "", "easy"), Task("c", "", "hard")]
    metrics = summarise(played(a=10, b=8, c=3), tasks)
    assert metrics["tasks"] == {"a": 1, "b": 0.8, "c": 0.3}
    assert metrics["groups"] == {"easy": 0.9, "hard": 0.3}
    assert (metrics["success"], metrics["group_mean"]) == (0.7, 0.6)
    assert metrics["task_intervals"]["b"] == wilson_interval(8, 10)
    assert metrics["group_intervals"]["easy"] == wilson_interval(18, 20)
    # Newcombe's interval of 9/10 - 3/10 is 0.1705 to 0.8090, and 9/10 + 7/10 is 1 more than that.
    interval = mean_interval([0.9, 0.7], [wilson_interval(9, 10), wilson_interval(7, 10)])
    assert interval == pytest.approx((1.1705 / 2, 1.8090 / 2), abs=1e-4)

    fewer_but_harder = summarise(played(a=8, b=7, c=5), tasks)
    assert fewer_but_harder["success"] < metrics["success"]
    assert _merit(fewer_but_harder | {"step": 1}) > _merit(metrics | {"step": 2})

    loose = summarise(played(a=10, b=8), [Task("a", ""), Task("b", "")])
    assert loose["groups"] == {} and "group_mean" not in loose


@pytest.mark.parametrize("rates", [(0.5, 0.5, 0.5, 0.5), (0.9, 0.6, 0.4, 0.2), (0.97,) * 4])
def test_the_interval_of_the_mean_of_groups_covers_the_truth(rates):
    counts, covered = np.array([560, 220, 120, 100]), []
    for hits in np.random.default_rng(0).binomial(counts, rates, (2000, 4)):
        low, high = mean_interval(hits / counts, list(map(wilson_interval, hits, counts)))
        covered.append(low <= np.mean(rates) <= high)
    assert 0.92 < np.mean(covered) < 0.98


def test_videos_are_spread_over_the_tasks_that_fail_most(tmp_path):
    with VectorEnv(SUITE, 2) as simulators:
        episodes = simulators.play(to_goal, range(5, 11))
        videos = film(simulators, episodes, 3, tmp_path, fps=10)
    assert [video["task"] for video in videos if not video["success"]] == [AWAY, FAR, AWAY]
    assert [video["task"] for video in videos if video["success"]] == [NEAR, FAR, NEAR]
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.mp4")}
    assert files == {video["file"] for video in videos} and len(files) == 6
    assert any(name.startswith("videos/failure-1-i-far-i-") for name in files)


# The step


@pytest.mark.slow
def test_the_step_plays_a_suite_with_each_tasks_text(project, monkeypatch, tmp_path):
    texts, predict = Counter(), Predictor.predict_many

    def spy(self, observations, seeds, memories=(), under_way=()):
        texts.update(observation["task"] for observation in observations)
        assert len(set(map(id, memories))) == len(memories)
        return predict(self, observations, seeds, memories, under_way)

    monkeypatch.setattr(Predictor, "predict_many", spy)
    words = [*POLICY, "rollouts.select.episodes=1", "rollouts.videos=2"]
    project.build("export", *words)
    metrics = project.read("rollouts/metrics.json")
    assert set(texts) == {CUPS, DRAWER}
    assert metrics["suite"] == {
        name: {"text": text, "group": group, "max_steps": LIMITS[name]}
        for name, text, group in TASKS
    }
    assert (metrics["episodes"], metrics["max_steps"], metrics["task"]) == (6, 9, None)
    assert [row["episodes"] for row in metrics["selection"]] == [3, 3]
    episodes = pd.read_parquet(project.latest / "rollouts/episodes.parquet")
    assert list(episodes.seed) == [100_000, 100_001] * 3
    assert episodes.groupby("task").success.mean().to_dict() == metrics["tasks"]

    card = (project.latest / "export/README.md").read_text()
    assert f"The mean of the groups is **{metrics['group_mean']:.1%}**" in card
    assert "| `<u>hard</u>` | 1 | 0.0% | 0.0% to 65.8% |" in card
    assert r"| `../<i>far</i>\|` | " in card
    shown = project.robomill("show", str(project.latest / "rollouts")).output
    listed = project.robomill("runs", f"results={project.results}").stdout
    assert re.search(rf"group_mean +success.*\n.* {metrics['group_mean']:.1%} ", listed)
    assert "group_mean" in shown and FAR in shown and "<u>hard</u>" in shown

    with chromium() as browser:
        seen = visit(browser, project.build("report", *words).out / "index.html", tmp_path)
    assert seen.faults == []
    assert "Mean of groups" in seen.text and "3 tasks, with 2 episodes each" in seen.text
    assert all(text in seen.text for task in TASKS for text in task)

    members = [
        ({"tasks": t}, member(project, *words, f"rollouts.tasks=[{t}]")) for t in GOALS if t != FAR
    ]
    page = (compare(project, members) / "index.html").read_text()
    assert "Success, mean of groups" in page and "Seed 100000 of away" in page
