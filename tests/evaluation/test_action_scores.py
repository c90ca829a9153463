"""A policy's offline scores. In the dataset, an action is [episode, row, 0.5] and a state
[episode / 2, row / 2], so the error of each control is known."""

import re
from dataclasses import replace

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import datasets
from support.project import Project

from robomill.artifacts.job import Job
from robomill.checkpoint.blueprint import read_blueprint
from robomill.config.evaluation import MetricsConfig, ValidationSet
from robomill.data.dataset import WindowDataset
from robomill.data.inputs import PreparedInputs
from robomill.data.store.staged import Staged
from robomill.data.windows import ActionStateReader
from robomill.evaluation.actions import ActionErrors, Chunks, Trace, end_to_end, trace
from robomill.evaluation.eval_set import EvalSet
from robomill.evaluation.metrics import MetricAccumulator, within_episodes
from robomill.evaluation.offline import score
from robomill.models.base import Role
from robomill.report.curves import run_charts
from robomill.report.policy_plots import plot_horizon, plot_trace

HELD_OUT, ROWS, STEPS = 1, 14, 8
POLICY = [
    "experiment=pusht_flashwam",
    "size=tiny",
    "model.views=1",
    "model.text=false",
    "window.frame_step=2",
    "validation.sets.act.tasks=[policy]",
    "validation.sets.dream.tasks=[policy,forecast]",
    "validation.clips=14",
    "validation.training_videos_every=6",
    "evaluate.clips=14",
    "evaluate.videos=2",
]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("policy"), "pusht_flashwam")
    datasets.write_v2(project.data)
    project.build("report", *POLICY)
    return project


@pytest.fixture(scope="module")
def job(policy):
    plan = policy.plan(*POLICY)
    return Job.read(plan.results.write_spec(plan.specs[plan.links["evaluate"]]))


@pytest.fixture(scope="module")
def blueprint(policy):
    return read_blueprint(policy.latest / "train/checkpoint")


class Offset:
    """In place of a pipeline: two rows off in channel 1, and wild where the window is padded."""

    generates, from_target = ("actions",), ()

    def __init__(self, blueprint):
        yes, stats = torch.ones(1, 1, dtype=torch.bool), blueprint.action_stats
        self.blueprint, self.codec = blueprint, None
        self.roles = {"video": Role(yes, ~yes), "actions": Role(~yes, yes)}
        self.shift = 2 / ((stats.max[1] - stats.min[1]) / 2)

    def expect(self, samples):
        """Has nothing to compile."""

    def __call__(self, batch):
        is_padding = torch.arange(STEPS) >= batch["length"][:, None]
        actions = batch["actions"] + torch.tensor([0, self.shift, 0])
        return {"actions": actions + 1000 * is_padding[..., None]}


@pytest.fixture(scope="module")
def trial(job, blueprint):
    samples = WindowDataset(PreparedInputs.of(job), blueprint, "val", ValidationSet(), pixels=True)
    return EvalSet("val", samples, Offset(blueprint), clips=ROWS, videos=0)


@pytest.mark.parametrize("batch_size", [1, 5, 14])
def test_errors_are_in_the_robots_units_without_padding(trial, batch_size):
    scores, errors, *_ = score(trial, MetricsConfig(), None, batch_size, film=None)
    assert scores["actions_mse"]["model"] == pytest.approx(trial.pipeline.shift**2 / 3)
    actions = scores["actions"]
    assert actions["constant_channels"] == [2]
    for metric in ("mae", "rms"):
        assert actions["by_channel"][metric]["model"] == pytest.approx([0, 2, 0], abs=1e-5)
    assert actions["by_step"]["mixed_units_mae"]["model"] == pytest.approx([2 / 3] * STEPS, 1e-4)

    # Holding still is step + 1 rows behind, and one fewer in the episode's first window.
    lags = [[step + (start > 0) for start in range(ROWS - step)] for step in range(STEPS)]
    cells = [c for c in errors.cells() if (c["maker"], c["channel"]) == ("hold_still", 1)]
    assert [cell["clips"] for cell in cells] == list(range(ROWS, ROWS - STEPS, -1))
    assert [cell["mae"] for cell in cells] == pytest.approx(list(map(np.mean, lags)))
    rms = np.sqrt(np.mean(np.concatenate(lags) ** 2))
    assert actions["by_channel"]["rms"]["hold_still"] == pytest.approx([0, rms, 0], rel=1e-4)
    normalised = rms * trial.pipeline.shift / 2
    assert scores["actions_mse"]["hold_still"] == pytest.approx(normalised**2 / 3, rel=1e-5)
    mean_episode = (0 * 12 + 2 * 16 + 3 * 18) / (12 + 16 + 18)
    mean_action = actions["by_channel"]["mae"]["mean_action"]
    assert mean_action[0] == pytest.approx(mean_episode - HELD_OUT, rel=1e-4)


