"""What `robomill check --html` writes, and where. test_viewer_in_browser.py uses the page."""

import json
import shutil

import numpy as np
import pytest
import support.remote
from support import content, datasets
from support.hub import files_in
from support.viewer import check, listed, loaded, renumber

from robomill.cli import check as command
from robomill.config.data import Reading
from robomill.config.samples import Streams
from robomill.data.curation.audit import audit
from robomill.data.formats.registry import open_reader
from robomill.data.io.proxy_video import ProxyEncoder
from robomill.data.io.video import VideoFrames

hub = support.remote.hub


@pytest.fixture
def page(tmp_path):
    return tmp_path / "out/look.html"


@pytest.fixture
def data(tmp_path):
    return datasets.write_v2(tmp_path / "data", [4, 5])


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "write",
    [datasets.write_v3, datasets.write_zarr, lambda root: datasets.write_v2(root, images=True)],
)
def test_each_episode_has_its_own_frames_and_the_verdict_is_the_same(tmp_path, page, write):
    write(source := tmp_path / "data")
    before = tree(source)
    assert check(source, "--json", "--html", page).stdout == check(source, "--json").stdout
    assert tree(source) == before
    assert [own["frames"] for own in listed(page).values()] == list(datasets.LENGTHS)
    for episode, length in enumerate(datasets.LENGTHS):
        (frames,) = loaded(page, episode)["videos"].values()
        assert datasets.numbers_in(frames) == [(episode, frame) for frame in range(length)]


def test_a_dataset_on_the_hub_gets_its_page(hub, data, page):
    hub.commit(support.remote.REPOSITORY, files_in(data))
    assert check("hf://maker/cups", "--html", page, "--episodes", "1").exit_code == 0
    (frames,) = loaded(page, 1)["videos"].values()
    assert datasets.numbers_in(frames) == [(1, frame) for frame in range(5)]


def test_the_longest_ids_can_be_chosen(data, page):
    renumber(data, 1, episode := 1_700_000_000_123_456_789)
    check(data, "--html", page, "--episodes", episode)
    assert list(listed(page)) == [episode]


@pytest.mark.parametrize("flip", ["none", "both"])
def test_proxies_cost_no_second_decoding_and_change_nothing_that_is_judged(data, monkeypatch, flip):
    reader, reading, asked = open_reader(str(data)), Reading(flip=flip), []
    entry = reader.listing().entries[1]
    streams = Streams(cameras=[datasets.CAMERA], action=None, state=None)
    plain, decoded = audit(reader, entry, streams, reading), VideoFrames.decoded
    monkeypatch.setattr(
        VideoFrames, "decoded", lambda own, rows: asked.extend(rows) or decoded(own, rows)
    )
    audited = audit(reader, entry, streams, reading, proxies=True)
    assert asked == list(range(5))
    assert audited.proxies[datasets.CAMERA].frames == 5
    assert plain.signatures
    assert (audited.signatures, audited.thumbnail) == (plain.signatures, plain.thumbnail)
    assert not plain.proxies


@pytest.mark.parametrize(
    ("size", "expected"), [((480, 640), (240, 320)), ((1, 33), (16, 32)), ((20, 3840), (16, 1920))]
)
def test_a_proxy_is_small_and_takes_frames_of_any_size(size, expected):
    encoder = ProxyEncoder(2)
    encoder.add(np.zeros((*size, 3), np.uint8))
    encoder.add(np.zeros((7, 9, 3), np.uint8))
    proxy = encoder.finish()
    assert (proxy.frames, proxy.height, proxy.width) == (2, *expected)


