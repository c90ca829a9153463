"""Padded windows, the state, tiled cameras and augmentation: what a policy is fed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import datasets
from support.families import wam_blueprint
from support.project import blueprint_of

import robomill
from robomill.config.augment import AugmentConfig, MirrorConfig
from robomill.config.base import parse
from robomill.data.dataset import WindowDataset
from robomill.data.inputs import PreparedInputs
from robomill.data.sampler import SampleIndex
from robomill.data.transforms.augment import augment
from robomill.models.encoders.codec import Codec, LinearCodec, TiledCodec
from robomill.models.encoders.loading import clip_codec
from robomill.utils.errors import ConfigError, RobomillError

WAM = [
    *["model=flashwam", "model.text=false", "model.expert.width=12", "model.expert.ffn_width=8"],
    *["window.frame_step=2", "split.val_fraction=0"],
]
MIRROR = {
    "axis": "vertical",
    "action": [[1, 0, 0, 0], [0, -1, 0, 100], [0, 0, 1, 0]],
    "state": [[1, 0, 0], [0, -1, 50]],
}
MIRRORED = [f"train.augment.mirror.{key}={value}".replace(" ", "") for key, value in MIRROR.items()]


def opened(project, *changes, **keys):
    job = project.build("preflight", *WAM, *changes)
    blueprint = blueprint_of(job)
    return WindowDataset(PreparedInputs.of(job), blueprint, "train", **keys), blueprint


def restored(samples, batch, state=None):
    return samples.motion.transform.restore(batch["actions"][0].numpy(), state).round(3).tolist()


@pytest.mark.parametrize("store", ["auto", "source"])
def test_every_row_starts_a_padded_window_that_stays_in_its_episode(project, store):
    samples, _ = opened(project, f"frames.store={store}", "state.channels=[1]")
    windows = [(e, start) for e, rows in enumerate(datasets.LENGTHS) for start in range(rows)]
    assert list(samples.windows) == windows
    for number, (episode, start) in enumerate(windows):
        batch, last = samples.batch([SampleIndex(number, 0)]), datasets.LENGTHS[episode] - 1
        rows = [min(start + step, last) for step in range(9)]
        assert datasets.numbers_in(batch["video"][0, 0].numpy()) == [
            (episode, r) for r in rows[::2]
        ]
        assert restored(samples, batch) == [[episode, row, 0.5] for row in rows[:8]]
        assert batch["length"].tolist() == [min(9, last + 1 - start)]
        assert batch["state"].tolist() == [[pytest.approx(2 * start / 17 - 1)]]


def test_an_episode_shorter_than_a_window_is_kept_and_padding_is_in_no_statistic(project):
    relative = ["actions.mode=relative", "actions.anchors=[null,1,null]", "window.frame_step=4"]
    samples, blueprint = opened(project, *relative)
    assert samples.windows.counts == list(datasets.LENGTHS)
    values = [
        row - start / 2
        for rows in datasets.LENGTHS
        for start in range(rows)
        for row in range(start, min(start + 16, rows))
    ]
    assert blueprint.action_stats.mean[1] == pytest.approx(np.mean(values))


def test_a_column_that_is_state_and_relative_action_has_statistics_for_each(project):
    _, blueprint = opened(project, "dataset.action=observation.state", "actions.mode=relative")
    assert (blueprint.action_stats.max, blueprint.state_stats.max) == ([0, 3.5], [1.5, 8.5])


def test_the_linear_codec_is_fitted_to_the_tiled_picture(project):
    """One camera's side is then no multiple of its stride."""
    datasets.add_camera(project.data, "wrist")
    samples, blueprint = opened(project, "model.views=2", "model.patch=1", "frames.width=20")
    codec = clip_codec(blueprint.samples.clip, project.latest / "codec")
    assert codec.encode(samples.batch([SampleIndex(0, 0)])["video"]).shape == (1, 1, 8, 2, 2, 5)


