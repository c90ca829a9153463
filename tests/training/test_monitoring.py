import gc
import gzip
import json
import random
import re
import threading
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.alone import world_of_one
from support.faulty_config import FAULTY
from support.processes import DEADLINE

from robomill.artifacts.job import Job
from robomill.artifacts.run import Run
from robomill.config.memory_search import largest_fit
from robomill.config.train_settings import TrainSettings
from robomill.config.training import MonitorConfig, WandbConfig
from robomill.training import loggers
from robomill.training.memory import MIB, Diagnostics, LeakDetector, describe_leak

GIB = 1024 * MIB


def first_leak(used, readings=400):
    floor, noise = LeakDetector(), random.Random(0)
    for step in range(10, 10 * readings, 10):
        if leak := floor.add(step, used(step) + noise.random() * 4 * MIB):
            return step, leak
    return None


@pytest.mark.parametrize(
    "used",
    [
        lambda step: GIB,
        lambda step: GIB + step % 70 * 10 * MIB,
        lambda step: GIB * (1 + (step > 500) + (step > 2000)),
        lambda step: GIB * (2 - 0.5 ** (step / 10)),
    ],
    ids=["flat", "a sawtooth", "two jumps", "settling"],
)
def test_memory_that_does_not_keep_rising_is_no_leak(used):
    assert first_leak(used) is None


@pytest.mark.parametrize(
    ("used", "rate", "by_step"),
    [
        (lambda step: GIB + step * MIB, MIB, 120),
        (lambda step: GIB + step * MIB / 50, MIB / 50, 1700),
        (lambda step: GIB + max(step - 3000, 0) * MIB, MIB, 3100),
        (lambda step: GIB + step // 200 * 100 * MIB, MIB / 2, 1700),
    ],
    ids=["fast", "slow", "late", "at each validation"],
)
def test_a_rising_floor_is_found_with_its_rate(used, rate, by_step):
    step, leak = first_leak(used)
    assert step <= by_step
    assert leak.bytes_per_step == pytest.approx(rate, rel=0.3)


def test_the_warning_projects_the_step_of_exhaustion():
    floor = LeakDetector()
    *_, leak = (floor.add(step, step * 100 * MIB) for step in range(1, 13))
    assert describe_leak("gpu", leak, 12, spare=5000 * MIB).endswith("runs out near step 62.")


def test_garbage_is_collected_at_its_steps(tmp_path, monkeypatch):
    diagnostics, collected = (
        Diagnostics(MonitorConfig(gc_every=3), world_of_one(), Run(tmp_path)),
        [],
    )
    for step in range(1, 8):
        monkeypatch.setattr(gc, "collect", partial(collected.append, step))
        with diagnostics.around(step):
            pass
    assert collected == [3, 6]


@pytest.mark.slow
def test_a_planted_leak_is_reported_for_each_rank_and_a_chosen_rank_is_profiled(finished):
    changes = [FAULTY, "parallel.ranks=2", "train.steps=16", f"resources.env.LEAK={20 * MIB}"]
    profile = ["monitor.ranks=[1]", "monitor.profile_every=16"]
    output = finished.call(finished.prepare(*changes, *profile)).output
    for rank in (0, 1):
        assert re.search(f"rank {rank}, host memory has risen.*runs out near step", output)
        used = finished.figures(f"host_mib/{rank}")
        assert used[13] - used[3] == pytest.approx(200, rel=0.2)
    (trace,) = finished.run.diagnostics.glob("trace-*")
    assert trace.name == "trace-step-16-rank-1.json.gz"
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert "aten::addmm" in {event["name"] for event in events}


@pytest.mark.parametrize(
    ("share", "fixed", "each", "expected"),
    [
        (64, 0.1, 0.001, 64),
        (64, 0.3, 0.03, 16),
        (36, 0.2, 0.042, 18),
        (7, 0.2, 0.15, 1),
        (1, 2, 1, 1),
        (8, 0.6, 0.04, 8),
    ],
)
def test_the_probe_finds_the_largest_batch_and_tries_none_too_large(share, fixed, each, expected):
    def load_of(size):
        assert size == 1 or fixed + each * size <= 1
        return fixed + each * size

    assert largest_fit(share, load_of, fixed) == expected


@pytest.mark.slow
def test_wandb_keeps_one_run_across_resumes(finished, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(finished.folder / "wandb"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    changes = ["wandb.project=robots", "wandb.mode=offline", "resources.env.TOKEN=secret", "seed=1"]
    for steps in (2, 4):
        finished.build("train", *changes, "validation.clips=3", f"train.steps={steps}")
    assert len(list(finished.run.folder.glob("wandb/offline-run-*/files/media/**/*.mp4"))) == 2 * 2
    files = sorted(finished.run.folder.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2
    assert files[0].name == files[1].name
    logged = []
    for path in files:
        for record in map(Record.FromString, wandb_records(path.read_bytes())):
            row = {
                (i.key or i.nested_key[0]): json.loads(i.value_json) for i in record.history.item
            }
            logged += [(row["step"], row["loss"])] if "loss" in row else []
        assert b"secret" not in path.read_bytes()
    assert logged == list(zip([1, 2, 3, 4], finished.figures("loss"), strict=True))


@pytest.mark.slow
def test_a_training_ends_though_wandb_has_stopped_answering(finished, monkeypatch, capfd):
    """The server lets the run begin, and from then on is unavailable."""

    class Failing(BaseHTTPRequestHandler):
        def do_POST(self):
            query = self.rfile.read(int(self.headers["Content-Length"]))
            place = {"name": "robots", "entity": {"name": "lab"}}
            run = {"upsertBucket": {"bucket": {"id": "1", "name": "run", "project": place}}}
            self.send_response(503 if has_begun.is_set() else 200)
            self.end_headers()
            answer = run if b"upsertBucket" in query else {"viewer": {"id": "1", "entity": "lab"}}
            self.wfile.write(json.dumps({"data": answer}).encode())

        def log_message(self, *words):
            pass

    has_begun, server = threading.Event(), ThreadingHTTPServer(("127.0.0.1", 0), Failing)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(finished.folder / "wandb"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr(loggers, "FINISH_SECONDS", 1)
    job = Job.read(Path(finished.prepare()[-1]))
    try:
        settings = replace(job.settings(TrainSettings), wandb=WandbConfig(project="robots"))
        watcher = loggers.WandbLogger(settings, finished.run)
        has_begun.set()
        watcher.record(1, {"loss": 1.0})
        closing = threading.Thread(target=partial(watcher.close, failed=False), daemon=True)
        closing.start()
        closing.join(DEADLINE)
        assert not closing.is_alive()
        output = "".join(capfd.readouterr())
        assert "sends nothing more" not in output and "timed out" in output.lower(), output
    finally:
        server.shutdown()
        loggers.import_wandb().teardown()


def wandb_records(data):
    """A LevelDB log after 7 bytes of W&B's own: blocks of 32 KiB, whose fragments make records."""
    place, record = 7, b""
    while place + 7 <= len(data):
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record += data[place + 7 : place + 7 + size]
        place += 7 + size
        if -place % 32768 < 7:
            place += -place % 32768
        if kind in (1, 4):
            yield record
            record = b""
