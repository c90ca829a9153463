import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import simplejpeg
import zarr
from support import datasets
from support.datasets import LENGTHS, TASKS, numbers_in
from support.project import CHECKOUT

from robomill.artifacts.job import Job
from robomill.config.data import FrameSize
from robomill.config.samples import ClipConfig
from robomill.data.inputs import PreparedInputs
from robomill.data.store.packed import PackedArray, as_jpeg, join_parts, write_packed, write_part
from robomill.data.store.staged import Staged
from robomill.data.transforms.images import resize
from robomill.utils.errors import RobomillError, SourceError


@pytest.mark.parametrize(("dtype", "shape"), [("uint8", (6, 4, 3)), ("float16", (5, 2))])
def test_exact_arrays_read_back_here_and_in_zarr(tmp_path, dtype, shape):
    items = (np.random.default_rng(0).random((7, *shape)) * 255).astype(dtype)
    write_packed(tmp_path / "a.zarr", items, shape, dtype)
    assert np.array_equal(PackedArray(tmp_path / "a.zarr").read([6, 0, 3]), items[[6, 0, 3]])
    assert np.array_equal(zarr.open_array(tmp_path / "a.zarr", mode="r")[2:5], items[2:5])


def test_jpeg_arrays_read_back_here_and_in_zarr(tmp_path):
    pictures = np.array(datasets.pictures_of(3, 4))
    coded = [as_jpeg(picture, 95) for picture in pictures]
    parts = [write_part(tmp_path / str(n), coded[n : n + 2], is_jpeg=True) for n in (0, 2)]
    join_parts(tmp_path / "a.zarr", parts, (64, 64, 3), is_jpeg=True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]
    ours = PackedArray(tmp_path / "a.zarr").read(range(4))
    assert np.abs(ours.astype(int) - pictures).max() <= 3
    files = zarr.open_array(tmp_path / "a.zarr", mode="r")[:]
    assert np.array_equal([simplejpeg.decode_jpeg(file) for file in files], ours)


def test_prefetching_asks_the_kernel_for_the_items_own_bytes(tmp_path, monkeypatch):
    write_packed(tmp_path / "a.zarr", np.arange(27, dtype="uint8").reshape(3, 9), (9,), "uint8")
    array, asked, read, pread = PackedArray(tmp_path / "a.zarr"), [], [], os.pread
    monkeypatch.setattr(os, "posix_fadvise", lambda _, at, size, how: asked.append((size, at)))
    array.prefetch([2, 0])
    monkeypatch.setattr(os, "pread", lambda file, *span: read.append(span) or pread(file, *span))
    array.read([2, 0])
    assert asked == read[1::2]  # each follows a read of the index
    os.truncate(tmp_path / "a.zarr/c.0.0", 5)
    array.prefetch([1])
    with pytest.raises(RobomillError, match=r"Item 1 .* is damaged"):
        array.read([1])


def test_a_damaged_item_is_an_error(tmp_path):
    write_packed(tmp_path / "a.zarr", np.ones((2, 9), "uint8"), (9,), "uint8")
    with (tmp_path / "a.zarr/c.0.0").open("r+b") as file:
        file.write(bytes(4))
    with pytest.raises(RobomillError, match=r"Item 0 .* is damaged"):
        PackedArray(tmp_path / "a.zarr").read([0])


def test_exact_sources_stay_exact_and_line_up_with_the_rows(project):
    source = datasets.write_zarr(project.folder / "replay")
    project.build("frames", f"dataset.source={source}", "frames.height=64", "frames.width=64")
    rows = pd.read_parquet(project.latest / "stage/000002-000003/rows.parquet")
    frames = zarr.open_array(project.latest / "frames/000002-000003/camera-0.zarr", mode="r")[:]
    assert numbers_in(frames) == list(zip(rows.episode_index, rows.frame_index, strict=True))
    assert np.array_equal(frames[: LENGTHS[2]], datasets.pictures_of(2, LENGTHS[2]))
    assert rows.action[LENGTHS[2] + 1].tolist() == [3, 1, 0.5]


