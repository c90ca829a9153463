"""The report's part on the dataset, made without a training."""

import base64
import io
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import datasets
from support.datasets import LENGTHS, TASKS
from support.earlier import forget

from robomill.artifacts.job import Job
from robomill.data.episode import Finding
from robomill.data.store.verdicts import Verdict, read_verdicts, write_findings, write_verdicts
from robomill.report.dataset import dataset_facts
from robomill.report.histograms import BINS, Histogram, length_histogram
from robomill.report.pages import render

BARE = ["model.text=false", "model.tasks.world_model=0"]


def report_job(project, *changes):
    plan = project.plan(*changes)
    for step in {"captions", "filter"} & {spec.step for spec in plan.specs.values()}:
        project.build(step, *changes)
    return Job.read(plan.results.write_spec(plan.specs[plan.links["report"]]))


def shown(job):
    """The facts of each source, and the page."""
    facts = dataset_facts(job)
    return facts["sources"], render("dataset.html", **facts)


def words(page):
    return " ".join(re.sub(r"<[^>]*>", "", page).split())


def overrule(job, changes):
    """`changes` has new fields for the verdicts of some episodes."""
    forget(job.input("filter"))
    verdicts = read_verdicts(job.input("filter"))
    write_verdicts(
        job.input("filter"), [replace(v, **changes.get(v.episode, {})) for v in verdicts]
    )


def test_drops_are_grouped_by_kind_with_their_own_thumbnails(project):
    datasets.write_v2(project.data, (*LENGTHS, 3, 4, *[15] * 14))
    for episode in (0, 7):
        datasets.video_file(project.data, episode).unlink()
    keys = ["filter.exclude=[2]", "filter.max_dropped=0.3", "dataset.shard_size=8"]
    (source,), page = shown(report_job(project, *keys))
    assert {group.kind: [e for e, _ in group.shown] for group in source["dropped"]} == {
        "missing_file": [0, 7],
        "too_short": [4, 5],
        "filter.exclude": [2],
    }
    assert (source["sides"]["dropped"], source["frames"]["dropped"]) == (5, 12 + 15 + 3 + 4 + 16)
    assert "episode_000007.mp4 is missing" in page
    pictures = re.findall(r'jpeg;base64,([^"]*)" alt="Frames of episode (\d+)', page)
    assert {episode for _, episode in pictures} >= {"2", "4", "5"}
    for content, episode in pictures:
        strip = np.array(Image.open(io.BytesIO(base64.b64decode(content))))
        assert datasets.numbers_in(strip[None, :, : len(strip)]) == [(int(episode), 0)]


def test_histograms_count_the_rows_that_are_left_of_each_side(project):
    action = np.random.default_rng(0).normal(size=(sum(LENGTHS), 4))
    action[0] = 1000  # trimmed
    action[-1] = -1000  # dropped
    action[:, 2:] = 0.25
    action[12:19, 3] = 1  # half of the held-out episode
    source = datasets.write_zarr(project.folder / "arm", action=action)
    job = report_job(project, f"dataset.source={source}", "filter.exclude=[3]", *BARE)
    overrule(job, {0: {"start": 2, "stop": 11}})
    (source,), page = shown(job)
    sides = [np.concatenate([action[2:11], action[26:42]]), action[12:26]]
    channels = source["kept"]["columns"]["action"].shown
    for number in (0, 1, 3):
        training, held_out = (rows[:, number] for rows in sides)
        edges = np.histogram_bin_edges(np.concatenate([training, held_out]), BINS)
        found = channels[number].histogram
        assert (found.low, found.high) == (edges[0], edges[-1])
        assert found.counts.tolist() == [
            np.histogram(values, edges)[0].tolist() for values in (training, held_out)
        ]
        outside = (held_out < training.min()) | (held_out > training.max())
        assert channels[number].beyond == pytest.approx(outside.mean())
    assert "Constant: 2 = 0.25 " in words(page) and " 3 constant in training" in words(page)
    assert "2 frames at starts and 1 at ends: 7%" in words(page) and "held out below" in words(page)
    assert (source["frames"]["train"], source["kept"]["median"]) == (9 + 16, 14)


def test_each_source_has_its_own_channels_and_texts(project):
    lab = datasets.write_zarr(project.folder / "lab", action=np.full((sum(LENGTHS), 5), 70.0))
    job = report_job(project, f"+dataset.others.lab.source={lab}", "dataset.others.lab.fps=10")
    (main, other), page = shown(job)
    assert main["kept"]["columns"]["action"].shown[1].histogram.high == 17
    assert other["kept"]["columns"]["action"].flat == [([0, 1, 2, 3, 4], "70")]
    assert other["about"].columns["state"].name == "state"
    assert [source["kept"]["texts"].lacking for source in (main, other)] == [0, 4]
    assert "4 of 4 kept episodes have no text, and got captions.default" in words(page)


