"""What an earlier robomill wrote, in tests/stored/, and the script that writes it anew.

PYTHONPATH=tests python -m support.stored [ids] [curves] [results] [exports] [inputs]

The ids and the loss curves are pins, which a meant change rewrites. The archives stand for what
users have stored with a release, so they are never overwritten.
All of it is generated here: the datasets are drawn, and the models are random.
"""

import json
import re
import shutil
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from robomill.artifacts.integrity import file_checksum, write_checksums
from robomill.config.compose import compose_experiment, recipe_names
from robomill.pipeline.graph import plan_experiment
from support import datasets
from support.project import CHECKOUT, MICRO, Project

STORED = CHECKOUT / "tests/stored"
COMMAND = "PYTHONPATH=tests python -m support.stored"
SIZES = ("tiny", "small", "full")
SOURCES = {"demo": None, "driving_canny": "scenes"}
"""Of the recipes that do not take `robot`. None is the recipe's own."""
FORMATS = ["lerobot_v2", "lerobot_v3", "replay.zarr", "annotated", "robomimic.hdf5", "libero.hdf5"]
FORMATS += ["aloha", "droid", "clips"]
CAMERAS = [datasets.CAMERA, "observation.images.left", "observation.images.right"]
TARGET, HIGHER_TARGET = 6, 9

_NARROW = ["model.width=12", "model.heads=1", "model.layers=1", "model.ffn_width=8"]
_BRIEF = ["size=tiny", "frames.height=16", "frames.width=16", "train.steps=0", "sampling.steps=2"]
_BRIEF += ["evaluate.clips=2", "evaluate.videos=0"]
_CODEC = ["codec.linear.channels=4", "codec.linear.patches=500", "codec.linear.time_stride=2"]
_HUB_FILES = """config.json model.safetensors tokenizer.json README.md model-720p-16fps.pt
diffusion_pytorch_model.safetensors models_t5_umt5-xxl-enc-bf16.pth Wan2.1_VAE.pth
google/umt5-xxl/tokenizer.json tokenizer/tokenizer.json text_encoder/config.json
text_encoder/model.safetensors vae/config.json vae/diffusion_pytorch_model.safetensors
transformer/config.json transformer/diffusion_pytorch_model.safetensors""".split()  # noqa: SIM905


def read(name):
    return json.loads((STORED / f"{name}.json").read_text())


