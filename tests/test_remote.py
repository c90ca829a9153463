"""Datasets on the Hub, through the real client and a stand-in on loopback."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import datasets, hdf5, layouts
from support.datasets import CAMERA, LENGTHS, numbers_in
from support.hub import files_in, serving

import robomill
from robomill.artifacts.job import Job, execute
from robomill.artifacts.results import Results
from robomill.cli.check import Choice, check_source
from robomill.config.data import SourceConfig
from robomill.errors import SourceError
from robomill.plan.origins import open_origin
from robomill.plan.steps import Steps
from robomill.sources.dataset import open_source
from robomill.sources.remote import downloads, hosts, snapshot
from robomill.steps import fetch
from robomill.store.staged import read_records

REPOSITORY = "datasets/maker/cups"
SOURCE = "dataset.source=hf://maker/cups"


def zipped_zarr(folder):
    datasets.write_zarr(folder.with_name("unzipped"))
    return Path(shutil.make_archive(folder / "replay.zarr", "zip", folder.with_name("unzipped")))


def with_subtasks(folder):
    datasets.write_v3(folder)
    indices = {episode: [0] * 8 + [1] * (rows - 8) for episode, rows in enumerate(LENGTHS)}
    datasets.add_subtasks(folder, ["reach", "grasp"], indices)


def one_hdf5_file(folder):
    hdf5.write_robomimic(folder / "other.hdf5", first=10)
    hdf5.write_robomimic(folder / "lift.hdf5")
    return folder / "lift.hdf5"


def libero(folder):
    for first, task in [(0, "open_the_drawer"), (2, "stack_the_cups")]:
        hdf5.write_libero(folder / f"{task}_demo.hdf5", first=first)


def aloha(folder, name="episode"):
    for episode in range(10):
        hdf5.write_aloha(folder / f"{name}_{episode}.hdf5", episode, 3)


def droid(folder):
    for episode in range(2):
        hdf5.write_droid(folder, episode)


WRITERS = {
    "lerobot_v2": datasets.write_v2,
    "lerobot_v3": datasets.write_v3,
    "subtasks": with_subtasks,
    "zarr_2": datasets.write_zarr,
    "zarr_3": lambda folder: datasets.write_zarr(folder, zarr_format=3),
    "zipped_zarr": zipped_zarr,
    "one_hdf5_file": one_hdf5_file,
    "libero": libero,
    "aloha": aloha,
    "aloha_under_misleading_names": lambda folder: aloha(folder, "take"),
    "droid": droid,
    "annotation_json": layouts.write_annotated,
    "unified": lambda folder: layouts.write_unified(folder, scenes=3, cameras=2),
    "video_folder": lambda folder: layouts.write_video_folder(folder, "csv"),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(downloads, "PAUSES", (0, 0))
    with serving(monkeypatch, tmp_path / "hf") as server:
        server.commit("models/google-t5/t5-small", {"model.safetensors": b"planned, not loaded"})
        yield server


@pytest.fixture
def remote(project, hub):
    """Its dataset is on the Hub, and no plan has seen it."""
    hub.commit(REPOSITORY, files_in(project.data))
    return project


def name_of(project, path):
    return path.relative_to(project.data).as_posix()


def fetch_jobs(project, *changes):
    plan = project.plan(SOURCE, *changes)
    ids = [artifact for link, artifact in plan.links.items() if link.startswith("fetch/0")]
    return [Job.read(plan.results.write_spec(plan.specs[artifact])) for artifact in ids]


def prepared(project):
    shards = [*project.latest.glob("stage/*"), *project.latest.glob("frames/*")]
    return {
        (shard, name): body
        for shard in shards
        for name, body in files_in(shard).items()
        if name not in ("manifest.json", "done.json")
    }


def contents(episode):
    return {
        "texts": (episode.row_tasks, episode.annotations, episode.attributes),
        "columns": {name: episode.column(name) for name in episode.columns},
        "frames": {name: episode.frames(name, range(len(episode))) for name in episode.cameras},
    }


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_reads_as_its_local_copy_does(hub, tmp_path, kind):
    folder = tmp_path / "repository/my data"
    root = WRITERS[kind](folder) or folder
    hub.commit(REPOSITORY, files_in(folder.parent) | {"README.md": b"Cups."})
    source = f"hf://datasets/maker/cups/{root.relative_to(folder.parent)}"
    if kind != "subtasks":  # without the data files, it identifies the table as a whole
        assert open_source(source).listing == open_source(str(root)).listing
    local, dataset = robomill.open_dataset(root), robomill.open_dataset(source)
    for number in reversed(list(local)):
        np.testing.assert_equal(contents(dataset[number]), contents(local[number]))
    assert len(hub.downloads) == len(set(hub.downloads))
    assert "README.md" not in hub.downloads


@pytest.mark.slow
@pytest.mark.parametrize("write", [datasets.write_v3, datasets.write_zarr, one_hdf5_file])
def test_staging_needs_no_hub_after_the_fetch(remote, hub, write):
    shutil.rmtree(remote.data)
    root = write(remote.data)
    hub.commit(REPOSITORY, files_in(remote.data))
    remote.build("frames", f"dataset.source={root}")
    local, source = prepared(remote), f"{SOURCE}/{root.name if root.is_file() else ''}"
    for job in fetch_jobs(remote, source):
        execute(job, fetch.run)
    hub.stop()
    remote.build("frames", source)
    assert local
    assert prepared(remote) == local


def test_only_the_chosen_episodes_and_cameras_are_downloaded_and_stored_once(remote, hub):
    datasets.add_camera(remote.data, "observation.images.wrist")
    hub.commit(REPOSITORY, files_in(remote.data) | {"manifest.json": b"the dataset's own"})
    jobs = fetch_jobs(remote, "dataset.episodes=[1,2]", f"dataset.cameras=[{CAMERA}]")
    assert all(name.startswith("meta/") for name in hub.downloads)
    hub.downloads.clear()
    for job in jobs:
        execute(job, fetch.run)
    used = [at(remote.data, n) for at in (datasets.data_file, datasets.video_file) for n in (1, 2)]
    assert sorted(hub.downloads) == [name_of(remote, path) for path in used]
    assert (jobs[0].out / "files" / name_of(remote, used[0])).stat().st_nlink == 2
    assert not list((remote.folder / "hf").rglob("blobs"))


def test_an_episode_is_downloaded_when_it_is_first_looked_up(remote, hub):
    dataset = robomill.open_dataset("hf://maker/cups")
    hub.downloads.clear()
    for _ in range(2):
        assert numbers_in(dataset[2].frames(CAMERA, [5, 0])) == [(2, 5), (2, 0)]
    assert robomill.open_dataset("hf://maker/cups")[2].task == datasets.TASKS[0]
    assert [Path(name).stem for name in hub.downloads] == ["episode_000002"] * 2


def test_check_downloads_the_episodes_that_it_audits(remote, hub, capsys):
    assert check_source("hf://maker/cups", Choice("auto", "3", None, None, None), as_json=True) == 0
    (episode,) = json.loads(capsys.readouterr().out)["episodes"]
    assert (episode["id"], episode["frames"], episode["usable"]) == (3, LENGTHS[3], True)
    assert {Path(n).stem for n in hub.downloads if not n.startswith("meta/")} == {"episode_000003"}


def test_the_commit_is_pinned_and_a_newer_one_redoes_only_the_changed_shards(remote, hub):
    for job in (jobs := fetch_jobs(remote)):
        execute(job, fetch.run)
    first = [job.spec.id for job in jobs]
    staged = {artifact for artifact in remote.plan(SOURCE).specs if artifact.startswith("stage/")}
    datasets.write_v2(remote.data, (*LENGTHS, 20))
    datasets.write_video(datasets.video_file(remote.data, 3), datasets.pictures_of(7, LENGTHS[3]))
    hub.commit(REPOSITORY, files_in(remote.data))
    shutil.rmtree(remote.results / "fetch" / first[0].partition("/")[2])
    requests = hub.requests
    assert [job.spec.id for job in fetch_jobs(remote)] == first
    assert hub.requests == requests

    Path(job.config("pin", str)).unlink()
    jobs = fetch_jobs(remote)
    assert [job.spec.id in first for job in jobs] == [True, False, False]
    assert len(staged & remote.plan(SOURCE).specs.keys()) == 1
    hub.downloads.clear()
    for job in jobs:
        execute(job, fetch.run)
    assert sorted(Path(name).name for name in hub.downloads) == [
        "episode_000003.mp4",
        "episode_000004.mp4",
        "episode_000004.parquet",
    ]


def test_a_note_names_the_pin_unless_the_source_names_the_commit(remote, hub):
    def notes(source):
        return open_origin(
            Steps(), Results(remote.results), "dataset", SourceConfig(source=source)
        ).notes

    commit = hub.commit(REPOSITORY, files_in(remote.data))
    (note,) = notes("hf://maker/cups")
    assert commit[:12] in note
    assert commit in Path(note.partition("delete ")[2]).read_text()
    assert not notes(f"hf://maker/cups@{commit}")


def test_a_plan_needs_neither_the_hub_nor_what_was_fetched(remote, hub):
    planned = remote.plan(SOURCE).specs
    shutil.rmtree(remote.results / "fetch")
    hub.stop()
    assert remote.plan(SOURCE).specs == planned


@pytest.mark.slow
def test_changed_metadata_is_fetched_although_no_file_of_the_shard_changed(remote, hub):
    shutil.rmtree(remote.data)
    with_subtasks(remote.data)
    for texts in (["reach", "grasp"], ["reach", "squeeze"]):
        datasets.write_subtask_table(remote.data, dict(enumerate(texts)))
        commit = hub.commit(REPOSITORY, files_in(remote.data))
        job = remote.build("stage", f"{SOURCE}@{commit}")
        assert {row["content"] for row in read_records(job.out / "annotations.parquet")} == {*texts}


@pytest.mark.parametrize("revision", ["v2.1", "refs/pr/3", "try%2Fthis"])
def test_a_revision_and_a_subfolder_can_be_named(remote, hub, revision):
    files = {f"a/b/{name}": body for name, body in files_in(remote.data).items()}
    hub.commit(REPOSITORY, files | {"a/bb/x.txt": b""}, revision.replace("%2F", "/"))
    hub.commit(REPOSITORY, {})
    assert len(robomill.open_dataset(f"hf://maker/cups@{revision}/a/b/")[3]) == LENGTHS[3]


def test_a_file_that_the_repository_lacks_costs_only_its_episode(remote, hub):
    datasets.video_file(remote.data, 2).unlink()
    hub.commit(REPOSITORY, files_in(remote.data))
    job = remote.build("stage", SOURCE)
    errors = [f for f in read_records(job.out / "findings.parquet") if f["severity"] == "error"]
    assert [(f["episode"], f["code"]) for f in errors] == [(2, "missing_file")]
    assert errors[0]["message"].startswith(name_of(remote, datasets.video_file(remote.data, 2)))


def test_jobs_that_run_together_download_a_shared_file_once(remote, hub):
    shutil.rmtree(remote.data)
    hub.commit(REPOSITORY, files_in(datasets.write_v3(remote.data)))
    jobs, shared = fetch_jobs(remote), name_of(remote, datasets.shared_video_file(remote.data, 0))
    together = threading.Barrier(3, timeout=60)

    def hold(name, body):  # until each job has asked for its data file, and one for the video
        if name == shared or name.startswith("data/"):
            together.wait()
        return body

    hub.tamper = hold
    threads = [threading.Thread(target=execute, args=(job, fetch.run)) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert hub.downloads.count(shared) == 1
    assert (jobs[0].out / "files" / shared).samefile(jobs[1].out / "files" / shared)
    assert not list(remote.results.rglob("*.part"))


@pytest.mark.parametrize("heeds_ranges", [True, False])
def test_a_download_goes_on_where_it_broke_off(remote, hub, heeds_ranges):
    video = datasets.video_file(remote.data, 0)
    job, name, hub.heeds_ranges = fetch_jobs(remote)[0], name_of(remote, video), heeds_ranges
    allowed = [500, 700]
    hub.tamper = lambda n, body: body[: allowed.pop(0) if allowed else 0] if n == name else body
    reached = 1200 if heeds_ranges else 700
    with pytest.raises(SourceError, match=f"{name} keeps breaking off at byte {reached:,}"):
        execute(job, fetch.run)
    hub.tamper, hub.starts = lambda _, body: body, []
    execute(job, fetch.run)
    assert (name, reached if heeds_ranges else 0) in hub.starts
    assert (job.out / "files" / name).read_bytes() == video.read_bytes()


@pytest.mark.slow
def test_a_killed_fetch_keeps_what_has_arrived(remote, hub):
    video = datasets.video_file(remote.data, 1)
    job, name = fetch_jobs(remote)[0], name_of(remote, video)
    stalled, killed = threading.Event(), threading.Event()

    def stall(asked, body):
        if asked == name and hub.downloads.count(name) > 1:
            stalled.set()
            killed.wait()
        return body[:900] if asked == name else body

    hub.tamper = stall
    with subprocess.Popen([sys.executable, "-m", "robomill.steps", job.spec_file]) as process:
        assert stalled.wait(60)
        while len(list(job.results.downloads.rglob("*.part"))) > 1:
            killed.wait(0.05)
        process.kill()
    killed.set()
    hub.tamper, hub.starts = lambda _, body: body, []
    execute(job, fetch.run)
    assert hub.starts == [(name, 900)]
    assert (job.out / "files" / name).read_bytes() == video.read_bytes()


def test_a_large_file_comes_in_pieces(remote, hub, monkeypatch):
    monkeypatch.setattr(hosts, "PIECE_BYTES", 1000)
    video = datasets.video_file(remote.data, 0)
    assert numbers_in(robomill.open_dataset("hf://maker/cups")[0].frames(CAMERA, [11])) == [(0, 11)]
    starts = [start for name, start in hub.starts if name == name_of(remote, video)]
    assert starts == list(range(0, video.stat().st_size, 1000))


@pytest.mark.parametrize("suffix", ["tasks.jsonl", "episode_000001.mp4"])
def test_a_file_that_arrives_damaged_is_never_kept(remote, hub, suffix):
    hub.tamper = lambda name, body: body[::-1] if name.endswith(suffix) else body
    with pytest.raises(SourceError, match=f"{suffix} arrived twice with another size or checksum"):
        remote.build("stage", SOURCE)
    hub.tamper = lambda _, body: body
    execute(job := fetch_jobs(remote)[0], fetch.run)
    assert files_in(job.out / "files").items() <= files_in(remote.data).items()


def test_a_truncated_copy_is_downloaded_again(remote):
    execute(job := fetch_jobs(remote)[0], fetch.run)
    video = datasets.video_file(job.out / "files", 0)
    video.write_bytes(b"cut")
    shutil.rmtree(job.out)
    execute(job, fetch.run)
    assert video.read_bytes() == datasets.video_file(remote.data, 0).read_bytes()


def test_a_pinned_commit_that_is_gone_names_the_pin(remote, hub):
    job = fetch_jobs(remote)[0]
    hub.repositories[REPOSITORY] = {"main": ("0" * 40, {})}
    with pytest.raises(SourceError, match=f"has changed or gone.* delete {job.config('pin', str)}"):
        execute(job, fetch.run)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf://cups", "neither hf://OWNER/NAME"),
        ("hf://datasets/cups", "neither hf://OWNER/NAME"),
        ("s3://", "nor s3://BUCKET/PREFIX"),
        ("hf://maker/mugs", "hf://maker/mugs is no dataset that the Hub shows you.*HF_TOKEN"),
        ("hf://maker/cups@v9", "revision v9 is not in maker/cups"),
        ("hf://maker/cups/dta", "hf://maker/cups@main/dta does not exist"),
        ("hf://maker/cups/meta", r"^hf://maker/cups@\w{40}/meta is no dataset that robomill reads"),
    ],
)
def test_a_wrong_address_is_refused_and_not_pinned(remote, source, message):
    with pytest.raises(SourceError, match=message):
        remote.plan(f"dataset.source={source}")
    assert not list(remote.results.glob("planner/revisions/*"))


@pytest.mark.parametrize(
    ("kind", "message"),
    [("gated", "is gated.*huggingface.co/datasets/maker/cups"), ("private", "for a private one")],
)
def test_a_closed_repository_opens_with_a_token(remote, hub, monkeypatch, kind, message):
    setattr(hub, kind, True)
    with pytest.raises(SourceError, match=message):
        remote.plan(SOURCE)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    execute(job := fetch_jobs(remote)[0], fetch.run)
    assert datasets.video_file(job.out / "files", 0).exists()
    assert not any(hub.token.encode() in body for body in files_in(remote.results).values())


@pytest.mark.parametrize("name", ["../up.txt", "meta/../../up.txt", "/top.txt", "a//b.txt", "meta"])
def test_names_that_no_folder_could_hold_are_refused(remote, hub, name):
    hub.commit(REPOSITORY, files_in(remote.data) | {name: b"text"})
    with pytest.raises(SourceError, match=r"no plain path within|both as a file and as a folder"):
        remote.plan(SOURCE)
    assert not hub.downloads


def test_too_many_files_are_refused(remote, monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_FILES", 5)
    with pytest.raises(SourceError, match="has over 5 files"):
        remote.plan(SOURCE)