def test_findings_are_placed_at_their_rows_and_channels(tmp_path, page):
    data = datasets.write_v2(tmp_path / "data", [40] * 6)
    content.refilm(data, 0, [None if row in (3, 4, 30) else row for row in range(40)])
    content.refilm(data, 1, [*range(10), *[10] * 15, *range(25, 40)])
    content.set_rows(data, 2, [*range(25), *[25] * 15])
    content.set_rows(data, 3, [*range(20), *range(120, 140)])
    datasets.edit_table(
        datasets.data_file(data, 4), action=lambda rows: [*rows[:7], [4, np.nan, 0.5], *rows[8:]]
    )
    outcome = check(data, "--html", page)
    places = {
        (episode, own["code"], own["camera"] or own["role"]): (own["rows"], own["channels"])
        for episode, shown in listed(page).items()
        for own in shown["findings"]
    }
    assert places == {
        (0, "black_frames", datasets.CAMERA): ([[3, 5], [30, 31]], []),
        (1, "frozen_frames", datasets.CAMERA): ([[10, 25]], []),
        (2, "idle_end", None): ([[25, 40]], []),
        (3, "jump", "action"): ([[20, 21]], [1]),
        (3, "jump", "state"): ([[20, 21]], [1]),
        (4, "non_finite", "action"): ([[7, 8]], [1]),
    }
    assert [own["role"] for own in loaded(page, 4)["columns"]] == ["state", "action"]
    assert "Watch the video (`robomill check SOURCE --html FILE`), and" in outcome.stdout
    assert "Watch the video, and" in listed(page)[1]["findings"][0]["message"]
    assert f"Open {page} in a browser" in outcome.stdout


def test_a_camera_is_shown_up_to_its_damage(tmp_path, page):
    data = datasets.write_v2(tmp_path / "data", [6, 6], images=True)
    broken = {"bytes": b"no image", "path": ""}
    datasets.edit_table(
        datasets.data_file(data, 0), **{datasets.CAMERA: lambda own: [*own[:4], broken, own[5]]}
    )
    datasets.data_file(data, 1).write_bytes(b"")
    assert check(data, "--html", page).exit_code == 1
    assert len(loaded(page, 0)["videos"][datasets.CAMERA]) == 4
    assert listed(page)[0]["findings"][0]["rows"] == [[4, 6]]
    assert (listed(page)[1]["frames"], listed(page)[1]["findings"][0]["code"]) == (0, "empty_file")


def test_an_annotation_lasts_until_the_next_of_its_kind(data, page):
    subtasks = [("reach", 0.0), ("", 0.2), ("lift", 0.3)]
    entries = [datasets.entry("subtask", text, timestamp=time) for text, time in subtasks]
    datasets.add_language(data, {1: [*entries, datasets.entry("interjection", "stop", row=1)]})
    check(data, "--html", page)
    assert {own["name"]: own["spans"] for own in loaded(page, 1)["texts"]} == {
        "subtask": [[0, 2, "reach"], [3, 5, "lift"]],
        "interjection": [[1, 2, "stop"]],
    }


def test_nothing_is_written_into_the_source_or_over_a_file_of_the_users(data, tmp_path):
    (tmp_path / "link").symlink_to(data)
    (tmp_path / "linked_files").symlink_to(data / "meta")
    (data / "videos").rename(tmp_path / "disk")
    (data / "videos").symlink_to(tmp_path / "disk")
    for name in ("mine.html", "taken_files"):
        (tmp_path / name).write_text("mine")
    before = tree(tmp_path)
    for name, cause in {
        "data/new/look.html": "inside the dataset",
        "link/look.html": "inside the dataset",
        "data/videos/look.html": "inside the dataset",
        "linked.html": "inside the dataset",
        "mine.html": "is no page that `robomill check` wrote",
        "taken.html": "is no folder",
        "look": "ends in .html",
    }.items():
        outcome = check(data, "--html", tmp_path / name, "--json")
        assert (outcome.exit_code, cause in outcome.stderr) == (2, True), name
        assert json.loads(outcome.stdout)["episodes"] == []
    assert check(tmp_path / "absent", "--html", tmp_path / "look.html").exit_code == 2
    assert tree(tmp_path) == before


def test_writing_again_replaces_only_its_own_files_and_only_when_whole(data, page, monkeypatch):
    check(data, "--html", page)
    (first,) = (folder := page.with_name("look_files")).iterdir()
    shutil.copytree(first, folder / "robomill-0123456789abcdef")  # as a kill leaves it
    mine = [folder / "0.js", first / "notes.txt", folder / "kept/0.js"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = tree(page.parent)
    with monkeypatch.context() as patch:
        patch.setattr(command, "all_findings", None)
        assert check(data, "--html", page).exit_code == 2
    assert tree(page.parent) == before
    check(data, "--html", page, "--episodes", "1")
    assert list(listed(page)) == [1]
    left = {path for path in folder.rglob("*") if path.is_file()}
    assert left.issuperset(mine)
    assert sorted(path.name for path in left.difference(mine)) == ["1.jpg", "1.js"]
