"""`robomill plan`, and a run's refusal of what cannot fit."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import support.remote
import yaml

from robomill.artifacts.results import bytes_in
from robomill.cli import plan as command
from robomill.config.base import section
from robomill.launch.gpu_card import GIB, Card
from robomill.models.video.config import VideoModelConfig
from robomill.pipeline.costs import disks
from robomill.pipeline.costs.dataset import DatasetFacts
from robomill.pipeline.costs.estimate import require_room
from robomill.pipeline.costs.training import TrainingJob
from robomill.utils.errors import ConfigError
from robomill.utils.files import fresh_draft

hub, remote = support.remote.hub, support.remote.remote
KEYS = ["step", "jobs", "to_run", "gpus", "gpu_gib", "host_gib", "disk_gb", "seconds"]
LARGE = ["model.width=4096", "model.heads=32", "model.layers=4", "model.ffn_width=16384"]
ON_A_GPU = ["resources.gpus=1", *LARGE]
NO_DISK_HAS = [*LARGE, "train.steps=3000000", "train.schedule.length=3000000"]  # 1M checkpoints


@section
class OtherNetwork(VideoModelConfig):
    module = "somewhere.Else"
    version = 1


@pytest.fixture
def planned(capsys):
    def plan(project, *changes, gib=None, as_json=True, only_config=False):
        capsys.readouterr()
        words = project.overrides("model.text=false", *changes)
        command.print_plan(words, gib, only_config=only_config, as_json=as_json)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return plan


def rows(found):
    return {row["step"]: row for row in found["steps"]}


def states(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.slow
def test_it_writes_nothing_and_imports_no_torch(project):
    words = project.overrides("model.text=false")
    command = [sys.executable, "-X", "importtime", "-c", "import robomill.cli.main as m; m.main()"]
    outcome = project.call([*command, "plan", *words, "--json"])
    found = json.loads(outcome.stdout)
    assert not project.results.exists()
    assert " torch\n" not in outcome.output
    assert list(found) == ["steps", "disk_gb", "fits"]
    assert all(list(row) == KEYS and row["seconds"] is None for row in found["steps"])
    assert rows(found)["stage"]["jobs"] == rows(found)["stage"]["to_run"] == 2
    assert found["fits"] is True


def test_the_sizes_are_those_of_a_real_run(original, project, planned):
    found = rows(planned(project, "model.text=true"))
    for step in ("frames", "fetch"):
        files = (original.results / step).rglob("*")
        real = sum(f.stat().st_size for f in files if f.is_file() and f.suffix != ".json")
        assert found[step]["disk_gb"] * 1e9 == pytest.approx(real, rel=0.2)
    tensors = [path.read_bytes() for path in original.run.checkpoints.glob("*/*.safetensors")]
    real = sum(len(file) - 8 - int.from_bytes(file[:8], "little") for file in tensors)
    assert found["train"]["disk_gb"] * 1e9 == pytest.approx(real, rel=0.01)


def test_earlier_jobs_tell_the_time_and_finished_ones_cost_nothing(original, planned):
    before = states(original.results)
    done = planned(original, "model.text=true")
    assert {(row["to_run"], row["disk_gb"]) for row in done["steps"]} == {(0, 0)}
    again = rows(planned(original, "model.text=true", "train.lr=1e-4,2e-4"))
    manifest = original.read("evaluate/manifest.json")
    assert again["evaluate"]["seconds"] == pytest.approx(2 * manifest["seconds"], abs=0.1)
    assert again["report"]["disk_gb"] * 1e9 == pytest.approx(
        2 * bytes_in((original.latest / "report").resolve()), rel=0.2
    )
    assert (again["train"]["to_run"], again["stage"]["to_run"]) == (2, 0)
    assert again["train"]["seconds"] > 0
    longer = rows(planned(original, "model.text=true", "train.steps=9,12"))
    assert longer["train"]["disk_gb"] == pytest.approx(again["train"]["disk_gb"] / 2, rel=0.01)
    assert rows(planned(original, "model.text=true", "model.layers=2"))["train"]["seconds"] is None
    assert states(original.results) == before


@pytest.mark.slow
def test_it_says_what_does_not_fit_and_its_advice_does(project, planned):
    assert planned(project, *ON_A_GPU, gib=80)["fits"] is True
    assert planned(project, *ON_A_GPU, gib=17)["fits"] is False
    offload = "train.offload_ema=true"
    assert f"the same:\n  {offload}  (" in planned(project, *ON_A_GPU, gib=18, as_json=False)
    assert planned(project, *ON_A_GPU, offload, gib=18)["fits"] is True
    advice = planned(project, *NO_DISK_HAS, as_json=False).split("any of these:\n")[1].split()[0]
    assert advice.startswith("checkpoints.keep_last=")
    assert planned(project, *NO_DISK_HAS, advice)["fits"] is True


def test_a_remote_dataset_is_sized_from_its_listing(remote, hub, planned, monkeypatch):
    found = planned(remote, support.remote.SOURCE)
    assert not remote.results.exists()
    assert not any(name.endswith(".mp4") for name in map(str, hub.downloads))
    files = [*remote.data.rglob("*.mp4"), *remote.data.glob("data/*/*.parquet")]
    size = sum(file.stat().st_size for file in files)
    assert rows(found)["fetch"]["disk_gb"] * 1e9 == pytest.approx(size, abs=1000)
    assert (rows(found)["frames"]["disk_gb"], found["fits"]) == (None, True)
    room = SimpleNamespace(total=1, free=found["disk_gb"] * 1e9 + 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: room)
    assert planned(remote, support.remote.SOURCE)["fits"] is None


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ("train.steps=13", 3),
        ("train.steps=30 checkpoints.keep_last=3", 1),
        ("train.steps=30 checkpoints.keep_last=1 checkpoints.keep_every=12", 1),
    ],
)
def test_a_continued_run_counts_at_most_the_checkpoints_that_it_adds(original, keys, count):
    """It has those of steps 3 and 6. That of 6 is a target's and stays, which is not counted on."""
    plan = original.plan(*keys.split())
    job = TrainingJob(plan, plan.links["train"], DatasetFacts(plan))
    assert job.new_checkpoints(job.kept) == count


