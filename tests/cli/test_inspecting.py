"""`robomill ls`, `show`, `why` and `diff`, called in this process."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from PIL import Image
from support import datasets, pretrained
from support.project import PROGRAMS, Project

from robomill.artifacts.links import link_experiment
from robomill.artifacts.locks import lock
from robomill.artifacts.manifest import read_manifest, write_manifest
from robomill.artifacts.registry import find_step
from robomill.artifacts.results import Results
from robomill.cli.main import app
from robomill.cli.spec_changes import Comparer, Pair
from robomill.cli.terminal import contrasted
from robomill.evaluation.labels import BORDER, TITLE
from robomill.pipeline.sweeps import plan_command
from robomill.report.preview import LOWEST
from robomill.utils.errors import RobomillError
from robomill.utils.files import write_json

LR = "train.lr=3e-4"
LR_TOLD = "train.lr: 0.003 -> 0.0003"


class Commands:
    def __init__(self, project, capsys):
        self.project, self._capsys = project, capsys

    def text(self, command, *words):
        project = self.project
        words = project.overrides(*words) if command == "why" else [*words, self.where]
        self._capsys.readouterr()
        app([command, *map(str, words)], standalone_mode=False)
        return self._capsys.readouterr().out

    def json(self, *words):
        return json.loads(self.text(*words, "--json"))

    def rows(self):
        return {row["id"]: row for row in self.json("ls")}

    def why(self, *changes):
        """The causes, by link."""
        steps = self.json("why", *changes)["steps"]
        return {step["link"]: [cause["text"] for cause in step["causes"]] for step in steps}

    def preview(self, link):
        return self.json("show", self.project.latest / link)["preview"]

    def id(self, link):
        return os.path.relpath((self.project.latest / link).resolve(), self.project.results)

    def delete(self, *links):
        for link in links:
            shutil.rmtree((self.project.latest / link).resolve())

    @property
    def where(self):
        return f"results={self.project.results}"


@pytest.fixture
def cli(finished, capsys):
    return Commands(finished, capsys)


def plan_only(project, *changes, name="demo"):
    """What a run leaves that is killed before its first job."""
    plan = plan_command(project.overrides(*changes))
    for spec in plan.specs.values():
        plan.results.write_spec(spec)
    link_experiment(plan.results, name, plan.links)
    return plan


def kill_training(cli):
    target = (cli.project.latest / "train").resolve()
    (target / "manifest.json").unlink()
    shutil.rmtree(target.parent / "checkpoints/step-00000006")
    return target


def pictures_in(sheet, side=16):
    """Rows x columns x side x side x 3, of a contact sheet of small squares."""
    pixels = np.asarray(Image.open(sheet))
    tops = range(TITLE, len(pixels), TITLE + LOWEST + BORDER)
    lefts = range(BORDER, pixels.shape[1], LOWEST + BORDER)
    cut = np.array([[pixels[y : y + LOWEST, x : x + LOWEST] for x in lefts] for y in tops])
    return cut[:, :, :: LOWEST // side, :: LOWEST // side]


# ls


def test_ls_lists_every_artifact(cli, original):
    rows = cli.rows()
    assert sorted(rows) == sorted(original.first_run.built)
    assert {(row["state"], *row["experiments"]) for row in rows.values()} == {("finished", "demo")}
    manifest = cli.project.latest / "filter/manifest.json"
    then = (datetime.now(UTC) - timedelta(hours=3, minutes=20)).isoformat(timespec="seconds")
    write_json(manifest, json.loads(manifest.read_text()) | {"finished": then})
    table = cli.text("ls")
    assert all(artifact in table for artifact in rows)
    assert re.search(r"^filter/\S+ +finished +[\d.]+ kB +3 h +demo$", table, re.MULTILINE)
    assert cli.rows()[cli.id("filter")]["finished"] == then


def test_ls_tells_a_running_job_from_a_dead_one(cli):
    target = kill_training(cli)
    assert "unfinished (step 3 saved)" in cli.text("ls")
    with lock(target):
        assert "running (step 3 saved)" in cli.text("ls")


def test_ls_counts_a_run_once(cli):
    run = cli.project.run.folder
    shutil.copytree(run / "steps-6", run / "steps-12", symlinks=True)
    sizes = [row["bytes"] for row in cli.json("ls", "--step", "train")]
    files = [path for path in run.rglob("*") if path.is_symlink() or path.is_file()]
    assert len(sizes) == 2
    assert sum(sizes) == sum(p.lstat().st_size for p in files if not p.is_dir())
    for target in ("steps-6", "steps-12"):
        shutil.rmtree(run / target)
    (row,) = cli.json("ls", "--step", "train")
    assert (row["id"], row["saved_step"]) == (f"train/{run.name}", 6)
    assert row["bytes"] > 0.9 * sum(sizes)


def test_ls_names_members_and_indirect_users(cli):
    train, filtered = cli.id("train"), cli.id("filter")
    plan_only(cli.project, f"init={train}", "filter.exclude=[0]", name="tuned")
    plan_only(cli.project, "seed=0,1")
    rows = cli.rows()
    assert rows[train]["experiments"] == ["demo/seed=0", "tuned"]
    assert rows[filtered]["experiments"] == ["demo/seed=0", "demo/seed=1"]
    assert rows[filtered]["needed_by"] == ["tuned"]
    assert "demo/seed=0, demo/seed=1 (tuned)" in cli.text("ls")


def test_ls_goes_on_past_damage(cli):
    (cli.project.latest / "filter/manifest.json").write_text('{"format": 1, "sp')
    (cli.project.latest / "codec/codec.safetensors").write_bytes(b"")
    rows = cli.rows()
    damaged = {artifact for artifact, row in rows.items() if row["state"] == "damaged"}
    assert damaged == {cli.id("filter"), cli.id("codec")} and len(rows) == 16
    assert "codec.safetensors is missing or not the" in cli.text("ls")
    assert "val_fraction=0.1" in cli.text("show", "filter")


def test_ls_folds_shards_and_survives_a_closed_pipe(tmp_path, capsys, original):
    cli, manifest = Commands(Project(tmp_path), capsys), read_manifest(original.latest / "filter")
    for number in range(50):
        artifact = f"stage/{number:06d}-{number:06d}-0123456789ab"
        (folder := tmp_path / "results" / artifact).mkdir(parents=True)
        write_manifest(folder, replace(manifest.spec, id=artifact), time.monotonic())
    _, line, total = cli.text("ls").splitlines()
    assert line.startswith("stage/ (50 shards)  finished") and total.startswith("50 artifacts")
    assert len(cli.text("ls", "--step", "stage").splitlines()) == 52
    with pytest.raises(RobomillError, match="Did you mean stage"):
        cli.text("ls", "--step", "stages")
    reader, writer = os.pipe()
    os.close(reader)
    for flags in ([], ["--json"]):
        command = [PROGRAMS / "robomill", "ls", cli.where, *flags]
        assert not subprocess.run(command, stdout=writer, stderr=subprocess.PIPE).stderr
    os.close(writer)


# show


def test_show_takes_an_id_a_part_of_one_or_a_path(cli):
    artifact = cli.id("filter")
    for name in (artifact, artifact[-6:], cli.project.latest / "filter"):
        facts = cli.json("show", name)
        assert facts["id"] == artifact
    assert list(facts["upstream"]) == facts["spec"]["inputs"]["stage"]
    assert {cli.id("normalizer"), cli.id("export")} < set(facts["downstream"])
    assert cli.id("frames/000000-000001") not in facts["downstream"]
    with pytest.raises(RobomillError, match="fits 2 artifacts"):
        cli.text("show", "stage")


def test_a_training_and_its_scores_name_the_report(cli):
    page = f"{cli.project.results}/{cli.id('report')}/index.html"
    assert page in cli.preview("train")["files"] and page in cli.preview("evaluate")["files"]


def test_every_step_has_a_preview_and_nothing_changes(cli):
    def contents():
        paths = [p for p in cli.project.results.rglob("*") if "previews" not in p.parts]
        kept = (path for path in paths if "planner" not in path.parts)
        return {path: path.lstat().st_mtime_ns for path in kept}

    before, drawn = contents(), set()
    for artifact in cli.rows():
        preview = cli.json("show", artifact)["preview"]
        assert preview["facts"] or preview["tables"] or preview["files"], artifact
        assert not preview["notes"] and all(map(os.path.exists, preview["files"]))
        if preview["picture"]:
            assert preview["picture"] == f"{cli.project.results}/previews/{artifact}.png"
            drawn.add(artifact.partition("/")[0])
    assert drawn == {"stage", "frames", "normalizer", "codec", "train"}
    scores = cli.preview("evaluate")["tables"]["scores"]
    assert (
        scores[0]
        == {"set": "val", "metric": "psnr"} | cli.project.read("evaluate/metrics.json")["psnr"]
    )
    shown = cli.text("show", "train")
    assert "├─ stage/ (2 shards)" in shown and "workers†=0" in shown and "step-00000003" in shown
    cli.text("why", LR)
    cli.text("diff", "stage/000000", "stage/000002")
    assert contents() == before


def test_a_contact_sheet_has_each_episodes_own_frames(cli, tmp_path):
    cli.text("show", "frames/000002", "--out", tmp_path / "sheet.png")
    numbers = [datasets.numbers_in(row) for row in pictures_in(tmp_path / "sheet.png")]
    assert numbers == [[(2, n) for n in (1, 4, 6, 9, 12, 14)], [(3, n) for n in range(1, 18, 3)]]
    for out in (cli.project.latest / "filter/sheet.png", tmp_path / "sheet.txt"):
        with pytest.raises(RobomillError, match="--out"):
            cli.text("show", "frames/000002", "--out", out)


def test_histograms_count_the_kept_rows_and_give_way_without_them(cli):
    cli.project.build("normalizer", "filter.exclude=[3]")
    filtered = cli.preview("filter")
    assert filtered["tables"]["causes"] == [{"cause": "filter.exclude", "episodes": 1}]
    assert filtered["tables"]["episodes"][0]["episode"] == 3
    row = cli.preview("normalizer")["tables"]["histograms"][1]
    assert (row["column"], row["channel"], row["low"], row["high"]) == ("action", 1, 0, 15)
    assert sum(row["train"]) + sum(row["val"]) == filtered["facts"]["kept_frames"] == 42
    stage = cli.id("stage/000000-000001")
    cli.delete("stage/000000-000001")
    preview = cli.preview("normalizer")
    assert preview["notes"] == [f"Left out the histograms: its input {stage} has been deleted."]
    assert len(preview["tables"]["statistics"]) == 5
    assert "stage/ (2 shards)  [1 deleted]" in cli.text("show", cli.id("normalizer"))
    assert cli.preview("frames/000000-000001")["picture"]


def test_show_gives_an_unfinished_steps_spec_and_log(cli):
    plan = plan_only(cli.project, "filter.exclude=[0]")
    log = plan.results.log(plan.links["filter"]).with_suffix(".log.all")
    log.write_text("".join(f"line {number}\n" for number in range(100)))
    facts = cli.json("show", cli.project.latest / "filter")
    assert (facts["state"], facts["spec"]["config"]["filter"]["exclude"]) == ("unfinished", [0])
    assert facts["log_tail"] == [f"line {number}" for number in range(80, 100)]
    assert cli.json("show", plan.links["train"])["state"] == "planned"


def test_a_datasets_text_stays_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    cli = Commands(Project(tmp_path), capsys)
    datasets.write_v2(cli.project.data, (12,), images=True, tasks=["[/b] :smile: \x1b[2J\x9b\nx"])
    cli.project.build("captions")
    for step in ("stage", "captions"):
        shown = cli.text("show", step)
        assert r"[/b] :smile: \x1b[2J\x9b" in shown and "\x1b[2J" not in shown


@pytest.mark.slow
def test_latents_are_decoded_beside_their_frames(cli):
    import torch
    import zarr

    from robomill.models.encoders.wan_vae import WanVae

    vae = pretrained.save_wan_vae(cli.project.folder / "wan/vae")
    keys = ["codec.kind=wan_vae", f"codec.wan_vae.source={vae.parent}", "codec.cache_latents=true"]
    cli.project.build("latents", *keys, "window.frames=9", "window.stride=4")
    link = "latents/000000-000001"
    rows = pictures_in(cli.preview(link)["picture"])
    expected = [[(e, start + n) for n in range(5)] for e, start in [(0, 0), (1, 0), (1, 4)]]
    assert list(map(datasets.numbers_in, rows[::2])) == expected
    stored = zarr.open_array(cli.project.latest / link / "latents.zarr", mode="r")[:]
    whole = WanVae(vae).decode(torch.from_numpy(stored)).numpy()
    np.testing.assert_allclose(rows[1::2], whole[:, 0, :5], atol=1)
    cli.delete("frames/000000-000001")
    preview = cli.preview(link)
    assert "Left out the frames" in preview["notes"][0]
    np.testing.assert_equal(pictures_in(preview["picture"]), rows[1::2])


@pytest.mark.slow
def test_a_horizon_shows_its_scores_by_frame(cli):
    cli.project.build("horizon", "horizon.frames=4", "horizon.clips=2", "horizon.videos=1")
    preview, psnr = cli.preview("horizon"), cli.project.read("horizon/metrics.json")["psnr"]
    assert [row["psnr.model"] for row in preview["tables"]["frames"]] == psnr["model"]
    assert preview["picture"] and preview["files"][0].endswith(".mp4")


# why


def test_why_names_the_key_and_no_unhashed_one(cli):
    unhashed = ["train.workers=3", "validation.every=7", "evaluate.batch_size=3"]
    assert cli.why(*unhashed) == {}
    assert cli.why(LR, *unhashed) == {
        "train": [LR_TOLD],
        "evaluate": ["its input train changes"],
        "export": ["its input train changes", "its input evaluate changes"],
        "report": ["its input train changes", "its input evaluate changes"],
    }
    assert f"steps-6\n  {LR_TOLD}\n" in cli.text("why", LR)


def test_why_shows_where_long_values_part_and_only_the_kind_of_another_codec(cli):
    told = contrasted(list(range(40)), list(range(41)))
    assert told == "..., 35, 36, 37, 38, 39] -> ..., 35, 36, 37, 38, 39, 40]"
    causes = cli.why("codec.kind=pixels")["train"]
    assert 'codec.kind: "linear" -> "pixels"' in causes
    assert not [cause for cause in causes if "codec.linear" in cause]


def test_why_names_the_file_and_the_new_episodes(cli):
    data = cli.project.data
    shutil.rmtree(data)
    datasets.write_v2(data, (*datasets.LENGTHS, 12))
    datasets.edit_table(datasets.data_file(data, 3), action=lambda rows: rows[::-1])
    causes = cli.why()
    assert causes["stage/000002-000003"] == ["data/chunk-000/episode_000003.parquet changed"]
    assert causes["stage/000004-000004"] == ["never built"]
    assert causes["filter"] == ["dataset gains episodes 4", "its input stage changes"]
    assert "stage/000000-000001" not in causes


def test_why_finds_the_cause_behind_links_that_have_moved(cli):
    cli.project.build("normalizer", "filter.exclude=[0]")
    causes = cli.why("filter.exclude=[0]")
    assert "filter" not in causes
    assert causes["codec"] == ["filter.exclude: [] -> [0]", "its input filter changes"]
    assert cli.why("filter.exclude=[0,2]")["filter"] == ["filter.exclude: [0] -> [0, 2]"]


def test_why_tells_targets_kills_deletions_and_versions_apart(cli, monkeypatch):
    assert cli.why("train.steps=9")["train"][0] == "a higher target: continues from step 6"
    assert "checkpoint at step 3" in cli.why("train.steps=3")["train"][0]
    cli.delete("codec", "report")
    assert cli.why() == {"report": ["deleted"]}
    with monkeypatch.context() as patch:
        patch.setattr(find_step("export"), "version", 99)
        assert re.fullmatch(r"robomill's version of export: \d+ -> 99", cli.why()["export"][0])
    cli.delete("evaluate", "export")
    kill_training(cli)
    (cli.project.latest / "normalizer/stats.json").write_text("")
    found = cli.json("why")
    causes = {step["link"]: [cause["text"] for cause in step["causes"]] for step in found["steps"]}
    assert (causes["train"], causes["codec"]) == (["unfinished: resumes at step 3"], ["deleted"])
    assert "stats.json is missing or not the" in found["notes"][-1]


def test_why_names_the_damage_of_a_training_that_no_job_reads(cli):
    (cli.project.latest / "train/checkpoint/model.safetensors").write_bytes(b"")
    found = cli.json("why")
    assert not found["steps"]
    assert "model.safetensors cannot be read" in found["notes"][-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("deleted", "changes"),
    [
        (["frames/000000-000001", "codec", "evaluate"], ["sampling.steps=3"]),
        (["normalizer", "stage/000002-000003"], ["seed=0,1", "train.steps=6,9"]),
        (["filter", "text_embeddings"], ["captions.default=Go"]),
    ],
)
def test_why_lists_what_snakemake_would_run(cli, deleted, changes):
    cli.delete(*deleted)
    told = [step["id"] for step in cli.json("why", *changes)["steps"]]
    output = cli.project.snakemake(*changes, flags=["-n"]).output
    scheduled = re.findall(r"^    output: \S+/results/(\S+)/done\.json", output, re.MULTILINE)
    assert told and sorted(told) == sorted(scheduled)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        (
            [],
            "frames.height=24 frames.jpeg_quality=80 window.frames=9 normalizer.mode=z_score "
            "normalizer.tolerance=0.01 codec.linear.channels=4 codec.linear.whiten=true seed=1 "
            "text.length=30 captions.default=Go captions.template=a{task} split.seed=2 "
            "dataset.flip=vertical dataset.state=null model.layers=3 train.schedule.warmup=1 "
            "sampling.steps=3 evaluate.clips=2 train.batch_size=2 validation.sets.val.episodes=1",
        ),
        (
            ["sampling.guidance=2", "train.text_dropout=0.1", "actions.mode=relative"],
            "sampling.negative_prompt=blur actions.anchors=[0,1,null] window.stride=2",
        ),
        (
            ["experiment=robocasa_pi05", "size=tiny"],
            "language.length=99 language.fast.scale=5 language.fast.length=100 window.chunk=4 "
            "state.channels=[0]",
        ),
    ],
)
def test_changes_have_the_names_that_were_typed(original, tmp_path, recipe, changes):
    words = [f"dataset.source={original.data}", f"results={tmp_path}", *recipe]
    old, new = plan_command(words), plan_command([*words, *changes.split()])
    pairs = [Pair(a, new.links[link], link) for link, a in old.links.items()]
    found = Comparer((old.specs | new.specs).get).roots(pairs)
    named = {change.name for change in found if change.kind == "key" and change.hashed}
    assert named == {word.partition("=")[0] for word in changes.split()}


# diff


def test_diff_follows_inputs_to_the_key_and_marks_what_is_unhashed(cli):
    old = cli.id("evaluate")
    new = plan_only(cli.project, LR, "train.workers=3").links["evaluate"]
    found = cli.json("diff", old, new)
    changes = [(change["text"], change["step"], change["hashed"]) for change in found["changes"]]
    assert (LR_TOLD, "train", True) in changes
    assert ("train.workers: 0 -> 3", "train", False) in changes
    assert [text for text, _, hashed in changes if hashed] == [LR_TOLD]
    assert f"{new} is planned" in found["notes"][-1]
    assert "They are the same." in cli.text("diff", old, old)
    with pytest.raises(RobomillError, match="of different steps"):
        cli.text("diff", old, "filter")


@pytest.mark.slow
def test_diff_compares_members_by_their_keys_and_results(cli):
    cli.project.build("normalizer", "filter.exclude=[3]")
    plan_only(cli.project, "filter.exclude=[],[3]")
    found = cli.json("diff", "demo/filter.exclude=[]", "filter.exclude=[3]")
    assert [c["text"] for c in found["changes"] if c["hashed"]] == ["filter.exclude: [] -> [3]"]
    results = {(row["step"], row["name"]): (row["a"], row["b"]) for row in found["results"]}
    assert results["filter", "episode 3"] == ("train, rows 0:18", "excluded by filter.exclude")
    assert results["normalizer", "action[1].max"] == (17, 15)
    assert re.search(r"dropped +0 +1 +\+1", cli.text("diff", found["a"], found["b"]))
    with pytest.raises(RobomillError, match="demo is a sweep"):
        cli.text("diff", "demo", found["b"])


@pytest.mark.slow
def test_diff_gives_two_targets_their_steps_and_scores(cli):
    old, first = cli.id("evaluate"), cli.project.read("evaluate/metrics.json")
    cli.project.build("evaluate", "train.steps=3")
    found = cli.json("diff", old, cli.id("evaluate"))
    assert [c["text"] for c in found["changes"] if c["hashed"]] == ["train.steps: 6 -> 3"]
    second = cli.project.read("evaluate/metrics.json")
    row = {"step": "evaluate", "name": "val.psnr.model"}
    assert row | {"a": first["psnr"]["model"], "b": second["psnr"]["model"]} in found["results"]


@pytest.mark.slow
def test_only_decoding_needs_torch(finished):
    stages = list(Results(finished.results).artifacts("stage"))
    commands = [["ls"], ["why", *finished.overrides(LR)], ["diff", *stages], ["show", "train"]]
    commands.append(["runs"])
    script = (
        "import sys\nfrom robomill.cli.main import app\n"
        f"for words in {commands!r}:\n    app(words, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    assert LR_TOLD in finished.call([sys.executable, "-c", script]).stdout
