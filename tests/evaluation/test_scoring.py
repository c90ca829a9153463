"""`robomill eval` scores a trained model on all episodes of a dataset, with its own settings."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import datasets, stored
from support.hub import files_in, serving

import robomill
from robomill.artifacts.job import Job, execute
from robomill.artifacts.registry import find_step
from robomill.artifacts.results import Results
from robomill.config.data import WindowConfig
from robomill.data.store.verdicts import episodes_of
from robomill.data.windows import Windows
from robomill.inference.model_lookup import find_model
from robomill.pipeline import pretrained
from robomill.pipeline.snakemake.resources import requests_of
from robomill.pipeline.sweeps import plan_command
from robomill.utils.errors import RobomillError

NAMES = ["shoulder", "elbow", "gripper"]
STATE = "observation.state"


def planned(model, source, *keys):
    return plan_command([f"evaluate.model={model}", f"dataset.source={source}", *keys])


def scored(model, source, *keys, until="evaluate"):
    """Runs the steps in this process, and returns the folder of the last."""
    plan = planned(model, source, "evaluate.videos=0", *keys)
    for spec in plan.specs.values():
        execute(Job.read(plan.results.write_spec(spec)), find_step(spec.step).run)
        if spec.step == until:
            return plan.results.folder(spec.id).absolute()
    raise AssertionError(f"{until} is not planned")


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def edited(original, copy, rename=(), rows=None, **info):
    """Copies a dataset, with texts replaced in its info and its paths, and with rows changed."""
    shutil.copytree(original, copy)
    path = copy / "meta/info.json"
    text = json.dumps(json.loads(path.read_text()) | info)
    for old, new in dict(rename).items():
        text = text.replace(old, new)
        for folder in list(copy.glob(f"videos/*/{old}")):
            folder.rename(folder.with_name(new))
    path.write_text(text)
    for file in copy.glob("data/*/*.parquet") if rows else ():
        table = pq.read_table(file)
        values = rows(np.array(table["action"].to_pylist(), np.float32))
        column = pa.array(values.tolist(), pa.list_(pa.float32()))
        place = table.schema.get_field_index("action")
        pq.write_table(table.set_column(place, "action", column), file)
    return copy


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The last release's exports, and the data that they were made with."""
    folder = tmp_path_factory.mktemp("old")
    stored.unpack("inputs", folder), stored.unpack("exports", folder)
    return folder


class Policy(stored._Policy):
    @property
    def settings(self):
        names = f"dataset.action_names=[{','.join(NAMES)}]"
        reading = ["dataset.flip=vertical", "filter.trim_idle=true"]
        # Its last layers start at zero, so untrained it would ignore what it observes.
        training = ["train.steps=4", "train.schedule.warmup=1", "train.lr=1e-2", "train.workers=0"]
        return [*super().settings, names, *reading, *training, "evaluate.clips=5"]


@pytest.fixture(scope="module")
def policy(old):
    """A policy's experiment, which flips, trims, and names its channels."""
    project = Policy(old, experiment="pusht_flashwam")
    project.build("export")
    project.export, project.source = project.latest / "export", old / "inputs/lerobot_v2"
    return project


def as_in_the_experiment(project, *keys):
    held_out = list(episodes_of(project.latest / "filter", "val"))
    return [f"filter.include={held_out}", f"results={project.results}", *keys]


def assert_same_scores(ours, theirs):
    keys = [key for key, value in theirs.items() if isinstance(value, dict) and "model" in value]
    assert keys
    for key in ["episodes", "clips", "step", *keys]:
        assert ours[key] == theirs[key], key