def test_prompts_are_counted_by_episode_in_the_rows_that_are_left(project):
    datasets.edit_table(
        datasets.data_file(project.data, 0), task_index=lambda _: [0] * 4 + [1] * 4 + [0] * 4
    )
    path = project.data / "meta/episodes.jsonl"
    path.write_text(path.read_text().replace(f'"{TASKS[0]}"', f'"{TASKS[0]}", "{TASKS[1]}"', 1))
    job = report_job(project, "captions.template=Do {task}")
    stack, drawer = (f"Do {task}" for task in TASKS)
    for rows, expected in [
        ((0, 12), {(stack, 2, 0), (drawer, 2, 1)}),
        ((0, 4), {(stack, 2, 0), (drawer, 1, 1)}),
        ((4, 8), {(stack, 1, 0), (drawer, 2, 1)}),
    ]:
        overrule(job, {0: {"start": rows[0], "stop": rows[1]}})
        (source,), _ = shown(job)
        assert set(source["kept"]["texts"].commonest) == expected


def test_a_model_with_no_text_gets_the_tasks_shown_and_all_text_stays_text(project):
    root = shutil.move(project.data, project.folder / "a<i>b")
    datasets.add_camera(root, "<u>")
    shutil.rmtree(root / "videos/chunk-000/<u>")
    job = report_job(project, f"dataset.source='{root}'", *BARE)
    write_findings(job.input("filter"), [(0, Finding("odd", "warning", "<s>cut</s>"))])
    overrule(job, {3: {"kept": False, "split": None, "reason": "<q> is 3", "cause": "odd"}})
    _, page = shown(job)
    assert "Tasks 2 distinct, which the model does not take" in words(page)
    for text in ("a<i>b", "<u>", "<s>cut", "<q>", "<b>drawer"):
        assert text not in page and text.replace("<", "&lt;").replace(">", "&gt;") in page


def test_a_dataset_of_pictures_alone_has_counts_and_lengths(project):
    for episode, length in enumerate(LENGTHS):
        path = project.folder / f"clips/{episode}.mp4"
        datasets.write_video(path, datasets.pictures_of(episode, length))
    _, page = shown(report_job(project, f"dataset.source={path.parent}", *BARE))
    assert page.count("<svg") == 1
    assert "Training 3 46 4.6 s Held out 1 14 1.4 s" in words(page)
    assert words(page).endswith("Tasks none")


def test_long_lists_are_cut_and_say_where_the_rest_is(project):
    count = 80
    action = np.random.default_rng(0).random((5 * count, 70))
    source = datasets.write_zarr(project.folder / "arm", [5] * count, action=action)
    job = report_job(project, f"dataset.source={source}", "dataset.shard_size=64", *BARE)
    dropped = {"kept": False, "split": None, "reason": "long " * 1000, "cause": "odd"}
    overrule(job, dict.fromkeys(range(40), dropped))
    write_findings(job.input("filter"), [(e, Finding("dim", "warning", "")) for e in range(count)])
    _, page = shown(job)
    assert page.count("<b>Episode ") == 1 + 6 + 3
    assert "28, 29 and 10 more. All are in filter/episodes.parquet" in words(page)
    assert "65, 66 and 13 more. All are in filter/findings.parquet" in words(page)
    assert "The other 6 channels are in" in page
    assert len(page) < 100_000


def test_a_note_rebuilds_the_report_but_the_sources_place_does_not(project):
    plain = project.plan().links["report"]
    datasets.add_camera(project.data, "side")
    shutil.rmtree(project.data / "videos/chunk-000/side")
    noted = project.plan().links["report"]
    copy = shutil.copytree(project.data, project.folder / "copy")
    assert plain != noted == project.plan(f"dataset.source={copy}").links["report"]


@pytest.mark.parametrize("lengths", [[7], [7, 7], range(10, 50), range(10, 130), [1, 10**6]])
def test_evenly_spread_lengths_fill_their_bins_evenly(lengths):
    verdicts = [Verdict(0, n + 3, True, "train", None, "main", 1, n + 1) for n in lengths]
    training, held_out = length_histogram(verdicts).counts
    assert training.sum() == len(lengths) and not held_out.any()
    assert len(training) <= BINS and len(set(training) - {0}) == 1


def test_a_rare_value_shows_and_close_ends_are_told_apart():
    histogram = Histogram(10000.0, 10000.25, np.array([[10**6, 0, 1], [0, 0, 0]]))
    assert re.findall(r"V(-?\d+)h", histogram.bars(0, -40)) == ["-40", "0", "-1"]
    assert histogram.ends == ["10000", "10000.25"]