def test_each_episode_has_the_errors_of_its_own_clips(job, blueprint):
    class OffInOneEpisode(Offset):
        def __call__(self, batch):
            first = batch["actions"][:, :1, :1]  # channel 0 is the episode's number
            return {"actions": batch["actions"] + 2 * (first > 0.9)}

    inputs = PreparedInputs.of(job)
    samples = WindowDataset(inputs, blueprint, "train", ValidationSet(), pixels=True)
    clips = EvalSet("val", samples, OffInOneEpisode(blueprint), clips=9, videos=0)
    scores = score(clips, MetricsConfig(), None, batch_size=4, film=None)
    rows = [row for row in scores.by_episode.rows() if row["maker"] == "model"]
    assert {row["episode"]: row["mean"] for row in rows} == pytest.approx({0: 0, 2: 0, 3: 4})
    pooled = np.average([row["mean"] for row in rows], weights=[row["count"] for row in rows])
    assert pooled == pytest.approx(scores.figures["actions_mse"]["model"])


def test_an_anchored_channel_holds_the_state(job, blueprint):
    actions = replace(blueprint.samples.actions, state="observation.state", anchors=[None, 1, None])
    relative = replace(blueprint, samples=replace(blueprint.samples, actions=actions))
    motion = ActionStateReader(Staged(job.inputs("stage")), [3], relative)
    chunks = Chunks(motion, [10, 20, 30], [(3, 6)])
    controls = chunks.controls()
    assert controls["hold_still"].tolist() == [[[3, 6 / 2, 0.5]] * STEPS]
    assert controls["mean_action"].tolist() == [[[10, 20 + 6 / 2, 30]] * STEPS]
    np.testing.assert_allclose(chunks.restored(chunks.normalised(chunks.truth)), chunks.truth, 1e-6)


def test_a_step_that_no_clip_reaches_has_no_figure():
    errors = ActionErrors(steps=2, constant=[False])
    errors.add("model", np.full((1, 2, 1), -3.0), np.ones((1, 2, 1)), np.array([[True, False]]))
    assert errors.figures()["by_step"]["mixed_units_mae"] == {"model": [3, None]}
    assert [cell["step"] for cell in errors.cells()] == [0]


@pytest.mark.parametrize(("lengths", "error"), [([1, 2], None), ([3, 5], 2), ([2, 9], 7.5)])
def test_a_frame_counts_if_its_row_is_in_the_episode(blueprint, lengths, error):
    is_first = torch.arange(5)[None] == 0
    accumulator = MetricAccumulator({"video": Role(is_first, ~is_first)}, MetricsConfig(), None)
    truth = torch.zeros(2, 1, 5, 4, 4, 3, dtype=torch.uint8)
    guess = truth + torch.arange(5, dtype=torch.uint8).view(5, 1, 1, 1)
    batch = {"video": truth, "length": torch.tensor(lengths), "seed": torch.zeros(2)}
    accumulator.add({"video": guess}, batch, within_episodes(batch, blueprint.samples.clip))
    expected = error and pytest.approx(10 * np.log10(255**2 / error))
    assert accumulator.figures().get("psnr") == expected


