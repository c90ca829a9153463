"""What `robomill check --html` costs for many episodes: `python benchmarks/viewer.py`.

It generates a LeRobot dataset, checks it without and with the page, and uses the page in Chromium.
The browser's times are wall times, each up to the next frame that it draws.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from recordings import Content, fades, write_dataset

SHORT = Content(
    cameras=["observation.images.top", "observation.images.wrist"],
    size=(96, 128),
    rows=(20, 40),
    tasks=[f"put object {number} in the drawer" for number in range(50)],
    film=fades,
)
# Runs a statement, waits until an episode's first frame is drawn, and gives the milliseconds.
TIMED = """async statement => {
    const start = statement ? performance.now() : 0;
    eval(statement);
    do await new Promise(requestAnimationFrame); while (player?.shown !== 0);
    await new Promise(setTimeout);
    return performance.now() - start;
}"""
ACTIONS = {
    "Open the page": "",
    "Search": "byId('search').value = 'object 7'; updateList()",
    "Sort all by task": "byId('search').value = ''; byId('sort').value = 'task'; updateList()",
    "Open another episode": "openEpisode(episodes.at(-1))",
    "Tick all": "byId('tick-shown').click()",
}


def check(*words: str | Path) -> str:
    """Runs `robomill check`, and describes its time."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    program = Path(sys.executable).with_name("robomill")
    subprocess.run([program, "check", *words], stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    used = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"{used:.0f} s of CPU, {time.perf_counter() - start:.0f} s of wall time"


def megabytes(folder: Path) -> str:
    """Describes the size of all files in a folder."""
    return f"{sum(own.stat().st_size for own in folder.rglob('*') if own.is_file()) / 1e6:.0f} MB"


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=5000)
    parser.add_argument("--keep", type=Path, help="a folder in which the data is reused")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        home = (options.keep or Path(temporary)).absolute() / str(options.episodes)
        data, page = home / "data", home / "episodes.html"
        if not (data / "meta/info.json").exists():
            write_dataset(data, "v3.0", options.episodes, SHORT)
        print(f"| {options.episodes:,} episodes, {megabytes(data)} | Takes |\n|---|---|")
        print(f"| `check` | {check(data)} |", flush=True)
        print(f"| `check --html` | {check(data, '--html', page)} |")
        print(f"| The page | {page.stat().st_size / 1e6:.1f} MB |")
        print(f"| Its folder | {megabytes(home / 'episodes_files')} |", flush=True)
        with sync_playwright() as playwright:
            tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            tab.goto(page.as_uri())
            for name, statement in ACTIONS.items():
                print(f"| {name} | {tab.evaluate(TIMED, statement):.0f} ms |")


if __name__ == "__main__":
    main()