def test_it_reproduces_a_policys_own_scores_and_stores_its_predictions(policy):
    folder = scored(policy.export, policy.source, *as_in_the_experiment(policy, "evaluate.clips=5"))
    found, theirs = metrics(folder), policy.read("evaluate/metrics.json")
    assert_same_scores(found, theirs)
    by_channel = found["sets"]["all"]["actions"]["by_channel"]
    assert by_channel == theirs["sets"]["val"]["actions"]["by_channel"]

    rows = pq.read_table(folder / "predictions.parquet").to_pylist()
    assert len(rows) == found["clips"]
    for row in rows:
        whole = datasets.actions(row["episode"], datasets.LENGTHS[row["episode"]])
        assert row["recorded"] == whole[row["start"] :][:4].tolist()
    errors = np.concatenate([np.subtract(row["predicted"], row["recorded"]) for row in rows])
    assert np.abs(errors).mean(0) == pytest.approx(by_channel["mae"]["model"], rel=1e-4)


def test_those_scores_depend_on_the_images(policy):
    keys = as_in_the_experiment(policy, "evaluate.clips=5", "dataset.flip=horizontal")
    found = metrics(scored(policy.export, policy.source, *keys, "evaluate.strict=false"))
    assert (
        found["actions_mse"]["model"]
        != policy.read("evaluate/metrics.json")["actions_mse"]["model"]
    )


def test_strictness_is_in_the_id_of_the_check_and_not_of_the_scores(policy):
    strict, lenient = (
        planned(policy.export, policy.source, f"results={policy.results}", key).links
        for key in ("evaluate.strict=true", "evaluate.strict=false")
    )
    assert strict["match"] != lenient["match"] and strict["evaluate"] == lenient["evaluate"]


def test_it_plans_nothing_that_trains_or_fits_and_shares_the_data_steps(policy):
    plan = planned(policy.export, policy.source, f"results={policy.results}")
    steps = {spec.step for spec in plan.specs.values()}
    assert not steps & {"train", "preflight", "normalizer", "codec", "export"}
    shared = {link: own for link, own in plan.links.items() if link.startswith(("stage", "frames"))}
    assert shared and shared.items() <= policy.plan().links.items()
    assert "Using dataset.flip=vertical, as the model's training did." in plan.notes
    assert plan.links["match"] in plan.waits_for(plan.links["text_embeddings"])


def test_idle_rows_are_trimmed_as_in_training_unless_the_user_says_otherwise(policy):
    checkpoint = policy.latest / "train/checkpoint"
    for model in (policy.export, checkpoint):
        plan = planned(model, policy.source)
        assert plan.specs[plan.links["filter"]].config["filter"]["trim_idle"]
        assert "Using filter.trim_idle=true, as the model's training did." in plan.notes
    plan = planned(policy.export, policy.source, "filter.trim_idle=false")
    assert not plan.specs[plan.links["filter"]].config["filter"]["trim_idle"]


def test_host_memory_follows_the_weights(policy, monkeypatch):
    def asked(*keys):
        plan = planned(policy.export, policy.source, *keys)
        return requests_of(plan)["evaluate"].resources["mem_mb"] / 1024

    assert (asked(), asked("resources.model_memory_gb=5")) == (12, 5)
    pin = pretrained._pin_local
    monkeypatch.setattr(pretrained, "_pin_local", lambda *a: replace(pin(*a), size=50 * 2**30))
    assert asked() == 162


def test_a_copy_of_the_export_or_of_the_dataset_reruns_nothing(policy, tmp_path):
    model, data = (shutil.copytree(p, tmp_path / p.name) for p in (policy.export, policy.source))
    assert planned(model, data).links == planned(policy.export, policy.source).links


def test_an_export_on_the_hub_is_pinned_by_its_content(policy, tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path / "hub") as hub:
        hub.commit("models/maker/cups", files_in(policy.export))
        plan = planned("maker/cups", policy.source)
    local = planned(policy.export, policy.source)
    assert plan.links["fetch/evaluate.model"] == local.links["fetch/evaluate.model"]
    assert "fetch/text.encoder" in local.links.keys() - plan.links.keys()  # it names a local folder


def test_an_earlier_releases_export_is_read_as_its_results_say(old, tmp_path):
    (export,) = stored.unpack("results", tmp_path).glob("export/[!.]*")
    copy = shutil.copytree(export, tmp_path / "copy")
    assert planned(export, old / "inputs/lerobot_v2").notes == []
    notes = planned(copy, old / "inputs/lerobot_v2").notes
    assert "does not record its training's dataset.flip" in notes[0] and "action_offset" in notes[1]


