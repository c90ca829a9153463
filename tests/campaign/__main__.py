"""Kills the pipeline, fills its disk and truncates its files. docs/faults.md has the method.

    PYTHONPATH=tests python -m campaign FOLDER

Each outcome is appended to FOLDER/trials.jsonl. The same command does those that have not passed.
"""

import argparse
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from random import Random

from campaign import trials
from campaign.pipeline import FaultError, Pipeline

KINDS = {
    "kills": (trials.kill, trials.places, 50),
    "fills": (trials.fill, trials.places, 19),
    "truncations": (trials.truncate, trials.files, 33),
}
ROWS = {
    ("kills", "all"): "SIGKILL to every process",
    ("kills", "Snakemake"): "SIGKILL to Snakemake alone",
    ("kills", "job"): "SIGKILL to a job alone",
    ("kills", "launcher"): "SIGKILL to torchrun alone",
    ("kills", "rank"): "SIGKILL to a rank alone",
    ("fills", "disk"): "A full disk",
    ("fills", "limit"): "A limit on the size of files",
    ("truncations", None): "A truncated file",
}
FAILED = "failed"
MOST_MISSES = 20


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="trials at a time, a core each")
    for kind, (_, _, number) in KINDS.items():
        parser.add_argument(f"--{kind}", type=int, default=number, help=f"default: {number}")
    options = parser.parse_args()
    pipeline = Pipeline(options.folder.resolve())
    log = pipeline.home / "trials.jsonl"
    log.touch()
    earlier = {trial["name"]: trial for trial in map(json.loads, log.read_text().splitlines())}

    def outcome_of(name, kind, place):
        if name in earlier and earlier[name]["outcome"] != FAILED:
            return earlier[name]
        trial = attempt(pipeline, name, kind, place)
        with log.open("a") as file:
            file.write(json.dumps(trial) + "\n")
        print(f"{name}, {place}: {trial['outcome']}", trial.get("fault", ""), file=sys.stderr)
        return trial

    with ThreadPoolExecutor(options.jobs) as pool:
        done = list(pool.map(lambda trial: outcome_of(*trial), drawn(pipeline, options)))
    print(tables(pipeline, done))
    sys.exit(any(trial["outcome"] == FAILED for trial in done))


def drawn(pipeline, options):
    """Places are dealt from a shuffled deck, so each comes up before any does again."""
    for kind, (_, deck_of, _) in KINDS.items():
        deck = deck_of(pipeline)
        Random(f"{options.seed} {kind}").shuffle(deck)
        for number, place in enumerate(islice(cycle(deck), getattr(options, kind))):
            yield f"{kind}-{options.seed}-{number}", kind, place


def attempt(pipeline, name, kind, place):
    """The folder of a trial that fails is kept, with all output in output.log."""
    folder = pipeline.home / name
    for misses in range(MOST_MISSES):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        facts = {"name": name, "kind": kind, "place": place, "misses": misses}
        try:
            outcome = KINDS[kind][0](pipeline, folder, place, Random(f"{name} {misses}"), facts)
        except trials.MissedError:
            continue
        except FaultError as fault:
            return facts | {"outcome": FAILED, "fault": str(fault)}
        shutil.rmtree(folder)
        return facts | {"outcome": outcome}
    return facts | {
        "outcome": FAILED,
        "fault": "No fault that was drawn got in the pipeline's way.",
    }


def tables(pipeline, done):
    rows = [["Fault", "Trials", "Went on", "Named, then rebuilt", "Failed"], ["---"] * 5]
    for key, title in ROWS.items():
        ends = [t["outcome"] for t in done if (t["kind"], t.get("victim")) == key]
        rows.append([title, len(ends), *map(ends.count, (trials.WENT_ON, trials.NAMED, FAILED))])
    rows += [[], ["Place", "Kills", "Out of space"], ["---"] * 3]
    for place in dict.fromkeys(trials.places(pipeline)):
        kinds = [trial["kind"] for trial in done if trial["place"] == place]
        rows.append([place, kinds.count("kills"), kinds.count("fills")])
    return "\n".join(f"| {' | '.join(map(str, row))} |" if row else "" for row in rows)


if __name__ == "__main__":
    main()
