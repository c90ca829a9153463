import base64
import io
import re
import shutil

import av
import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from support import datasets
from support.datasets import CAMERA

import robomill
from robomill.config.data import FrameSize
from robomill.config.evaluation import MetricsConfig
from robomill.data.sampler import fixed_draws
from robomill.data.store.packed import PackedArray
from robomill.data.transforms.images import resize
from robomill.evaluation.baselines import deranged
from robomill.evaluation.metrics import MetricAccumulator
from robomill.models.base import Role

HELD_OUT = 1


def test_psnr_and_ssim_are_scikit_images():
    random = np.random.default_rng(0)
    truth = np.array(datasets.pictures_of(5, 6)).reshape(2, 3, 64, 64, 3)
    guess = (truth + random.integers(-30, 30, truth.shape)).clip(0, 255).astype(np.uint8)
    everything = torch.ones(2, 3, dtype=torch.bool)
    accumulator = MetricAccumulator({"video": Role(~everything, everything)}, MetricsConfig(), None)
    batches = ({"video": torch.from_numpy(clip)[None]} for clip in (guess, truth))
    accumulator.add(*batches, within={"video": everything[:1]})
    second = peak_signal_noise_ratio(truth[1], guess[1])
    assert accumulator.figures(view=1)["psnr"] == pytest.approx(second, rel=1e-5)
    assert accumulator.figures()["psnr"] == pytest.approx(
        peak_signal_noise_ratio(truth, guess), rel=1e-5
    )
    options = {"channel_axis": -1, "gaussian_weights": True, "use_sample_covariance": False}
    pairs = zip(guess.reshape(6, 64, 64, 3), truth.reshape(6, 64, 64, 3), strict=True)
    expected = np.mean([structural_similarity(*pair, **options) for pair in pairs])
    assert accumulator.figures()["ssim"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("count", [2, 3, 50])
def test_no_clip_keeps_its_own_actions(count):
    assert sorted(deranged(range(count))) == list(range(count))
    assert all(place != other for place, other in enumerate(deranged(range(count))))


def test_the_scores_are_of_held_out_frames_beside_the_controls(original):
    scores = original.read("evaluate/metrics.json")
    assert (scores["split"], scores["episodes"], scores["clips"]) == ("val", 1, 4)
    names = {"model", "repeat_last", "shuffled_actions", "codec"}
    assert set(scores["psnr"]) == set(scores["ssim"]) == names
    assert scores["psnr"]["model"] != scores["psnr"]["shuffled_actions"]
    frames = PackedArray(original.latest / "frames/000000-000001/camera-0.zarr")
    clips = np.array([frames.read(range(12 + start, 17 + start)) for start in (1, 3, 6, 8)])
    repeated = peak_signal_noise_ratio(clips[:, 1:], clips[:, :1].repeat(4, axis=1))
    assert scores["psnr"]["repeat_last"] == pytest.approx(repeated, rel=1e-5)


@pytest.mark.slow
def test_with_nothing_held_out_the_report_says_so(finished):
    finished.build(
        "report", "split.val_fraction=0", "model.tasks.world_model=0", "model.text=false"
    )
    scores = finished.read("evaluate/metrics.json")
    assert scores["split"] == "train"
    assert "shuffled_actions" not in scores["psnr"]
    assert "No episode was held out" in (finished.latest / "report/index.html").read_text()


def test_the_report_stands_alone_and_keeps_text_as_text(original):
    page = (original.latest / "report/index.html").read_text()
    assert f"{original.read('evaluate/metrics.json')['psnr']['shuffled_actions']:.2f}" in page
    assert "open the &lt;b&gt;drawer&lt;/b&gt; &amp; wait" in page
    video, *curves = re.findall(r'(?:src|href)="([^"#][^"]*)"', page)
    assert [url.partition(";")[0] for url in curves] == ["data:image/svg+xml"] * 3
    content = base64.b64decode(video.removeprefix("data:video/mp4;base64,"))
    with av.open(io.BytesIO(content)) as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert frames.shape == (5, 280 + 96, 3 * 264, 3)  # with the actions below
    assert datasets.numbers_in(frames[:, 20:276, 4:260]) == [(HELD_OUT, 6 + n) for n in range(5)]
    is_bordered = frames[:, 140, 1, 0] > 200
    assert is_bordered.tolist() == [True, False, False, False, False]


def test_an_export_alone_predicts_what_was_scored(finished):
    finished.build("export", "frames.store=lossless")
    finished.build("evaluate", "frames.store=lossless")
    scored = finished.read("evaluate/metrics.json")["psnr"]["model"]
    export = shutil.copytree(finished.latest / "export", finished.folder / "model")
    shutil.rmtree(finished.results)
    model, episode = robomill.load(export), robomill.open_dataset(finished.data)[HELD_OUT]
    guesses, truths = [], []
    for start, seed, _ in fixed_draws([1, 3, 6, 8]):
        frames = episode.frames(CAMERA, range(start, start + 5))
        actions = episode.column("action")[start : start + 4]
        observation = {CAMERA: frames[0], "action": actions, "task": episode.task}
        guesses.append(model.predict(observation, seed=seed)[CAMERA])
        truths.append([resize(frame, FrameSize(height=16, width=16)) for frame in frames[1:]])
    psnr = peak_signal_noise_ratio(np.array(truths), np.array(guesses))
    assert psnr == pytest.approx(scored, abs=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": np.zeros((3, 3))}, "not 4 steps"),
        ({"action": np.zeros((4, 2))}, "do not have the 3 channels"),
        ({CAMERA: np.zeros((8, 8, 3))}, "is float64"),
    ],
)
def test_a_wrong_observation_is_named(original, change, message):
    observation = {CAMERA: datasets.picture(0, 0), "action": np.zeros((4, 3))}
    observation["task"] = datasets.TASKS[0]
    with pytest.raises(robomill.RobomillError, match=message):
        robomill.load(original.latest / "export").predict(observation | change)
