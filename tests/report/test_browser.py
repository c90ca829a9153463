"""The pages in a real browser: videos play, nothing is fetched, and users' text stays text."""

import json
import shutil

import pytest
from support import datasets
from support.browser import chromium, visit
from support.comparing import Untrained, compare, member
from support.errands import TASK
from support.loops import REACH
from support.project import MICRO, Project
from support.speaking import BRIEF, LOOP, Speaking

pytestmark = pytest.mark.slow


def markup(name):
    """It has no slash, so that a file can have it in its name."""
    return f"{name}\"'><img src=x onerror=alert(1)>&amp;<script>"


CAPTION = markup("caption") + "alert(2)</script>"
CAMERA, FOLDER = f"observation.images.{markup('camera')}", markup("folder")


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("pages"))
    datasets.write_v2(project.data, tasks=[CAPTION, CAPTION])
    datasets.add_camera(shutil.copytree(project.data, project.folder / FOLDER), CAMERA)
    return project


@pytest.fixture(scope="module")
def world(project):
    keys = [f"dataset.source={project.folder / FOLDER}", "model.views=2", "text.length=64"]
    return [*keys, "horizon.frames=6", "horizon.videos=1", "validation.first_samples=1"]


@pytest.fixture(scope="module")
def autoregressive(project):
    """A policy with rollouts, and with dreams in an untrained world."""
    words = [f"dataset.source={project.data}", *MICRO, "model.text=false", "train.steps=0"]
    last = {word.partition("=")[0]: repr(word) for word in words}
    return [
        *["model=flashwam", "model.expert.width=24", "model.expert.ffn_width=32"],
        *[f"rollouts.environment={REACH}", "rollouts.episodes=2", "rollouts.videos=1"],
        *["dream.world=demo", f"dream.world.overrides=[{','.join(last.values())}]"],
        *["dream.judge=support.judges.Brightness", "dream.max_steps=8", "dream.episodes=2"],
    ]


def test_a_broken_page_is_found_out(browser, tmp_path):
    page = tmp_path / "broken.html"
    page.write_text(f"<video src='data:video/mp4,' autoplay muted></video><a href=#x></a>{CAPTION}")
    faults = "\n".join(visit(browser, page, tmp_path).faults)
    for fault in ["video 0", "image 0", "request: file:", "dialog: 1", "active: <script"]:
        assert fault in faults
    assert "cramped video 0" in faults and "link: #x" in faults


def test_a_world_models_report(browser, project, world, tmp_path):
    seen = visit(browser, project.build("report", *world).out / "index.html", tmp_path)
    assert (seen.faults, seen.videos) == ([], 3)
    assert f"from frame 6. {CAPTION}" in seen.text and f"Model, {CAMERA}" in seen.text
    assert str(project.folder / FOLDER) in seen.text
    assert seen.text.count(CAPTION) == 3  # of a clip, of a training sample, and among the prompts


def test_a_policys_report(browser, project, autoregressive, tmp_path):
    job = Untrained(project.folder).build("report", *autoregressive)
    seen = visit(browser, job.out / "index.html", tmp_path)
    assert (seen.faults, seen.videos) == ([], 3)
    assert seen.text.count("Closed loop in a world model") == 2  # in the contents too
    assert CAPTION in seen.text


def test_the_report_of_a_model_that_writes(browser, tmp_path_factory, tmp_path):
    project = Speaking.start(tmp_path_factory.mktemp("speaking"), episodes=4)
    for path in project.data.glob("meta/*.jsonl"):
        path.write_text(path.read_text().replace(json.dumps(TASK), json.dumps(CAPTION)))
    keys = [*BRIEF, *LOOP, "rollouts.episodes=1", "rollouts.max_steps=5", "language.length=192"]
    seen = visit(browser, project.build("report", *keys).out / "index.html", tmp_path)
    assert (seen.faults, seen.videos) == ([], 1)
    assert "It wrote:" in seen.text and f"User: {CAPTION}" in seen.text
    page = compare(project, [({"seed": seed}, member(project, *keys)) for seed in "01"])
    seen = visit(browser, page / "index.html", tmp_path)
    assert (seen.faults, seen.videos) == ([], 2) and "commonest subtask" in seen.text


def test_the_comparison(browser, project, world, autoregressive, tmp_path):
    kinds = {
        CAPTION: member(project, *world),
        "b": member(Untrained(project.folder), *autoregressive),
    }
    key, name = markup("key"), markup("</title>")
    members = [({key: kind, "seed": seed}, ids) for kind, ids in kinds.items() for seed in "01"]
    seen = visit(browser, compare(project, members, name) / "index.html", tmp_path)
    assert (seen.faults, seen.videos) == ([], 10)
    assert f"{key}={CAPTION},seed=1" in seen.text and seen.title.startswith(name)
