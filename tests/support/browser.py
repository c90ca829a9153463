"""Opens a page in Chromium as someone would who was sent that file alone."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]
PATIENCE = 120_000  # ms
# Chromium starts a video only when it is in view. Nothing here calls play().
PLAYS = """async (video, patience) => {
    video.scrollIntoView();
    const never = new Promise(end => setTimeout(end, video.error ? 0 : patience, false));
    const shown = () => new Promise(end => video.requestVideoFrameCallback((_, f) => end(f)));
    const advances = async () => {
        const first = await shown();
        while ((await shown()).mediaTime === first.mediaTime);
        return video.videoWidth > 0 && video.clientWidth > 0 && video.clientHeight > 0;
    };
    return Promise.race([advances(), never]);
}"""
DECODES = "image => image.decode().then(() => image.naturalWidth > 0, () => false)"
ACTIVE = """() => [...document.querySelectorAll('*')]
    .filter(e => e.tagName === 'SCRIPT' || e.getAttributeNames().some(n => n.startsWith('on')))
    .map(e => e.outerHTML)"""
# Chromium's controls take the lowest 72 px of a player.
CRAMPED = """video => {
    const {width, height} = video.getBoundingClientRect();
    const scale = Math.min(width / video.videoWidth, height / video.videoHeight);
    const isAtTop = getComputedStyle(video).objectPosition.endsWith(' 0%');
    const isLarge = width >= Math.max(Math.min(video.videoWidth, document.body.clientWidth), 320);
    return !(isAtTop && isLarge && height - scale * video.videoHeight > 71);
}"""
DEAD_LINKS = """() => [...document.links].map(link => link.getAttribute('href'))
    .filter(href => !href.startsWith('#') || !document.getElementById(href.slice(1)))"""
SPILLS = "document.documentElement.scrollWidth > document.documentElement.clientWidth"


@dataclass
class Visit:
    text: str
    title: str
    videos: int
    faults: list[str]


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET, timeout=PATIENCE)


def visit(browser, file, empty_folder):
    url, faults = shutil.copyfile(file, empty_folder / "page.html").as_uri(), []

    def asked(request):
        if request.url != url and not request.url.startswith("data:"):
            faults.append(f"request: {request.url}")

    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("request", asked)
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("pageerror", lambda error: faults.append(f"error: {error}"))
        page.on("dialog", lambda box: (faults.append(f"dialog: {box.message}"), box.dismiss()))
        page.goto(url, timeout=PATIENCE)
        page.evaluate("document.querySelectorAll('details').forEach(own => own.open = true)")
        videos, images = page.query_selector_all("video"), page.query_selector_all("img")
        faults += [f"video {n}" for n, v in enumerate(videos) if not v.evaluate(PLAYS, PATIENCE)]
        faults += [f"cramped video {n}" for n, v in enumerate(videos) if v.evaluate(CRAMPED)]
        faults += [f"link: {href}" for href in page.evaluate(DEAD_LINKS)]
        faults += [f"image {n}" for n, image in enumerate(images) if not image.evaluate(DECODES)]
        faults += [f"active: {element}" for element in page.evaluate(ACTIVE)]
        page.set_viewport_size({"width": 375, "height": 700})
        faults += ["wider than a phone"] if page.evaluate(SPILLS) else []
        return Visit(page.inner_text("body"), page.title(), len(videos), faults)
