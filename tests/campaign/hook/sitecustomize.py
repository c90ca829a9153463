"""Freezes a process of the pipeline at a chosen moment. Python imports this file as it starts.

Moments are counted in operations on the files of the results, so none is spent on imports, and a
seed means much the same ones on any machine. Without a place to freeze in, it lists them all.
"""

import json
import os
import signal
import sys
import threading
from itertools import count
from pathlib import Path

PATH_ARGUMENT = {"open": 0, "os.remove": 0, "os.rename": 1, "os.link": 1, "os.symlink": 1}


def role_of(words):
    if "robomill.steps" in words:
        return Path(words[-1]).parent.name
    if "robomill.training" in words:
        return "rank"
    return "planning" if "run" in words else None


def watch(role, results, record, place=None, number=0, delay=0):
    numbers = count()

    def note(text):
        with Path(record).open("a") as file:
            file.write(json.dumps(text) + "\n")

    def freeze(operation):
        note({"pid": os.getpid(), "after": operation})
        os.kill(os.getpid(), signal.SIGSTOP)

    def hook(event, arguments):
        if event not in PATH_ARGUMENT or isinstance(path := arguments[PATH_ARGUMENT[event]], int):
            return
        path = str(Path(os.fsdecode(path)).absolute())
        only_reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_prelude = only_reads and ("/specs/" in path or path.endswith("/manifest.json"))
        if not path.startswith(results) or path.endswith(".lock") or is_prelude:
            return
        here = role
        if role == "rank":
            saves = "/checkpoints/." in path
            here = "saving" if saves else "loading" if only_reads else "stepping"
        if place is None:
            note(here)
        elif here == place and next(numbers) == number:
            operation = f"{event} {path.removeprefix(results)}"
            if delay:  # which reaches into computing, and into the writes of compiled libraries
                timer = threading.Timer(delay, freeze, [operation])
                timer.daemon = False
                timer.start()
            else:
                freeze(operation)

    sys.addaudithook(hook)


if (order := os.environ.get("CAMPAIGN_HOOK")) and (role := role_of(sys.orig_argv)):
    order = json.loads(order)
    wanted = order.get("place", role)
    is_wanted = wanted == role or (role == "rank" and wanted in ("loading", "stepping", "saving"))
    if is_wanted and ("place" not in order or not Path(order["record"]).exists()):
        watch(role, **order)
