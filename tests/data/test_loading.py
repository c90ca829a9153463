from threading import Event

import numpy as np
import pytest
from support import datasets
from support.datasets import LENGTHS, TASKS, numbers_in
from support.project import blueprint_of

from robomill.config.training import TrainLength
from robomill.data.dataset import WindowDataset
from robomill.data.inputs import PreparedInputs
from robomill.data.loader import read_ahead
from robomill.data.sampler import SampleIndex, StepSampler
from robomill.data.store.prompts import Embeddings
from robomill.data.transforms.actions import Normalizer
from robomill.utils.errors import RobomillError


def order(seed=0, text_dropout=0):
    return StepSampler([4, 6], TrainLength(batch_size=4), seed, text_dropout)


def test_each_epoch_shows_every_window_in_a_new_order():
    epochs = [
        [draw.window for step in steps for draw in order().draws(step)]
        for steps in ([1, 2, 3], [4, 5, 6])
    ]
    for windows in epochs:
        assert sorted(windows[:10]) == list(range(10))
        assert windows[10:] == windows[:2]
    assert epochs[0] != epochs[1]


def test_a_step_is_a_function_of_the_seed_and_its_number():
    walked = order()
    seen = [walked.draws(step) for step in range(1, 9)]
    assert order().draws(8) == seen[-1]
    assert order(seed=1).draws(8) != seen[-1]
    assert len({draw.seed for draws in seen for draw in draws}) == 32


def test_text_is_dropped_at_its_rate():
    drops = [draw.drops_text for step in range(1, 501) for draw in order(0, 0.25).draws(step)]
    assert np.mean(drops) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("store", ["jpeg", "lossless", "source"])
@pytest.mark.parametrize("mode", ["absolute", "relative"])
def test_a_samples_frames_actions_and_text_belong_together(finished, store, mode):
    changes = [f"frames.store={store}", "window.frame_step=2", "window.stride=3"]
    if mode == "relative":
        changes += ["actions.mode=relative", "actions.anchors=[null,1,null]"]
    job = finished.build("preflight", *changes, "split.val_fraction=0")
    assert job.has("frames") == (store != "source")
    blueprint = blueprint_of(job)
    samples = WindowDataset(PreparedInputs.of(job), blueprint, "train")
    windows = [(e, start) for e, length in enumerate(LENGTHS) for start in range(0, length - 8, 3)]
    assert list(samples.windows) == windows
    batch = samples.batch([SampleIndex(number, 0, number == 1) for number in range(len(windows))])
    embeddings = Embeddings(job.input("text_embeddings"))
    normalizer = Normalizer(blueprint.action_stats, "min_max")
    for row, (episode, start) in enumerate(windows):
        frames = numbers_in(batch["video"][row, 0].numpy())
        assert frames == [(episode, start + 2 * step) for step in range(5)]
        actions = datasets.actions(episode, LENGTHS[episode])[start : start + 8]
        actions[:, 1] -= start / 2 if mode == "relative" else 0
        assert np.allclose(normalizer.restore(batch["actions"][row].numpy()), actions, atol=1e-5)
        prompt = "" if row == 1 else TASKS[episode % 2]
        assert np.array_equal(batch["text"][row], embeddings[prompt])


def test_held_out_episodes_are_not_trained_on(finished):
    job = finished.build("preflight")
    train, val = (
        WindowDataset(PreparedInputs.of(job), blueprint_of(job), side).windows
        for side in ("train", "val")
    )
    assert sorted(train.episodes + val.episodes) == [0, 1, 2, 3]
    assert len(val.episodes) == 1


def test_source_videos_that_changed_are_not_trained_on(finished):
    job = finished.build("preflight", "frames.store=source")
    datasets.write_video(datasets.video_file(finished.data, 2), datasets.pictures_of(9, 16))
    with pytest.raises(RobomillError, match="changed after this job was planned"):
        WindowDataset(PreparedInputs.of(job), blueprint_of(job), "train")


def test_the_next_item_is_read_while_one_is_in_use_and_errors_keep_their_place():
    begun = [Event() for _ in range(4)]

    def read(number):
        begun[number].set()
        return 6 // (2 - number)

    items = read_ahead(read, range(4))
    assert next(items) == 3
    assert begun[1].wait(60) and not begun[2].is_set()
    assert next(items) == 6
    with pytest.raises(ZeroDivisionError):
        next(items)
    assert list(read_ahead(read, [1])) == [6]
    assert list(read_ahead(read, [])) == []