def test_each_episode_gets_a_clip():
    windows = Windows({0: range(3), 1: range(100), 2: range(5)}, WindowConfig(frames=2))
    assert [windows[number] for number in windows.covering(2)] == [(0, 1), (1, 24), (1, 76), (2, 2)]
    assert windows.covering(200) == windows.spread(200)


@pytest.mark.slow
def test_episodes_of_training_are_named(finished):
    trained = sorted(episodes_of(finished.latest / "filter", "train"))
    found = metrics(scored("demo", finished.data, f"results={finished.results}"))
    assert (found["episodes"], found["trained_on"]) == (4, trained)
    assert found["trained_on_is_complete"] and found["split"] == "all"


@pytest.mark.slow
def test_reordered_channels_and_a_mapped_camera_give_the_same_scores(policy, tmp_path):
    moved = {datasets.CAMERA: "observation.images.side"}
    other = edited(policy.source, tmp_path / "other", moved, lambda rows: rows[:, [1, 2, 0]])
    keys = [
        "dataset.cameras=[observation.images.side]",
        "dataset.action_names=[elbow,gripper,shoulder]",
    ]
    ours, theirs = scored(policy.export, other, *keys), scored(policy.export, policy.source)
    assert metrics(ours) == metrics(theirs)


@pytest.mark.parametrize(
    ("change", "keys", "error"),
    [
        (
            {"rename": {datasets.CAMERA: "observation.images.side"}},
            [],
            r"If they show the same views.*add 'dataset.cameras=\[observation.images.side\]'",
        ),
        (
            {"fps": 30},
            [],
            "trained at 10 fps, and dataset.source has 30 fps. Set dataset.row_step=3",
        ),
        ({"fps": 15}, [], "No dataset.row_step brings.*dataset.mixed_rates=true"),
        ({}, [f"dataset.action={STATE}"], "action has 3 channels.*has 2.*Set dataset.action"),
        ({}, ["dataset.action_names=[x,y,z]"], "shoulder, elbow, gripper.*dataset.action_names"),
        ({}, ["dataset.state=null"], "state is the column observation.state.*dataset.state"),
        ({}, ["frames.height=32"], "frames.height does not act in robomill eval"),
        ({}, ["experiment=my_arm"], "experiment does not act in robomill eval"),
        ({}, ["sampling.steps=2,4"], "takes one value of sampling.steps"),
        ({}, ["evaluate.like=other"], "knows no such source"),
    ],
)
def test_what_does_not_match_is_refused_by_planning(policy, tmp_path, change, keys, error):
    other = edited(policy.source, tmp_path / "other", **change)
    with pytest.raises(RobomillError, match=error):
        planned(policy.export, other, *keys)


def test_another_format_must_say_whether_it_is_flipped_as_training_was(policy, old):
    with pytest.raises(RobomillError, match=r"Set dataset\.flip=vertical if it is stored in"):
        planned(policy.export, old / "inputs/replay.zarr", "dataset.cameras=[img]")


@pytest.mark.slow
def test_other_units_are_refused_before_the_gpu(policy, tmp_path):
    degrees = edited(policy.source, tmp_path / "other", rows=lambda rows: rows * 57.3)
    with pytest.raises(RobomillError, match=r"far from the training data.*evaluate.strict=false"):
        scored(policy.export, degrees, until="match")
    assert scored(policy.export, degrees, "evaluate.strict=false", until="match").exists()


@pytest.mark.slow
def test_episodes_without_text_are_refused_by_a_model_that_always_had_one(policy, tmp_path):
    mute = datasets.write_v2(tmp_path / "data", tasks=[datasets.TASKS[0], ""])
    with pytest.raises(RobomillError, match="Episodes 1, 3 have no text"):
        scored(policy.export, mute, until="match")
    assert scored(policy.export, mute, "validation.sets.all.prompt=stack", until="match").exists()