def test_resident_frames_are_those_of_the_store(project, monkeypatch):
    samples, _ = opened(project, "filter.exclude=[1]")
    draws = [SampleIndex(number, number) for number in range(len(samples.windows))]
    expected = samples.batch(draws)
    need = sum(samples.rows.values()) * expected["video"][0, :, 0].numel()
    cases = [(need, need, False), (need - 1, 9 * need, False), (need, 2 * need, True)]
    for limit, free, fits in cases:
        monkeypatch.setattr("robomill.data.dataset.MOST_AUTO_BYTES", limit)
        monkeypatch.setattr("robomill.data.dataset._free_bytes", lambda _, free=free: free)
        assert samples.frames_fit(torch.device("cpu")) == fits
    frames = samples.move_frames(torch.device("cpu"))
    torch.testing.assert_close(frames.fill(samples.batch(draws)), expected, atol=0, rtol=0)


@pytest.mark.parametrize(("limit", "key"), [(2**20, "text_numbers"), (0, "text")])
def test_resident_embeddings_are_those_of_the_store(project, monkeypatch, limit, key):
    samples, _ = opened(project, "model.text=true")
    draws = [SampleIndex(n, n, drops_text=n % 5 == 0) for n in range(len(samples.windows))]
    expected = samples.batch(draws)
    assert len(expected["text"].unique(dim=0)) > 2
    monkeypatch.setattr("robomill.data.dataset.MOST_TEXT_BYTES", limit)
    frames = samples.move_frames(torch.device("cpu"), with_texts=True)
    batch = samples.batch(draws)
    assert batch.keys() & {"text", "text_numbers"} == {key}
    torch.testing.assert_close(frames.fill(batch), expected, atol=0, rtol=0)


def test_a_mirror_reflects_picture_actions_and_state_of_the_same_samples(project):
    mirror = parse(MirrorConfig, MIRROR)
    samples, blueprint = opened(project, *MIRRORED, mirror=mirror)
    assert (blueprint.action_stats.max[1], blueprint.state_stats.max[1]) == (100, 50)
    plain, other = (
        augment(samples.batch([SampleIndex(3, seed)]), AugmentConfig(mirror=mirror))
        for seed in (6, 7)
    )
    assert torch.equal(other["video"], plain["video"].flip(4))
    assert [row[1] for row in restored(samples, plain)] == list(range(3, 11))
    assert [row[1] for row in restored(samples, other)] == list(range(97, 89, -1))
    assert other["state"][0, 1] == pytest.approx(-plain["state"][0, 1])


@pytest.mark.parametrize(
    ("axis", "reflect"),
    [
        ("vertical", lambda video: video.flip(4)),
        ("horizontal", lambda video: video.flip(3)),
        ("diagonal", lambda video: video.transpose(3, 4)),
        ("antidiagonal", lambda video: video.transpose(3, 4).flip(3, 4)),
    ],
)
def test_each_axis_stays_in_place(axis, reflect):
    video = torch.randint(256, (1, 2, 3, 6, 6, 3), dtype=torch.uint8)
    batch = {"seed": torch.tensor([1]), "video": video}
    found = augment(batch, AugmentConfig(mirror=MirrorConfig(axis=axis)))
    assert torch.equal(found["video"], reflect(video))


def test_a_shift_belongs_to_a_sample_s_view_and_takes_every_value():
    places = torch.cartesian_prod(torch.arange(7), torch.arange(9), torch.arange(1)).view(7, 9, 3)
    video = places.byte().expand(400, 2, 3, -1, -1, -1)
    batch = {"seed": torch.arange(400), "video": video, "control_video": video}
    found = augment(batch, AugmentConfig(shift=2))
    assert torch.equal(found["video"], found["control_video"])
    shifts = found["video"][:, :, :1, 3:4, 4:5].long() - places[3, 4]
    expected = (video + shifts).clamp(torch.tensor(0), places[-1, -1])
    assert torch.equal(found["video"].long(), expected)
    assert len(shifts.flatten(0, 4).unique(dim=0)) == 25
    assert not torch.equal(shifts[:, 0], shifts[:, 1])
    alone = augment({key: values[7:8] for key, values in batch.items()}, AugmentConfig(shift=2))
    assert torch.equal(alone["video"], found["video"][7:8])


class Pixels(Codec):
    def encode(self, video):
        return video.movedim(-1, -4)

    def decode(self, latents):
        return latents.movedim(-4, -1)


