"""How long `robomill runs` takes for many runs: `python benchmarks/listing.py`.

One small run is trained and scored. The others are copies of it under other ids, each with its own
learning rate and seed, and with a long log. Every figure is that of a new process, start-up
included. The first run downloads google-t5/t5-small.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from planning import TINY, Case, finish
from recordings import write_dataset

from robomill.artifacts.invocations import INVOCATIONS, Invocation, record_invocation
from robomill.artifacts.manifest import read_manifest, write_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.run import METRICS
from robomill.artifacts.spec import HASH_DIGITS, digest, own_folder

ROBOMILL = str(Path(sys.executable).with_name("robomill"))
LOGGED_STEPS = 2000


def multiply(results: Results, count: int) -> None:
    """Replaces the only run and its evaluation by `count` of each."""
    (target,), (scores,) = results.artifacts("train"), results.artifacts("evaluate")
    train, evaluate = (read_manifest(results.folder(a)).spec for a in (target, scores))
    run, log = own_folder(target), results.folder(target) / METRICS
    last = json.loads(log.read_text().splitlines()[-1])
    log.write_text(f"{json.dumps(last)}\n" * LOGGED_STEPS)
    for number in range(count):
        lr, seed, name = 1e-5 * (1 + number // 5), number % 5, digest(number)
        new_run, new_scores = (old[:-HASH_DIGITS] + name for old in (run, scores))
        new_target = target.replace(run, new_run)
        config = train.config | {"seed": seed, "train": train.config["train"] | {"lr": lr}}
        for old, new in ((run, new_run), (scores, new_scores)):
            source, copy = results.folder(old), results.folder(new)
            shutil.copytree(source, copy, symlinks=True, copy_function=os.link)
        for spec in (
            replace(train, id=new_target, config=config),
            replace(evaluate, id=new_scores, inputs=evaluate.inputs | {"train": [new_target]}),
        ):
            (results.folder(spec.id) / "manifest.json").unlink()
            write_manifest(results.folder(spec.id), spec, time.monotonic())
            results.write_spec(spec)
        overrides = [f"train.lr={lr:g}", f"seed={seed}"]
        asked = Invocation(experiment="demo", overrides=overrides, date="", scored_by=[new_scores])
        record_invocation(results, new_target, asked)
    for original in (run, scores):
        shutil.rmtree(results.folder(original))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder in which the runs are reused")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as temporary:
        case = Case((options.keep or Path(temporary)).absolute() / f"runs-{options.runs}", [])
        if not (case.results.root / INVOCATIONS).exists():
            write_dataset(case.folder / "data", "v3.0", 8, TINY)
            finish(case)
            multiply(case.results, options.runs)
        print("| Runs | Command | CPU s | Wall s | Load |")
        print("|---" * 5 + "|")
        for words, expected in (
            (["runs"], f"\n{options.runs} finished."),
            (["runs", "--json"], digest(options.runs - 1)),
        ):
            costs = sorted(case.run([ROBOMILL, *words], expected) for _ in range(options.repeats))
            cost = costs[options.repeats // 2]
            figures = f"{cost.cpu_seconds:.2f} | {cost.wall_seconds:.2f} | {cost.load:.1f}"
            print(f"| {options.runs} | `robomill {' '.join(words)}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
