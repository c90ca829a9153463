"""The pipeline that the campaign breaks, and the unbroken run that it is held against."""

import json
import os
import shutil
import signal
import string
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import psutil
from support import datasets
from support.project import CHECKOUT, MICRO, PROGRAMS

from robomill.artifacts.manifest import MANIFEST, RECEIPT, read_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.spec import own_folder

DEADLINE = 900  # seconds, after which a command counts as hung
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(CHECKOUT / "src"),
    "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
}


class FaultError(Exception):
    """robomill did not keep its promise."""


class Command:
    """Its output goes through a pipe, which no limit on files reaches, and orphans keep open."""

    def __init__(self, words, folder, hook=None):
        (folder / "tmp").mkdir(exist_ok=True)
        environment = ENVIRONMENT | {"TMPDIR": str(folder / "tmp")}
        if hook:
            environment["PYTHONPATH"] += f"{os.pathsep}{Path(__file__).parent / 'hook'}"
            environment["CAMPAIGN_HOOK"] = json.dumps(hook | {"results": f"{folder}/results/"})
        self.process = psutil.Popen(
            words,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.output = ""
        self._known = {self.process}
        self._reader = threading.Thread(target=self._read, args=[folder / "output.log"])
        self._reader.start()

    def family(self):
        """All that it has started and that lives, also what has since lost its parent."""
        for process in list(self._known):
            with suppress(psutil.NoSuchProcess):
                self._known.update(process.children(recursive=True))
        return [process for process in self._known if process.is_running()]

    def wait_until(self, condition):
        """False if it ends first, with all its orphans."""
        end = time.monotonic() + DEADLINE
        while not condition():
            if not self._reader.is_alive():
                return False
            if time.monotonic() > end:
                raise FaultError(f"It hangs after:\n{self.output[-2000:]}")
            self._reader.join(0.1)
        return True

    def wait(self):
        self.wait_until(lambda: False)
        return self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        send(signal.SIGKILL, self.family())
        self.process.wait()

    def _read(self, log):
        with self.process.stdout as pipe, log.open("a") as file:
            for line in pipe:
                self.output += line.decode(errors="replace")
            file.write(f"{self.output}\n{'=' * 80}\n")


def send(number, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Pipeline:
    """Runs once unbroken in `home`, unless an earlier campaign has."""

    def __init__(self, home):
        self.home = home
        self.unbroken = Results(home / "unbroken/results")
        keys = [f"dataset.source={home / 'data'}", f"text.encoder.source={home / 't5'}"]
        keys += [*MICRO, "dataset.shard_size=4", "results=results"]
        self.words = [str(PROGRAMS / "robomill"), "run", *keys, "--", "--cores", "1"]
        if not (home / "moments.json").exists():
            self._run_unbroken()
        self.moments = json.loads((home / "moments.json").read_text())
        """How many each place has."""
        folders = map(self.unbroken.folder, self.unbroken.artifacts())
        self.specs = {spec.step: spec for spec in (read_manifest(f).spec for f in folders)}

    def start(self, folder, hook=None):
        return Command(self.words, folder, hook)

    def made_from(self, step):
        """The steps downstream of this one."""
        ids = [self.specs[step].id]
        for spec in self.specs.values():
            ids += [spec.id] if set(spec.upstream) & set(ids) else []
        return [artifact.partition("/")[0] for artifact in ids[1:]]

    def copy(self, results, without):
        """The unbroken run's results, as they were before these steps."""
        shutil.copytree(self.unbroken.root, results, symlinks=True, dirs_exist_ok=True)
        for step in without:
            shutil.rmtree(results / step)
            shutil.rmtree(results / "logs" / step)

    def compare(self, root):
        """Every artifact must be the unbroken run's, and so must each checkpoint."""
        run = own_folder(self.specs["train"].id)
        for name in [*(spec.id for spec in self.specs.values()), f"{run}/checkpoints"]:
            ours, theirs = _contents(root / name), _contents(self.unbroken.root / name)
            if odd := [file for file in ours | theirs if ours.get(file) != theirs.get(file)]:
                raise FaultError(f"{name} differs from the unbroken run's in {odd}")
        link = f"{self.specs['train'].id}/checkpoint"
        if (root / link).readlink() != (self.unbroken.root / link).readlink():
            raise FaultError(f"{link} is another checkpoint.")

    def _run_unbroken(self):
        datasets.write_v2(self.home / "data")
        _write_encoder(self.home / "t5")
        folder = self.unbroken.root.parent
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with self.start(folder, {"record": str(folder / "moments")}) as command:
            if command.wait():
                raise FaultError(command.output)
        places = map(json.loads, (folder / "moments").read_text().splitlines())
        (self.home / "moments.json").write_text(json.dumps(Counter(places)))


@contextmanager
def small_disk(folder):
    """Gives whether the folder is now a tmpfs, which takes the right to mount."""
    folder.mkdir()
    words = ["mount", "-t", "tmpfs", "-o", "size=16m", "campaign", folder]
    is_mounted = subprocess.run(words, capture_output=True).returncode == 0
    try:
        yield is_mounted
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


def _contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    kept = (path for path in files if path.name not in (MANIFEST, RECEIPT))
    return {str(p.relative_to(folder)): _content(p) for p in kept if not p.name.startswith(".")}


def _content(path):
    """The bytes, but for files that hold times, and for videos, whose encoder's bytes vary."""
    if path.name == "metrics.jsonl":
        lines = map(json.loads, path.read_text().splitlines())
        return [(line["step"], line["loss"]) for line in lines]
    if path.suffix == ".html":
        return path.read_text().split()[-1:]
    if path.suffix == ".mp4":
        with suppress(av.FFmpegError), av.open(path) as video:
            return sum(1 for _ in video.decode(video=0))
    return path.read_bytes()


def _write_encoder(folder):
    from transformers import T5Config, T5EncoderModel, T5Tokenizer, set_seed  # slow to import

    letters = [(letter, -1.0) for letter in "▁" + string.printable]
    tokenizer = T5Tokenizer(vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *letters])
    tokenizer.save_pretrained(folder)
    set_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    T5EncoderModel(T5Config(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