@pytest.mark.slow
def test_a_model_of_descriptions_is_not_given_a_datasets_own_texts_unasked(project, vlm):
    export = project.build("export", vlm.key, "captions.describe=all", "train.steps=0").out
    with pytest.raises(RobomillError, match=r"Set captions\.describe=all"):
        planned(export, project.data)
    assert (
        "descriptions/000000-000003"
        in planned(export, project.data, vlm.key, "captions.describe=all").links
    )
    assert planned(export, project.data, "captions.describe=none").links


@pytest.mark.slow
def test_a_name_stands_for_its_own_export_among_those_of_one_training(finished):
    def steps(name):
        return find_model(name, Results(finished.results)).settings.sampling.steps

    run, homes = finished.run.folder.name, finished.results / "experiments"
    checkpoint = finished.run.checkpoint(3)
    (homes / "demo").rename(homes / "first")
    finished.build("export", "sampling.steps=1")
    assert (steps("first"), steps(homes / "first"), steps("demo")) == (2, 2, 1)
    with pytest.raises(RobomillError, match="differ in their checkpoint or their sampling"):
        steps(run)
    shutil.rmtree(homes / "demo")
    assert steps(run) == steps(checkpoint) == 2


@pytest.mark.slow
def test_another_aspect_ratio_is_refused_before_the_gpu(policy, tmp_path):
    wide = shutil.copytree(policy.source, tmp_path / "wide")
    for episode, length in enumerate(datasets.LENGTHS):
        pictures = [np.tile(own, (1, 2, 1)) for own in datasets.pictures_of(episode, length)]
        datasets.write_video(datasets.video_file(wide, episode), pictures, size=(64, 128))
    with pytest.raises(RobomillError, match=r"is 64 x 128 \(height x width\).*64 x 64"):
        scored(policy.export, wide, until="match")


@pytest.mark.slow
@pytest.mark.parametrize("name", stored.EXPORTS)
def test_the_last_releases_exports_are_scored(old, name):
    source = old / "inputs" / ("errands" if name == "pi05" else "lerobot_v2")
    found = metrics(scored(old / "exports" / name, source, "evaluate.clips=2"))
    assert found["episodes"] == (3 if name == "pi05" else 4)
    assert not found["trained_on_is_complete"]


@pytest.mark.slow
def test_a_dataset_is_scored_as_the_source_of_a_mixture_that_it_is_like(old, tmp_path):
    arm = tmp_path / "arm.zarr"
    datasets.write_zarr(arm, action=np.random.default_rng(0).normal(100, 30, (60, 5)))

    class Mixed(stored._Policy):
        @property
        def settings(self):
            other = [f"dataset.others.arm.{key}" for key in (f"source={arm}", "fps=10")]
            places = [f"results={tmp_path}/results", "split.val_fraction=0.25"]
            return [*super().settings, *other, *places, "dataset.others.arm.cameras=[img]"]

    export = Mixed(old).build("export").out
    folder = scored(export, arm, "evaluate.like=arm", "evaluate.clips=4")
    rows = pq.read_table(folder / "predictions.parquet").to_pylist()
    predicted = np.concatenate([row["predicted"] for row in rows])
    assert predicted.shape[1] == 5 and 50 < predicted.mean() < 150
    with pytest.raises(RobomillError, match="The model's action has 3 channels"):
        scored(export, arm, "dataset.cameras=[img]", "dataset.fps=10")


@pytest.mark.slow
def test_new_prompts_need_the_encoder_of_training(old, tmp_path):
    model = old / "exports/policy"
    data = datasets.write_v2(tmp_path / "data", tasks=["stack the drawer", "open the cups"])
    with pytest.raises(RobomillError, match=r"of 'open the cups'.*text.encoder.source"):
        scored(model, data, until="match")
    assert metrics(scored(model, data, f"text.encoder.source={old}/inputs/encoder"))["clips"]

    other = shutil.copytree(old / "inputs/encoder", tmp_path / "encoder")
    stored._randomise(other / "model.safetensors")
    with pytest.raises(RobomillError, match="is not the encoder that the model was trained with"):
        scored(model, data, f"text.encoder.source={other}")