def test_captions_follow_the_template_and_a_task_that_changes(tmp_path, project):
    root = datasets.write_v2(tmp_path / "blank", images=True, tasks=[" |  | ", "pour {it}"])
    datasets.edit_table(datasets.data_file(root, 1), task_index=lambda v: [1] * 5 + [0] * 9)
    (root / "meta/episodes.jsonl").write_text('{"episode_index": 1}')
    project.build("captions", f"dataset.source={root}", "captions.template=Task: {task}.")
    captions = pd.read_parquet(project.latest / "captions/000001-000001/captions.parquet")
    assert captions.start.tolist() == [0, 5]
    assert captions.prompt.tolist() == ["Task: pour {it}.", "A robot performs a task."]


def test_embeddings_open_in_pandas_and_zarr(original):
    prompts = pd.read_parquet(original.latest / "text_embeddings/prompts.parquet").prompt
    assert set(prompts) == {"", "A robot performs a task.", *TASKS}
    embeddings = zarr.open_array(original.latest / "text_embeddings/embeddings.zarr", mode="r")
    assert embeddings.shape == (4, 24, 512)


@pytest.mark.parametrize(
    ("fit", "corner", "centre"), [("stretch", 255, 100), ("crop", 100, 100), ("pad", 0, 100)]
)
def test_fitting_a_wide_picture_to_a_square(fit, corner, centre):
    picture = np.full((20, 80, 3), 100, np.uint8)
    picture[:, :20] = 255
    fitted = resize(picture, FrameSize(height=16, width=16, fit=fit))
    assert fitted.shape == (16, 16, 3)
    assert (fitted[0, 0, 0], fitted[8, 8, 0]) == (corner, centre)


def test_a_cut_file_is_an_error(tmp_path):
    write_packed(tmp_path / "a.zarr", np.ones((2, 9), "uint8"), (9,), "uint8")
    path = tmp_path / "a.zarr/c.0.0"
    for size in (path.stat().st_size - 5, 7):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(RobomillError, match=r"Item 0 .* is damaged"):
            PackedArray(tmp_path / "a.zarr").read([0])


def test_the_store_has_the_same_bytes_from_any_number_of_workers(project, monkeypatch):
    contents = []
    for workers in ("1", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", workers)
        folder = project.build("frames", "dataset.shard_size=4").out
        assert not list(folder.glob("part-*"))
        contents.append((folder / "camera-0.zarr/c.0").read_bytes())
        shutil.rmtree(folder)
    assert contents[0] == contents[1]


def test_a_reader_that_crashes_stops_the_frames_step(project, monkeypatch):
    monkeypatch.setattr("robomill.data.store.frame_writer.sized_jpegs", lambda *_: os._exit(3))
    with pytest.raises(RobomillError, match=r"of episode 0, .* the reader crashed"):
        project.build("frames", "dataset.shard_size=4")


@pytest.mark.parametrize("store", ["auto", "lossless"])
def test_the_manuals_example_gives_a_frame_of_a_video(project, store):
    keys = ("dataset.shard_size=4", "frames.height=64", "frames.width=64", f"frames.store={store}")
    folder = project.build("frames", *keys).out
    (code,) = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/artifacts.md").read_text(), re.S)
    names = {}
    exec(code.replace("results/experiments/demo/frames/000000-000063", str(folder)), names)
    assert (names["frame"].shape, names["frame"].dtype) == ((64, 64, 3), np.uint8)
    assert numbers_in(names["frame"][None]) == [(0, 10)]


def test_a_source_video_may_be_touched_while_it_is_read_but_not_replaced(project):
    keys = ("dataset.shard_size=4", "frames.height=64", "frames.width=64", "frames.store=source")
    project.build("stage", *keys)
    plan = project.plan(*keys)
    job = Job.read(plan.results.write_spec(plan.specs[plan.links["codec"]]))
    frames = PreparedInputs.of(job).open_frames(
        Staged(job.inputs("stage")), job.config("clip", ClipConfig)
    )
    (video := datasets.video_file(project.data, 1)).touch()
    assert numbers_in(frames.read(1, [2, 3])[0]) == [(1, 2), (1, 3)]
    datasets.write_video(video, datasets.pictures_of(3, LENGTHS[1]))
    with pytest.raises(SourceError, match=r"changed after this job was planned: .*000001\.mp4"):
        frames.read(1, [2, 3])
