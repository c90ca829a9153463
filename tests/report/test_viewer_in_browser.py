"""The episode viewer in a real browser, offline and from file://."""

import io
import shlex
import shutil
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect
from support import content, datasets, lerobot
from support.browser import PATIENCE, SPILLS, chromium
from support.viewer import check, renumber

pytestmark = pytest.mark.slow
expect.set_options(timeout=PATIENCE)
# As each move of the cursor is painted, this notes its frame and the 4 x 4 squares in each video.
WATCH = """() => {
    window.seen = [];
    const pen = new OffscreenCanvas(64, 64).getContext('2d', {willReadFrequently: true});
    const squares = video => {
        pen.drawImage(video, 0, 0, 64, 64);
        const at = n => pen.getImageData(8 + 16 * (n % 4), 8 + 16 * (n >> 2), 1, 1).data[0];
        return Array.from({length: 16}, (_, n) => at(n) > 120);
    };
    const timeline = document.getElementById('timeline');
    const note = () => seen.push(
        [+timeline.ariaValueNow, [...document.querySelectorAll('video')].map(squares)]);
    new MutationObserver(() => requestAnimationFrame(note))
        .observe(timeline, {attributeFilter: ['aria-valuenow']});
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@contextmanager
def opened(browser, source, file):
    """Writes the page and opens it. Any error, dialog or request to the network fails the test."""
    assert check(source, "--html", file).exit_code in (0, 1)
    faults = []
    with browser.new_context(offline=True, viewport={"width": 1300, "height": 900}) as context:
        context.set_default_timeout(PATIENCE)
        page = context.new_page()
        page.on("request", lambda own: own.url.startswith("http") and faults.append(own.url))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda box: (faults.append(box.message), box.dismiss()))
        page.goto(file.as_uri())
        yield page
    assert faults == []


def row(page, episode):
    return page.locator(f'.row[data-id="{episode}"]')


def ids(page):
    return page.locator(".row strong").all_inner_texts()


def wait_for_frame(page, frame):
    expect(page.locator("#timeline")).to_have_attribute("aria-valuenow", str(frame))
    expect(page.locator("#clock")).to_contain_text(f"frame {frame}")


def on_screen(page):
    """The (episode, frame) that a screenshot shows in each camera."""
    shots = [Image.open(io.BytesIO(own.screenshot())) for own in page.locator("video").all()]
    return datasets.numbers_in(np.array([own.convert("RGB").resize((64, 64)) for own in shots]))


def excluded(project, override):
    project.robomill("run", *project.overrides(override), "--", "--until", "filter")
    verdicts = pd.read_parquet(project.latest / "filter/episodes.parquet")
    return verdicts[verdicts["cause"] == "filter.exclude"]["episode"].tolist()


def test_it_plays_seeks_by_a_trace_and_its_ticks_drop_episodes_from_a_run(browser, project):
    shutil.rmtree(project.data)
    lerobot.write_clean(project.data, "v3.0")
    with opened(browser, project.data, project.folder / "look.html") as page:
        row(page, 2).click()
        wait_for_frame(page, 0)
        page.evaluate(WATCH)
        page.get_by_role("button", name="Play").click()
        page.wait_for_function("seen.length >= 12")
        page.keyboard.press("Space")
        expect(page.locator("#play")).to_have_text("Play")
        for frame, cameras in page.evaluate("seen"):
            assert np.packbits(cameras, axis=1).tolist() == [[2, frame], [66, frame]]

        lane = page.locator("#traces .lane", has_text="action[1]")  # it counts the frames
        trace = lane.locator("path").bounding_box()
        for frame in (17, 15, 16, 29, 0, 1):  # on both sides of a keyframe, and at the ends
            x = trace["x"] + trace["width"] * frame / 29
            page.mouse.click(x, trace["y"] + trace["height"] / 2)
            wait_for_frame(page, frame)
            assert on_screen(page) == [(2, frame), (66, frame)]
            assert float(lane.locator(".value").inner_text()) == frame
        page.keyboard.press("ArrowRight")
        wait_for_frame(page, 2)

        page.keyboard.press("x")
        row(page, 0).get_by_role("checkbox").check()
        page.reload()
        expect(page.locator("#title")).to_have_text("Episode 2")
        (override,) = shlex.split(page.input_value("#override"))
    assert override == "filter.exclude=[0,2]"
    assert excluded(project, override) == [0, 2]


def test_ids_beyond_a_float_stay_exact_when_pasted_or_saved(browser, project):
    odd = [2**53 + 1, 1_700_000_000_123_456_789]
    for old, new in zip((1, 2), odd, strict=True):
        renumber(project.data, old, new)
    with opened(browser, project.data, project.folder / "look.html") as page:
        assert ids(page) == ["0", "3", *map(str, odd)]
        for episode in reversed(odd):
            row(page, episode).get_by_role("checkbox").check()
        row(page, odd[0]).click()
        wait_for_frame(page, 0)
        assert on_screen(page) == [(1, 0)]
        with page.expect_download() as download:
            page.get_by_role("button", name="Save").click()
        download.value.save_as(saved := project.folder / download.value.suggested_filename)
        page.get_by_role("button", name="Copy").click()
        page.locator("#search").press("ControlOrMeta+v")
        (pasted,) = shlex.split(page.input_value("#search"))
    for override in (pasted, f"filter.exclude={saved}"):
        verdicts = content.verdicts(project, override)
        assert verdicts.index[verdicts["cause"] == "filter.exclude"].tolist() == odd


def test_a_tick_does_not_pass_to_another_recording_with_its_id(browser, tmp_path):
    data = datasets.write_v2(tmp_path / "data", [6, 6])
    with opened(browser, data, file := tmp_path / "look.html") as page:
        page.locator("#tick-shown").check()
        content.set_rows(data, 0, range(50, 56))
        check(data, "--html", file)
        page.reload()
        expect(page.locator("#override")).to_have_value("'filter.exclude=[1]'")


def test_search_sorting_and_findings(browser, tmp_path):
    data = datasets.write_v2(tmp_path / "data", [30, 40, 20, 35], tasks=["lift 3 cups", "wipe"])
    content.refilm(data, 1, [None if frame in (10, 11) else frame for frame in range(40)])
    datasets.video_file(data, 2).unlink()
    with opened(browser, data, tmp_path / "look.html") as page:
        for words, found in {"WIPE": "13", "wipe black": "1", "003": "3", "3": "023"}.items():
            page.fill("#search", words)
            assert ids(page) == list(found)
        page.fill("#search", "")
        for order, found in {"shortest": "2031", "findings": "2103", "task": "0213"}.items():
            page.select_option("#sort", order)
            assert ids(page) == list(found)
        page.select_option("#show", "With findings")
        page.check("#tick-shown")
        assert page.input_value("#override") == "'filter.exclude=[1,2]'"

        row(page, 1).click()
        wait_for_frame(page, 0)
        track, mark = (page.locator(own).bounding_box() for own in ("#timeline", "#timeline .mark"))
        assert (mark["x"] - track["x"]) / track["width"] == pytest.approx(10 / 40, abs=0.002)
        assert mark["width"] / track["width"] == pytest.approx(2 / 40, abs=0.002)
        page.get_by_role("button", name="black_frames").click()
        wait_for_frame(page, 10)
        expect(page.locator("figure .flags")).to_have_text("black_frames")
        row(page, 2).click()
        expect(page.locator("figure.absent")).to_be_visible()
        expect(page.locator("#findings")).to_contain_text("episode_000002.mp4 is missing")

        shutil.rmtree(tmp_path / "look_files")
        row(page, 1).click()
        expect(page.get_by_role("alert")).to_contain_text("Keep the folder look_files beside")


@pytest.mark.parametrize("has_camera", [True, False])
def test_it_plays_video_alone_and_traces_alone(browser, tmp_path, has_camera):
    if has_camera:
        datasets.write_video(tmp_path / "data/clip.mp4", datasets.pictures_of(5, 12))
    else:
        datasets.write_v2(tmp_path / "data")
        lerobot.edit_features(tmp_path / "data", {datasets.CAMERA: None})
    with opened(browser, tmp_path / "data", tmp_path / "look.html") as page:
        page.keyboard.press("Space")
        page.wait_for_function("document.getElementById('timeline').ariaValueNow > 3")
        assert page.locator("video").count() == has_camera
        assert page.locator("#traces .lane").count() == (0 if has_camera else 2)


def test_hostile_text_stays_text(browser, tmp_path):
    def markup(name):
        return f"{name}\"'><img src=x onerror=alert(1)>&amp;<!--<script>{{{{7}}}}"

    caption, camera = markup("caption") + "</script>\u2028", markup("camera")
    data = datasets.write_v2(tmp_path / markup("folder"), tasks=[caption, caption])
    datasets.add_camera(data, camera)
    names = {"names": ["__proto__", markup("channel"), markup("constant")]}
    lerobot.edit_features(data, {"action": datasets.features_of(data)["action"] | names})
    datasets.add_language(data, {0: [datasets.entry("subtask", markup("subtask"), timestamp=0.0)]})
    with opened(browser, data, tmp_path / f"{markup('page')} #%é?.html") as page:
        wait_for_frame(page, 0)
        text = page.inner_text("body")
        for name in ("caption", "camera", "folder", "channel", "constant", "subtask"):
            assert markup(name) in text
        assert f"{camera} shows the same video" in text
        assert page.title() == f"{markup('folder')}: episodes"
        assert page.locator("img:not(.poster), [onerror]").count() == 0
        page.fill("#search", markup("caption"))
        assert len(ids(page)) == 4
        page.set_viewport_size({"width": 375, "height": 700})
        page.wait_for_function(f"!({SPILLS})")