@pytest.mark.slow
def test_the_command_reproduces_a_world_models_scores_from_any_name(finished):
    keys = as_in_the_experiment(finished, "dataset.shard_size=2", "evaluate.clips=4")
    theirs, run = finished.read("evaluate/metrics.json"), finished.run
    done = finished.robomill("eval", run.folder.name, str(finished.data), *keys, "--json")
    assert_same_scores(json.loads(done.stdout), theirs)
    assert (finished.latest / "train").exists()  # the experiment keeps its links

    folder = (finished.results / "experiments/eval/evaluate").resolve()
    (row, *_) = pq.read_table(folder / "predictions.parquet").to_pylist()
    clip = np.load(folder / row["file"])
    assert clip["video"].shape == (1, 5, 16, 16, 3) and clip["video"].dtype == np.uint8
    assert datasets.numbers_in(clip["video"][0, :1]) == [(row["episode"], clip["rows"][0])]

    finished_at = (folder / "manifest.json").stat().st_mtime_ns
    printed = finished.robomill("eval", "demo", str(finished.data), *keys).stdout
    assert (folder / "manifest.json").stat().st_mtime_ns == finished_at
    assert "repeat_last" in printed and "/report/" in printed.splitlines()[-1]

    page = Path(printed.split("Report: ")[1].strip()).read_text()
    assert "robomill eval " in page and "No scored episode served in training." in page
    assert "not in filter.include" in page

    other = finished.robomill("eval", "demo", str(finished.data), *keys, "evaluate.clips=3")
    assert "3 clips of 1 episode" in other.stdout
    spared = json.loads(finished.robomill("gc", "--json").stdout)["spared"]
    assert {"path": f"evaluate/{folder.name}", "reason": "scores"} in spared
    (listed,) = json.loads(finished.robomill("runs", "--json").stdout)
    assert [own["is_own"] for own in listed["evaluations"]] == [False, False]
    assert [own["episodes"] for own in listed["evaluations"]] == [1, 1]
    assert listed["evaluations"][0]["id"] == f"evaluate/{folder.name}"

    shutil.rmtree(finished.results / "export")
    assert_same_scores(metrics(scored(run.checkpoint(6), finished.data, *keys)), theirs)
    earlier = metrics(scored(run.checkpoint(3), finished.data, *keys))
    assert earlier["step"] == 3 and earlier["psnr"]["model"] != theirs["psnr"]["model"]


@pytest.mark.slow
def test_load_takes_a_run_or_a_checkpoint_and_checks_inputs_alike(finished):
    seen = {datasets.CAMERA: datasets.picture(1, 0), "action": datasets.actions(1, 4)}
    asked = seen | {"task": datasets.TASKS[1]}

    def frames(name):
        model = robomill.load(name, device="cpu", results=finished.results)
        with pytest.raises(RobomillError, match="No task is given"):
            model.predict(seen)
        with pytest.raises(RobomillError, match="where the recordings have"):
            model.predict(asked | {"action": 1000 * seen["action"]})
        with pytest.raises(RobomillError, match="in their aspect ratio"):
            model.predict(asked | {datasets.CAMERA: seen[datasets.CAMERA][:32]})
        return model.predict(asked)[datasets.CAMERA].tobytes()

    run, expected = finished.run, frames(finished.latest / "export")
    earlier = frames(run.checkpoint(3))
    assert frames("demo") == frames(run.checkpoint(6)) == expected != earlier
    shutil.rmtree(finished.results / "export")
    assert frames(run.folder.name) == expected and frames(run.checkpoint(3)) == earlier

    moved = finished.results.rename(finished.folder / "moved")
    told = finished.robomill("generate", "demo", f"results={moved}", succeeds=False).output
    assert f"--image for {datasets.CAMERA}" in told
    moved.rename(finished.results)

    copy = shutil.copytree(run.checkpoint(6), finished.folder / "copy")
    assert frames(copy) == expected
    with pytest.raises(RobomillError, match="does not hold the model's prompt template"):
        robomill.load(copy, results=finished.folder / "elsewhere")