@pytest.mark.parametrize(
    ("tiling", "expected"),
    [
        ("side_by_side", [[0, 0, 1, 1, 2, 2]] * 2),
        ("first_above", [[0, 0], [0, 0], [1, 2]]),
    ],
)
def test_cameras_share_one_picture_and_come_apart_again(tiling, expected):
    clip = wam_blueprint(views=3, tiling=tiling, size=(2, 2)).samples.clip
    video = torch.arange(3, dtype=torch.uint8).view(3, 1, 1, 1, 1).expand(4, 3, 5, 2, 2, 3)
    codec = TiledCodec(Pixels(), clip)
    canvas = codec.encode(video)
    assert canvas.shape == (4, 1, 3, 5, *clip.canvas)
    assert canvas[0, 0, 0, 0].tolist() == expected
    assert torch.equal(codec.decode(canvas), video)


def test_whitening_gives_unit_variance_and_the_same_pictures():
    shape = replace(wam_blueprint().samples.clip.codec, channels=6)
    video = torch.from_numpy(np.array([datasets.pictures_of(e, 5) for e in range(40)]))[
        :, :, 4:-4, 4:-4
    ]
    plain, white = (LinearCodec.fit(shape, [video], whiten=flag)[0] for flag in (False, True))
    variances = white.encode(video).transpose(0, 1).flatten(1).var(1)
    torch.testing.assert_close(variances, torch.ones(6), atol=0.01, rtol=0)
    one, other = (codec.decode(codec.encode(video)).int() for codec in (plain, white))
    assert (one - other).abs().max() <= 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["window.pad=true"], "would learn from the padding"),
        (["state.channels=[0]"], "acts only with a model that reads the state"),
        ([*WAM, "dataset.state=null"], "Set dataset.state"),
        ([*WAM, "state.channels=[2]"], "observation.state has 2 channels"),
        ([*WAM, "window.given=0"], "acts on one frame"),
        ([*WAM, "sampling.tasks=[forecast]"], r"answers \[policy\]"),
        ([*WAM, "frames.width=24"], "multiples of 16"),
        ([*WAM, "train.augment.shift=16"], "is in pixels"),
        ([*WAM, *MIRRORED[:2]], "mirror.state must say"),
        ([*WAM, *MIRRORED, "model.proprio=false"], "mirror.state must be null"),
        ([*WAM, *MIRRORED, "train.augment.mirror.state=[[1,0]]"], "the model reads channel 1"),
        ([*WAM, *MIRRORED, "train.augment.mirror.state=[[2,0]]"], "is no reflection"),
        ([*WAM, *MIRRORED, "train.augment.mirror.state=[[1]]"], "and then a constant"),
        ([*WAM, "train.cuda_graph=true", "parallel.ranks=2"], "needs one rank"),
        ([*WAM, "train.cuda_graph=true", "train.micro_batch=auto"], "Give a number"),
        ([*WAM, "model.tiling=first_above"], "needs model.views above 1"),
    ],
)
def test_what_cannot_work_is_refused_before_training(project, changes, message):
    with pytest.raises(ConfigError, match=message):
        project.build("preflight", *changes)


@pytest.mark.slow
def test_an_export_gives_a_constant_channel_back_and_reads_only_its_channels(project):
    relative = ["actions.mode=relative", "actions.anchors=[null,1,null]", "state.channels=[1]"]
    words = [*WAM, *relative, "train.resident_frames=true", "train.augment.shift=1"]
    project.build("export", *words)
    model = robomill.load(project.latest / "export")

    def act(state, seed=0):
        observation = {datasets.CAMERA: datasets.picture(1, 2), "observation.state": state}
        return model.predict(observation, seed=seed)["action"]

    chunks = np.stack([act([0.5, 1], seed) for seed in range(3)])
    assert chunks.shape == (3, 8, 3)
    assert (chunks[..., 2] == 0.5).all()
    assert len(np.unique(chunks[..., 1])) == 24
    assert np.array_equal(act([np.nan, 1]), chunks[0])
    with pytest.raises(RobomillError, match="not all values are finite"):
        act([0.5, np.nan])
    with pytest.raises(RobomillError, match=r"has 1 channels, and the model reads 2.*with 0 in"):
        act([1])