def test_chunks_follow_each_other_to_the_episodes_end(trial):
    followed = trace(trial, HELD_OUT, batch_size=1)
    assert list(followed.chunks) == [0, STEPS]
    drawn = np.concatenate(list(followed.chunks.values()))
    np.testing.assert_allclose(drawn - followed.truth, [[0, 2, 0]] * ROWS, atol=1e-5)


def test_of_a_long_episode_the_middle_is_followed(job, blueprint):
    windows = WindowDataset(PreparedInputs.of(job), blueprint, "train").windows
    assert [windows[n] for n in end_to_end(windows, 3, steps=1)] == [(3, n) for n in range(1, 17)]


def test_validation_and_evaluation_agree_on_both_questions(policy):
    sets, logged = policy.read("evaluate/metrics.json")["sets"], policy.metrics()[-1]
    assert [sets[name]["generated"] for name in sets] == [["actions"], ["video", "actions"]]
    assert list(sets["act"]["actions_mse"]) == ["model", "other_clip", "hold_still", "mean_action"]
    assert sets["act"]["actions"] == sets["dream"]["actions"]
    assert "psnr" not in sets["act"]
    for name, metric in [("act", "actions_mse"), ("dream", "actions_mse"), ("dream", "psnr")]:
        assert logged[f"{name}/{metric}"] == pytest.approx(sets[name][metric]["model"], rel=1e-4)
    assert pq.read_table(policy.latest / "evaluate/action_errors.parquet").num_rows == 2 * 9 * STEPS
    filmed = sorted(path.name.partition("-")[0] for path in policy.run.videos.glob("*/*"))
    assert filmed == ["act", "dream", "training"]


@pytest.mark.parametrize(("start", "rows"), [(3, [3, 5, 7, 9, 11]), (10, [10, 12])])
def test_a_film_shows_the_true_clip_as_far_as_the_episode_goes(policy, start, rows):
    with av.open(policy.latest / f"evaluate/videos/act-episode-1-frame-{start}.mp4") as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert datasets.numbers_in(frames[:, 20:276, 4:260]) == [(HELD_OUT, row) for row in rows]
    assert (frames[:, 140, 1, 0] > 200).tolist() == [row == start for row in rows]


def test_the_report_has_the_table_and_the_plots(policy):
    page = (policy.latest / "report/index.html").read_text()
    kinds = [url.partition(";")[0] for url in re.findall(r'(?:src|href)="([^"#][^"]*)"', page)]
    assert kinds[:8] == 2 * (["data:video/mp4"] * 2 + ["data:image/png"] * 2)
    assert set(kinds[8:]) == {"data:image/svg+xml"}
    errors = policy.read("evaluate/metrics.json")["sets"]["act"]["actions"]["by_channel"]
    assert f">{errors['rms']['hold_still'][1]:.3g}<" in page
    assert page.count(">constant<") == 2


@pytest.mark.slow
def test_ranks_leave_out_the_same_padding(policy, tmp_path):
    two = Project(tmp_path, policy.experiment)
    datasets.write_v2(two.data)
    two.build("train", *POLICY, "parallel.ranks=2")
    for key in ("act/actions_mse", "dream/psnr", "dream/ssim", "val_loss"):
        assert two.figures(key) == pytest.approx(policy.figures(key), rel=1e-3)


def test_constant_channels_get_no_panel():
    errors = ActionErrors(steps=2, constant=[False, True, False])
    errors.add("model", np.ones((1, 2, 3)), np.ones((1, 2, 3)), np.ones((1, 2), bool))
    followed = Trace(np.zeros((2, 3)), {0: np.ones((2, 3))})
    for axes in (plot_horizon(errors).axes[1:], plot_trace(followed, errors.moving).axes):
        assert [axis.get_title() for axis in axes] == ["channel 0", "channel 2"]


def test_the_curves_show_the_parts_of_the_loss(policy):
    lines = {title: len(figure.axes[0].lines) for title, figure in run_charts(policy.metrics())}
    assert (lines["Video loss"], lines["Actions loss"], lines["dream: PSNR, dB"]) == (2, 2, 1)
