"""The horizon and dream steps: their plans, their loops, and the report on them."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import datasets, judges
from support.project import MICRO
from support.worlds import ACTION, STATE, pictures, random_world

from robomill.config.evaluation import DreamConfig
from robomill.data.inputs import PreparedInputs
from robomill.data.sampler import fixed_draws
from robomill.data.store.staged import Staged
from robomill.data.store.verdicts import episodes_of
from robomill.envs.vector import noise_seed
from robomill.evaluation.dreams import DreamEnv, DreamStart
from robomill.inference.autoregressive import AutoregressiveRollout
from robomill.inference.export import open_export
from robomill.report.experiment import ranking
from robomill.utils.errors import ConfigError, RobomillError

CAMERA = "camera 0"
LOOP = DreamConfig(judge="mine", execute=6, max_steps=14, videos=2)


# The loop


def starts(count, given=1, frame_step=1):
    clips = pictures(count * given).reshape(count, given, 16, 16, 3)
    return [
        DreamStart({CAMERA: clip}, np.full(((given - 1) * frame_step, 2), 0.5)) for clip in clips
    ]


def play(model, begun, judge=judges.Brightness, config=LOOP):
    """With what the policy saw, and the films."""
    seen, films = [], {}

    def policy(episodes, seeds):
        seen.append([episode.views[0] for episode in episodes])
        return np.stack([np.random.default_rng(seed).uniform(-1, 1, (8, 2)) for seed in seeds])

    return DreamEnv(model, judge(), config, begun).play(policy, films.__setitem__), seen, films


def test_the_policy_sees_what_the_world_makes_of_its_actions():
    model = random_world(given=5, frames=9, frame_step=2, relative=True)
    (start,) = begun = starts(1, given=5, frame_step=2)
    (episode,), seen, films = play(model, begun, config=replace(LOOP, execute=8, max_steps=14))
    film, actions = np.array(films[0]), np.concatenate([start.actions, episode.actions])
    assert (episode.steps, len(film), len(seen)) == (14, 5 + 7, 2)
    np.testing.assert_equal(film[:5], start.frames[CAMERA])
    colours = film.mean((1, 2))
    for (view,), first in zip(seen, (0, 4), strict=True):
        np.testing.assert_equal(view.cameras[CAMERA], film[first + 4])
        np.testing.assert_allclose(view.state, colours[first + 4, :2])
        asked = {CAMERA: film[first : first + 5], STATE: colours[first, :2]}
        asked[ACTION] = actions[2 * first : 2 * first + 16]
        (again,) = AutoregressiveRollout(model)([asked], [noise_seed(0, -1 - 2 * first)])
        np.testing.assert_equal(again[CAMERA], film[first + 5 : first + 9])
    assert episode.figures == {"best_light": colours[5:, 2].max(), "last_light": colours[-1, 2]}


def test_an_episode_ends_at_its_first_success_whatever_its_batch():
    model, begun = random_world(), starts(3)
    endless, _, films = play(model, begun)
    assert [episode.steps for episode in endless] == [14] * 3 and list(films) == [0, 1]
    mark = films[1][7].mean((0, 1))[2]

    class Marked(judges.Brightness):
        def read(self, cameras):
            reading = super().read(cameras)
            return reading._replace(successes=abs(reading.measures["light"] - mark) < 0.005)

    for size in (3, 2):
        episodes, _, films = play(model, begun, Marked, replace(LOOP, batch_size=size))
        assert [(e.success, e.steps) for e in episodes] == [(False, 14), (True, 7), (False, 14)]
        assert len(films[1]) == 8
        np.testing.assert_equal(episodes[2].actions, endless[2].actions)
        assert episodes[2].figures == pytest.approx(endless[2].figures, abs=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"measures": {"dark": np.zeros(1)}}, "has the score light, which is not among.*dark"),
        ({"states": np.zeros(1)}, "its states do not have an entry for each"),
        ({"states": np.array([[1, np.nan]])}, r"relative to the channels \[0, 1\].*only \[0\]"),
        ({"measures": {"light": np.array([np.nan])}}, "light is nan at step 1"),
    ],
)
def test_a_faulty_judge_is_named(change, message):
    class Faulty(judges.Brightness):
        def read(self, cameras):
            return super().read(cameras)._replace(**change)

    with pytest.raises(RobomillError, match=message):
        play(random_world(relative=True), starts(1), Faulty, replace(LOOP, execute=1))


# Ranks


def rows(*values):
    figures = enumerate(values)
    return [{"step": n, "success": s, "means": {"best_light": light}} for n, (light, s) in figures]


def test_ranks_are_compared_where_both_scored_a_checkpoint():
    dream = {"score": "best_light", "checkpoints": rows((1, 0), (30, 0), (2, 0), (40, 0), (0, 0))}
    simulated = rows((1, 0), (2, 0), (3, 0), (4, 0))
    found = ranking(dream, {"selection": simulated})
    assert found["spearman"] == {"best_light": pytest.approx(0.8), "success": None}
    assert found["checkpoints"][4]["simulator"] == {}
    alone = ranking(dream, simulated[1] | {"selection": []})
    assert not alone["spearman"] and alone["checkpoints"][1]["simulator"]["best_light"] == 2
    assert not ranking(dream, None)["spearman"]


# Plans

WORLD = ["model.text=false", "train.steps=0", "validation.videos=0", "evaluate.videos=0"]
POLICY = [
    "model=flashwam",
    "model.text=false",
    "model.expert.width=24",
    "model.expert.ffn_width=32",
    "dream.judge=support.judges.Brightness",
    "dream.max_steps=8",
    "dream.episodes=3",
]


def merged(*words):
    return list({word.partition("=")[0]: word for word in words}.values())


def dreaming(project, *changes, world=()):
    words = merged(f"dataset.source={project.data}", *MICRO, *WORLD, *world)
    overrides = ",".join(f"'{word}'" for word in words)
    return merged(*POLICY, "dream.world=demo", f"dream.world.overrides=[{overrides}]", *changes)


@pytest.mark.parametrize(
    ("changes", "world", "message"),
    [
        (["dream.judge=null"], [], "needs a dream.judge"),
        (["dream.judge=support.judges.Scoreless"], [], "has no score"),
        (["dream.max_steps=null"], [], "no time limit. Set dream.max_steps"),
        (["dream.execute=17"], [], "dream.execute=17: a chunk has only 16"),
        (["rollouts.execute=3"], ["window.frame_step=2"], "execute=3.*a multiple of 2"),
        (["dream.cameras=[eye]"], [], "dream.cameras: dream.world=demo has no eye"),
        (["dream.task=push"], [], "needs a policy or a world with text"),
        ([], ["model.tasks.world_model=0"], "follows no actions"),
        ([], ["model.control=canny"], "needs control frames"),
        ([], ["dataset.action=observation.state"], "Train both with the same dataset.action"),
        (
            ["dataset.action_names=[pan,lift,grip]"],
            ["dataset.action_names=[lift,pan,grip]"],
            "in another order: lift, pan",
        ),
        ([], ["frames.fit=crop"], "see different parts of the scene"),
    ],
)
def test_planning_refuses_a_world_that_does_not_fit(shared, changes, world, message):
    with pytest.raises(ConfigError, match=message):
        shared.plan(*dreaming(shared, *changes, world=world))


def test_planning_refuses_the_wrong_kind_of_model(shared):
    with pytest.raises(ConfigError, match="needs a policy to play in it"):
        shared.plan(*dreaming(shared)[4:], "model.text=false")
    with pytest.raises(ConfigError, match="needs a video model that goes on"):
        shared.plan(*POLICY[:4], "horizon.frames=4")
    with pytest.raises(ConfigError, match=r"horizon\.frames=999: the longest episode has at most"):
        shared.plan(*WORLD, "horizon.frames=999")


def test_planning_notes_what_may_mislead_the_world(shared):
    assert "world" not in str(shared.plan(*dreaming(shared)).notes).replace("dream.world", "")
    notes = "\n".join(shared.plan(*dreaming(shared, "rollouts.execute=6")).notes)
    assert "dream.execute=6 is no multiple" in notes and "has no effect" not in notes


def test_a_dreams_id_covers_its_world_and_its_judge(shared, monkeypatch):
    def planned(*changes, world=()):
        return shared.plan(*dreaming(shared, *changes, world=world)).links["dream"]

    usual = planned()
    assert planned("dream.batch_size=2", world=["train.workers=1"]) == usual
    assert planned(world=["seed=1"]) != usual
    monkeypatch.setattr(judges.Brightness, "version", 2)
    assert planned() != usual


# The steps


@pytest.mark.slow
def test_the_horizon_is_the_error_of_what_the_export_dreams(shared):
    words = [
        *WORLD,
        "train.steps=2",
        "horizon.frames=6",
        "horizon.videos=1",
        "horizon.batch_size=3",
    ]
    words = merged(*words, "window.stride=2", "sampling.steps=1")
    job = shared.build("horizon", *words)
    shared.build("report", *words)
    shared.build("export", *words)
    staged, model = Staged(job.inputs("stage")), open_export(shared.latest / "export")
    ((episode, kept),) = episodes_of(job.input("filter"), "val").items()
    clip, firsts = model.pipeline.blueprint.samples.clip, range(len(kept) - 6)
    frames, actions = (
        PreparedInputs.of(job).open_frames(staged, clip).read(episode, kept)[0],
        staged.column(ACTION, [episode]),
    )
    asked = [{datasets.CAMERA: frames[n], ACTION: actions[episode][n : n + 8]} for n in firsts]
    seeds = [draw.seed for draw in fixed_draws(list(firsts))]
    dreamt = np.stack(
        [clips[datasets.CAMERA] for clips in AutoregressiveRollout(model)(asked, seeds, 6)]
    )
    truth = np.stack([frames[n + 1 : n + 7] for n in firsts]) / 255

    def psnr(guess):
        return pytest.approx(
            -10 * np.log10(((guess / 255 - truth) ** 2).mean((0, 2, 3, 4))), abs=0.01
        )

    found = shared.read("horizon/metrics.json")
    assert (found["clips"], found["split"], found["window"]) == (len(firsts), "val", 4)
    assert found["psnr"]["model"] == psnr(dreamt)
    assert found["psnr"]["repeat_last"] == psnr(frames[: len(firsts), None])
    assert found["psnr"]["restarted"][:4] == found["psnr"]["model"][:4]
    assert found["psnr"]["restarted"][4] != found["psnr"]["model"][4]
    assert len(found["ssim"]["shuffled_actions"]) == len(found["ssim"]["codec"]) == 6
    page = (shared.latest / "report/index.html").read_text()
    assert "Error against the horizon" in page and "data:video/mp4" in page
    listed = shared.robomill("runs", f"results={shared.results}").stdout
    assert re.search(rf"horizon_psnr.*\n.* {found['psnr']['model'][-1]:.2f}\b", listed)


@pytest.mark.slow
def test_checkpoints_are_scored_in_another_experiments_export_and_ranked(shared):
    simulator = ["rollouts.environment=support.reach.ReachEnvironment", "rollouts.videos=0"]
    simulator += ["rollouts.episodes=1", "rollouts.select.episodes=2", "rollouts.cpus=1"]
    every = ["dream.checkpoints=all", "train.checkpoint_every=2"]
    task = f"dream.task={datasets.TASKS[0]}"  # which only the world reads
    words = dreaming(shared, *simulator, *every, task, world=["model.text=true"])
    shared.build("report", *words)
    episodes = pd.read_parquet(shared.latest / "dream/episodes.parquet")
    assert list(episodes.checkpoint) == [2] * 3 + [4] * 3 + [6] * 3 and set(episodes.steps) == {8}
    assert not np.allclose(*(np.stack(episodes.actions[row]) for row in (0, 3)))
    ranks = shared.read("report/ranking.json")
    means = episodes.groupby("checkpoint").best_light.mean()
    assert [row["dream"]["best_light"] for row in ranks["checkpoints"]] == pytest.approx(
        list(means)
    )
    assert list(ranks["spearman"]) == ["success"]
    page = (shared.latest / "report/index.html").read_text()
    assert "Dream: mean best light" in page and "Simulator: success" in page
    runs = json.loads(shared.robomill("runs", f"results={shared.results}", "--json").stdout)
    (scores,) = (run["scores"] for run in runs if "dream_success" in run["scores"])
    assert scores["success"] == shared.read("rollouts/metrics.json")["success"]
    assert scores["dream_success"] == episodes.groupby("checkpoint").success.mean()[6]
