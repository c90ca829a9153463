"""Public datasets as their authors saved them, from the folder in ROBOMILL_TEST_DATA."""

import av
import numpy as np
import pandas as pd
import pytest
from support.project import Project

import robomill

SIZES = {
    "pusht_zarr": (206, 25_650, 1),
    "cr5_av1_5ep": (5, 530, 1),
    "gr00t_gr1_sim": (5, 2_096, 1),
    "droid_v3_multi": (8, 489, 3),
    "droid_v3_partial": (1, 722, 1),
    "pusht_v3_images": (3, 420, 1),
    "ioai/lerobotv2": (2, 6, 1),
    "ioai/lerobotv2-image": (2, 6, 1),
    "ioai/lerobotv3": (2, 6, 1),
}


@pytest.mark.parametrize("name", SIZES)
def test_episodes_frames_and_cameras_are_counted_right(real_data, name):
    dataset = robomill.open_dataset(real_data / name)
    assert (len(dataset), sum(map(len, dataset.values())), len(dataset.cameras)) == SIZES[name]
    last = dataset[max(dataset)]
    for camera in last.cameras:
        assert last.frames(camera, [len(last) - 1]).shape[3] == 3


def test_two_formats_of_the_same_recording_agree_exactly(real_data):
    replay = robomill.open_dataset(real_data / "pusht_zarr")
    for number, episode in robomill.open_dataset(real_data / "pusht_v3_images").items():
        rows = range(len(episode))
        frames = episode.frames("observation.image", rows)
        assert np.array_equal(frames, replay[number].frames("img", rows))
        assert np.array_equal(episode.column("action"), replay[number].column("action"))


@pytest.mark.parametrize(("number", "folder"), [(2, "train/0"), (5, "val/899"), (7, "val/18599")])
def test_frames_of_shared_videos_are_those_they_were_made_from(real_data, number, folder):
    episode = robomill.open_dataset(real_data / "droid_v3_multi")[number]
    for view, camera in enumerate(episode.cameras):
        with av.open(real_data / f"droid_3view/videos/{folder}/{view}.mp4") as video:
            truth = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
        ours = episode.frames(camera, range(len(episode)))[:, ::4, ::4].astype(float)
        truth = truth[: len(ours), ::4, ::4]
        aligned = np.square(ours - truth).mean()
        assert aligned < 30
        assert aligned < np.square(ours[1:] - truth[:-1]).mean()
        assert aligned < np.square(ours[:-1] - truth[1:]).mean()


def test_a_label_in_the_task_table_is_not_taken_for_the_task(real_data):
    episode = robomill.open_dataset(real_data / "gr00t_gr1_sim")[1]
    assert episode.task == "pick the sweet potato from the counter and place it in the plate"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pusht_zarr", "cr5_av1_5ep", "gr00t_gr1_sim", "droid_v3_multi"])
def test_the_tiny_recipe_runs(real_data, tmp_path, name):
    project = Project(tmp_path)
    outcome = project.robomill(
        "run", "experiment=demo", "size=tiny", f"dataset.source={real_data / name}"
    )
    assert outcome.stdout.splitlines()[-1] == f"Report: {project.latest}/report/index.html"
    episodes = pd.read_parquet(project.latest / "filter/episodes.parquet")
    assert (episodes.kept.sum(), episodes.frames.sum()) == SIZES[name][:2]
    # The very first line is of one batch, which may be a still one; the others are means of 50.
    _, first, *later = (line["loss"] for line in project.metrics())
    assert min(later) < first / 2
    assert project.read("evaluate/metrics.json")["split"] == "val"
