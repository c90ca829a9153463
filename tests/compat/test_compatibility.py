"""Today's robomill finds, opens and goes on from what an earlier one wrote."""

import json
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from safetensors.numpy import load_file
from support import stored

from robomill.artifacts.job import Job
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.run import attempts, read_progress
from robomill.checkpoint.blueprint import read_blueprint
from robomill.cli.catalog import Catalog
from robomill.cli.trainings import list_trainings
from robomill.inference.export import open_export
from robomill.inference.served_policy import ServedPolicy
from robomill.utils.errors import RobomillError
from robomill.utils.files import write_json

REWRITE = f"""

Users' results under the old ids would be orphaned, and their trainings would start again.
- If the same steps would give the same results, keep the ids. A new key is to be left out of
  the hash while it has the value that gives the old behaviour.
- If a result has really changed (a raised version, another value in a recipe), or a recipe is
  new, rewriting is right: `{stored.COMMAND} ids`. Say in CHANGELOG.md what users will redo.
"""
MIGRATE = """

What users have stored no longer opens, or means something else. That needs a migration: raise its
`format`, go on reading the old one, and store a sample of the new one beside this.
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return stored.unpack("inputs", tmp_path_factory.mktemp("stored"))


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def ask(*words, **keys):
        pytest.fail(f"The stored answer of the Hub is not found.{REWRITE}")

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", ask)


@pytest.fixture
def project(tmp_path):
    for name in ("inputs", "results"):
        stored.unpack(name, tmp_path)
    return stored.WorldModel(tmp_path)


@contextmanager
def stored_format():
    try:
        yield
    except Exception as error:
        error.add_note(MIGRATE)
        raise


@pytest.mark.parametrize(
    "case",
    [c if " on " not in c else pytest.param(c, marks=pytest.mark.slow) for c in stored.cases()],
)
def test_step_ids_stay(case, inputs, tmp_path):
    for name, pin in stored.read("pins").items():
        write_json(tmp_path / "planner/revisions" / name, pin)
    assert stored.planned_ids(case, inputs, tmp_path) == stored.read("ids").get(case), REWRITE


def test_no_recipe_has_gone():
    assert stored.cases().keys() >= stored.read("ids").keys(), "Users' commands name it."


def test_a_stored_training_and_its_data_are_found_finished(project):
    plan = project.plan()
    missing = set(plan.specs) - set(plan.results.artifacts())
    revised = {"preflight", "evaluate", "export", "report"}  # their versions have risen since
    assert {artifact.partition("/")[0] for artifact in missing} == revised, REWRITE
    with stored_format():
        for artifact in plan.results.artifacts():
            plan.results.verify(artifact)
        (step,) = project.run.saved_steps()
        assert read_progress(project.run.checkpoint(step)).step == stored.TARGET
        assert read_blueprint(project.run.checkpoint(step)).model.width == 12
        assert [ending.cause for ending in project.endings()] == ["finished"]
        for spec in project.results.glob("specs/*/*.json"):
            Job.read(spec)


def test_a_stored_run_is_listed(project):
    (run,) = list_trainings(Catalog(Results(project.results)))
    assert (run.experiment, run.overrides, run.state) == ("demo", None, "finished")
    assert (run.step, run.target, run.loss) == (6, 6, project.metrics()[-1]["loss"])
    assert run.dataset.endswith("/lerobot_v2")
    assert run.scores["psnr"] == project.read("evaluate/metrics.json")["psnr"]["model"]


def test_stored_results_open_without_robomill(project):
    def film(path):
        with av.open(path) as video:
            return list(video.decode(video=0))

    openers = {
        ".json": lambda path: json.loads(path.read_text()),
        ".jsonl": lambda path: list(map(json.loads, path.read_text().splitlines())),
        ".parquet": lambda path: pq.read_table(path).schema,
        ".safetensors": load_file,
        ".zarr": lambda path: zarr.open_array(path, mode="r")[:].size,
        ".mp4": film,
        ".png": film,
        ".html": Path.read_text,
        ".md": Path.read_text,
    }
    paths = [p for p in project.results.rglob("*") if p.is_file() or p.suffix == ".zarr"]
    paths = [path for path in paths if path.parent.suffix != ".zarr"]
    for path in paths:
        assert openers[path.suffix](path), path
    assert {".parquet", ".safetensors", ".zarr", ".mp4"} < {path.suffix for path in paths}


@pytest.mark.slow
def test_a_stored_run_trains_on_from_its_checkpoint_and_its_caches(project):
    before = project.metrics()
    with stored_format():
        for step in ("export", "report"):
            project.build(step, f"train.steps={stored.HIGHER_TARGET}")
        assert [a.record.from_step for a in attempts(project.run)] == [0, stored.TARGET]
        assert project.metrics()[: len(before)] == before
        assert project.figures("loss") == pytest.approx(stored.read("losses"), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", stored.CURVES)
def test_a_policy_learns_as_it_did(name, tmp_path):
    expected = stored.read("curves")[name]
    assert stored.loss_curve(name, tmp_path) == pytest.approx(expected, rel=1e-3), (
        "The same spec now trains differently. If that is meant, the run needs a new id: "
        f"raise the model's version, and rewrite the pin with `{stored.COMMAND} curves ids`."
    )


@pytest.mark.parametrize("name", stored.EXPORTS)
def test_a_stored_export_predicts_what_it_did(name, tmp_path):
    exports = stored.unpack("exports", tmp_path)
    with stored_format(), np.load(exports / f"{name}.npz") as expected:
        answer = stored.predict(exports / name)
        assert answer.keys() == set(expected)
        for key, values in expected.items():
            assert values.std() > 0
            limit = 1 if values.dtype == np.uint8 else 1e-3
            np.testing.assert_allclose(answer[key].astype(float), values, atol=limit)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["policy", "pi05"])
def test_a_stored_policy_is_served_within_the_limits_that_it_knows(name, tmp_path):
    policy = ServedPolicy(open_export(stored.unpack("exports", tmp_path) / name, device="cpu"))
    policy.warm_up()
    wild = {"under_way": np.full((2, policy.metadata["action_dim"]), 1e6), "delay": 2}
    reply = policy.answer(stored.EXPORTS[name][1] | wild)
    assert np.abs(reply["actions"]).max() < 100 and "No speed is known" in policy.limit_gaps[-1]


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("manifest.json", read_manifest),
        ("checkpoint/progress.json", read_progress),
        ("checkpoint/blueprint.json", read_blueprint),
    ],
)
def test_a_newer_format_is_not_taken_for_damage(project, name, read):
    path = (project.latest / "train" / name).resolve()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 9, "new": 1}))
    with pytest.raises(RobomillError, match=r"has format 9, from a .* Upgrade robomill\.$"):
        read(path.parent)