def unpack(name, folder):
    with tarfile.open(STORED / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / name


# Ids


def cases():
    """Overrides by the name of the case, with `{inputs}` for their folder."""
    found = {}
    for recipe in recipe_names():
        source = SOURCES.get(recipe, "robot")
        words = [f"experiment={recipe}", *[f"dataset.source={{inputs}}/{source}"] * bool(source)]
        found |= {f"{recipe} size={size}": [*words, f"size={size}"] for size in SIZES}
    for recipe in ("pusht_human", "pusht_world_model"):  # no published weights fit them
        found[f"{recipe} size=full"].append("init=random")
    for recipe, model in [("gr1_video2world", "cosmos_14b"), ("pusht_flashwam", "fastwam")]:
        found[f"{recipe} model={model}"] = [*found[f"{recipe} size=full"], f"model={model}"]
    found["metaworld_mt50 on its demo"] = ["experiment=metaworld_mt50", "size=tiny"]
    for source in FORMATS:
        tasks = ["model.tasks.world_model=0"] * (source == "clips")
        found[f"demo on {source}"] = [f"dataset.source={{inputs}}/{source}", *tasks]
    return found


def planned_ids(case, inputs, results):
    words = [word.format(inputs=inputs) for word in cases()[case]]
    return plan_experiment(compose_experiment([*words, f"results={results}"])).links


def write_ids(folder):
    inputs, results = unpack("inputs", folder), folder / "results"
    with _stand_in_hub(folder):
        _write("ids", {case: planned_ids(case, inputs, results) for case in cases()})
    pins = sorted(results.glob("planner/revisions/*"))
    _write("pins", {path.name: json.loads(path.read_text()) for path in pins}, indent=None)


@contextmanager
def _stand_in_hub(folder):
    """Every repository has the same made-up files, at commit 0."""

    def download(repository, name, revision):
        config = {"_class_name": "AutoencoderKLWan", "temperal_downsample": [False, True, True]}
        config |= {"dim_mult": [1, 2, 4, 4], "z_dim": 16}
        config |= {"z_dim": 48, "patch_size": 2} if "Wan2.2" in repository else {}
        config = config if name.startswith("vae/") else {"vision_config": {}}
        (folder / "config.json").write_text(json.dumps(config))
        return folder / "config.json"

    info = SimpleNamespace(
        sha="0" * 40, siblings=[SimpleNamespace(rfilename=n, size=1) for n in _HUB_FILES]
    )
    with (
        mock.patch("huggingface_hub.HfApi.model_info", return_value=info),
        mock.patch("huggingface_hub.get_hf_file_metadata", return_value=info.siblings[0]),
        mock.patch("huggingface_hub.hf_hub_download", download),
    ):
        yield


# Results


class WorldModel(Project):
    """The inputs lie in its folder."""

    def overrides(self, *changes):
        inputs = self.folder / "inputs"
        places = [f"dataset.source={inputs}/lerobot_v2", f"text.encoder.source={inputs}/encoder"]
        settings = [*places, f"results={self.results}", *self.settings, *changes]
        return list({word.partition("=")[0]: word for word in settings}.values())

    @property
    def settings(self):
        steps = [f"train.steps={TARGET}", f"train.checkpoint_every={TARGET}"]
        steps += [f"train.schedule.length={HIGHER_TARGET}"]
        return [*MICRO, *_NARROW, *_CODEC, *steps, "text.length=8", "evaluate.clips=2"]


def write_results(folder):
    unpack("inputs", folder)
    project = WorldModel(folder)
    project.build("export")
    project.build("report")
    results = shutil.copytree(project.results, folder / "stored/results", symlinks=True)
    project.build("train", f"train.steps={HIGHER_TARGET}")
    _make_placeless(results, folder)
    _pack(results)
    _write("losses", project.figures("loss"))


def _make_placeless(results, folder):
    """What is deleted here is only a memo, a lock, or named after the host."""
    shutil.rmtree(results / "planner")
    for path in [*results.rglob(".*.lock"), *results.glob("train/*/tensorboard/*")]:
        path.unlink()
    for path in results.rglob("*"):
        if path.suffix in (".json", ".html", ".md"):
            text = path.read_text().replace(str(folder), "/stored")
            path.write_text(re.sub(r'"(host|commit)": "[^"]*"', r'"\1": "stored"', text))
    for path in results.rglob("checksums.json"):
        listed = json.loads(path.read_text())
        listed["crc32c"] = {n: file_checksum(path.parent / n) for n in listed["crc32c"]}
        path.write_text(json.dumps(listed, indent=1) + "\n")
    for path in results.rglob("manifest.json"):
        manifest = json.loads(path.read_text())
        manifest["files"] = {n: (path.parent / n).stat().st_size for n in manifest["files"]}
        manifest["crc32c"] = {n: file_checksum(path.parent / n) for n in manifest["crc32c"]}
        del manifest["checksum"]
        path.write_text(json.dumps(manifest, indent=1) + "\n")


# Exports


class _WorldExport(WorldModel):
    @property
    def settings(self):
        return [*_BRIEF, *_NARROW, *_CODEC, "text.length=8"]


class _Policy(_WorldExport):
    @property
    def settings(self):
        model = ["model.stem_width=8", "model.expert.width=12", "model.expert.ffn_width=8"]
        return ["experiment=pusht_flashwam", *super().settings, *model, "window.frame_step=1"]


class _Speaker(Project):
    def overrides(self):
        inputs = self.folder / "inputs"
        return [
            *["experiment=robocasa_pi05", f"dataset.source={inputs}/errands", *_BRIEF, *_NARROW],
            *[f"results={self.results}", f"language.tokenizer.source={inputs}/tokenizer"],
            *["language.bos=<bos>", "language.eos=<eos>", "model.vocabulary=1024"],
            *["window.chunk=4", "language.length=64", "actions.mode=relative"],
            *["language.fast.length=16", "language.fast.skip=0", "language.fast.vocabulary=300"],
            *["model.head_size=8", "model.expert.width=8", "model.expert.ffn_width=8"],
            *["model.vision.width=8", "model.vision.ffn_width=8", "model.vision.patch=8"],
        ]


_PICTURE = (np.arange(24 * 24 * 3) * 7 % 251).astype(np.uint8).reshape(1, 24, 24, 3)
_SEEN = {datasets.CAMERA: _PICTURE, "task": datasets.TASKS[0]}
_STATE = {"observation.state": np.array([[0.25, 0.5]], np.float32)}
EXPORTS = {
    "world_model": (_WorldExport, _SEEN | {"action": datasets.actions(1, 4)}),
    "policy": (_Policy, _SEEN | _STATE),
    "pi05": (_Speaker, _SEEN | _STATE | {"task": "tidy the table", "subtask": "go home"}),
}


def predict(export):
    import robomill

    answer = robomill.load(export, device="cpu").predict(EXPORTS[export.name][1], seed=3)
    return {key: values for key, values in answer.items() if isinstance(values, np.ndarray)}


def write_exports(folder):
    unpack("inputs", folder)
    exports = folder / "exports"
    for name, (kind, _) in EXPORTS.items():
        built = kind(folder).build("export").out
        unwanted = shutil.ignore_patterns("manifest.json", "done.json")
        export = shutil.copytree(built, exports / name, ignore=unwanted)
        _randomise(export / "model.safetensors")
        _make_placeless_export(export, folder)
        write_checksums(export)
        np.savez(exports / f"{name}.npz", **predict(export))
    _pack(exports)


def _make_placeless_export(export, folder):
    settings = export / "export.json"
    settings.write_text(settings.read_text().replace(str(folder), "/stored"))


def _randomise(path):
    """A start has zero gates, behind which no change would show. Few values pack well."""
    from safetensors.numpy import load_file, save_file

    random, weights = np.random.default_rng(0), load_file(path)
    drawn = {n: (random.integers(-2, 3, w.shape) / 8).astype(w.dtype) for n, w in weights.items()}
    save_file(drawn, path)


# Loss curves

CURVES = {"wam": _Policy, "pi05": _Speaker}
_SHORT = ["train.steps=8", "train.schedule.warmup=2", "train.schedule.length=8", "train.lr=1e-2"]
_SHORT += ["train.batch_size=4", "train.log_every=1", "validation.clips=0"]


def loss_curve(name, folder):
    """Trains a small policy for a few steps on the stored inputs, and gives each step's loss."""

    class Short(CURVES[name]):
        def overrides(self, *changes):
            words = [*super().overrides(), *_SHORT, *changes]
            return list({word.partition("=")[0]: word for word in words}.values())

    unpack("inputs", folder)
    project = Short(folder, experiment=Short(folder).plan().name)
    project.build("train")
    return project.figures("loss")


def write_curves(folder):
    _write("curves", {name: loss_curve(name, folder / name) for name in CURVES})


# Inputs


def write_inputs(folder):
    from support import errands, exports, hdf5, layouts, words

    inputs = folder / "inputs"
    datasets.write_v2(inputs / "lerobot_v2")
    datasets.write_v3(inputs / "lerobot_v3")
    datasets.write_zarr(inputs / "replay.zarr", (6, 7))
    layouts.write_annotated(inputs / "annotated", lengths=(6, 7))
    layouts.write_video_folder(inputs / "clips", lengths=(6, 7))
    layouts.write_unified(inputs / "scenes", scenes=4, frames=1, calibrated=False)
    hdf5.write_robomimic(inputs / "robomimic.hdf5")
    hdf5.write_libero(inputs / "libero.hdf5")
    hdf5.write_aloha(inputs / "aloha/episode_0.hdf5", 0)
    hdf5.write_droid(inputs / "droid", 0)
    errands.write_errands(inputs / "errands", 3)
    _write_robot(inputs / "robot")
    exports.save_encoder(inputs / "encoder")
    words.write_tokenizer(inputs / "tokenizer")
    _pack(inputs)


def _write_robot(root):
    """All that any recipe asks of a listing. It is only planned, never staged."""
    datasets.write_v2(root, (120, 8, 8, 8))
    info = json.loads((root / "meta/info.json").read_text())
    features, videos = info["features"], root / "videos/chunk-000"
    for camera in CAMERAS[1:]:
        features[camera] = features[CAMERAS[0]]
        shutil.copytree(videos / CAMERAS[0], videos / camera)
    for column in ("language_persistent", "language_events"):
        features[column] = {"dtype": "language", "shape": [1]}
    (root / "meta/info.json").write_text(json.dumps(info))


def _pack(folder):
    def nameless(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    for path in filter(Path.is_file, folder.rglob("*")):
        for place in (tempfile.gettempdir() + "/", str(CHECKOUT), str(Path.home()) + "/"):
            assert place.encode() not in path.read_bytes(), f"{path} names {place}"
    with tarfile.open(STORED / f"{folder.name}.tar.xz", "x:xz") as archive:
        archive.add(folder, folder.name, filter=nameless)


def _write(name, value, indent=1):
    text = json.dumps(value, indent=indent)
    (STORED / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    writers = {"inputs": write_inputs, "ids": write_ids}
    writers |= {"results": write_results, "exports": write_exports, "curves": write_curves}
    if not (sys.argv[1:] and writers.keys() >= set(sys.argv[1:])):
        sys.exit(__doc__)
    STORED.mkdir(exist_ok=True)
    for part in filter(sys.argv[1:].__contains__, writers):
        with tempfile.TemporaryDirectory() as scratch:
            writers[part](Path(scratch).resolve())