def test_a_login_nodes_card_is_not_taken_for_the_clusters(project, planned, monkeypatch):
    monkeypatch.setattr(command, "largest_card", lambda: Card("small", GIB))
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert planned(project, *ON_A_GPU)["fits"] is False
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    assert planned(project, *ON_A_GPU)["fits"] is None


def test_a_plug_in_that_does_not_tell_its_size_is_unknown(project, planned):
    found = planned(project, *ON_A_GPU, f"model.type={__name__}.OtherNetwork", gib=1)
    train = rows(found)["train"]
    assert (train["gpu_gib"], train["disk_gb"], found["fits"]) == (None, None, None)


def test_the_config_is_printed_resolved(project, planned):
    printed = planned(project, "train.lr=1e-4", as_json=False, only_config=True)
    assert yaml.safe_load(printed)["train"]["lr"] == 1e-4
    members = planned(project, "seed=1,2", only_config=True)
    assert {name: own["seed"] for name, own in members.items()} == {"seed=1": 1, "seed=2": 2}
    with pytest.raises(ConfigError, match="--gpu-memory 0: give"):
        planned(project, gib=0)


def test_a_run_refuses_only_what_surely_cannot_fit(project, planned):
    plan = project.plan("model.text=false", *ON_A_GPU)
    likely = rows(planned(project, *ON_A_GPU))["train"]["gpu_gib"]
    require_room(plan, plan.trainings, Card("a GPU", likely * GIB))
    require_room(plan, plan.trainings, None)
    with pytest.raises(ConfigError, match=r"does not fit a GPU \(8.0 GiB\): it needs at least"):
        require_room(plan, plan.trainings, Card("a GPU", 8 * GIB))


def test_fp8_is_refused_before_any_job_on_a_card_that_lacks_it(project):
    plan = project.plan("model.text=false", *ON_A_GPU, "train.precision=fp8", "train.compile=true")
    require_room(plan, plan.trainings, Card("an H200", 139 * GIB, (9, 0)))
    with pytest.raises(ConfigError, match=r"an A100 has 8\.0\. Set train\.precision=bf16"):
        require_room(plan, plan.trainings, Card("an A100", 79 * GIB, (8, 0)))


def test_a_run_never_refuses_work_that_is_done(original, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1, free=0))
    plan = original.plan("resources.gpus=1", "train.steps=3")  # whose checkpoint is there
    require_room(plan, plan.trainings, Card("a GPU", 1))
    plan = original.plan("train.steps=9")
    with pytest.raises(ConfigError, match="do not fit the disk"):
        require_room(plan, plan.trainings, None)


def with_free_bytes(monkeypatch, free_in):
    monkeypatch.setattr(shutil, "disk_usage", lambda at: SimpleNamespace(total=1, free=free_in(at)))


def test_the_disk_that_counts_is_the_one_behind_a_link(project, planned, tmp_path, monkeypatch):
    (other := tmp_path.resolve() / "other disk").mkdir()
    project.results.mkdir()
    (project.results / "train").symlink_to(other)
    plan = project.plan("model.text=false", *LARGE)
    monkeypatch.setattr(disks, "_device", lambda path: path.is_relative_to(other))
    with_free_bytes(monkeypatch, lambda at: 10**12 if at.is_relative_to(other) else 10**10)
    require_room(plan, plan.trainings, None)
    assert planned(project, *LARGE)["fits"] is True
    with_free_bytes(monkeypatch, lambda at: 10**9 if at.is_relative_to(other) else 10**12)
    assert planned(project, *LARGE)["fits"] is False
    with pytest.raises(ConfigError, match=r"do not fit the disk of .*other disk"):
        require_room(plan, plan.trainings, None)


def test_a_killed_saves_draft_counts_as_free(finished, monkeypatch):
    plan = finished.plan("train.steps=9")
    job = TrainingJob(plan, plan.links["train"], DatasetFacts(plan), at_least=True)
    with_free_bytes(monkeypatch, lambda _: job.disk_bytes - 1000)
    with pytest.raises(ConfigError, match="do not fit the disk"):
        require_room(plan, plan.trainings, None)
    (fresh_draft(job.run.checkpoint(9)) / "model.safetensors").write_bytes(bytes(1000))
    require_room(plan, plan.trainings, None)


def test_a_run_that_its_mirror_may_hold_is_not_refused(project):
    plan = project.plan("model.text=false", *ON_A_GPU, *NO_DISK_HAS, "checkpoints.mirror=s3://b/c")
    require_room(plan, plan.trainings, Card("a GPU", GIB))


def test_a_fault_in_an_estimate_stops_no_run(project, monkeypatch, caplog):
    plan = project.plan("model.text=false")
    monkeypatch.setattr(VideoModelConfig, "footprint", lambda *_: 1 / 0)
    require_room(plan, plan.trainings, None)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.slow
def test_snakemake_refuses_before_its_first_job_but_not_in_a_dry_run(project):
    changes = ["model.text=false", *NO_DISK_HAS]
    project.snakemake(*changes, flags=["-n"])
    refused = project.snakemake(*changes, succeeds=False)
    assert "do not fit the disk" in refused.output
    assert not refused.built
    assert project.snakemake(*changes, flags=["--until", "stage"]).built
