"""An export by itself: new prompts, its card, and the way to the Hub and back."""

import inspect
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from support import datasets, exports, minio
from support.datasets import CAMERA
from support.hub import files_in, serving

import robomill
from robomill import RobomillError
from robomill.artifacts.job import Job
from robomill.config.export import CardSource, StartingWeights
from robomill.config.finetuning import LoraConfig
from robomill.config.language import PromptConfig
from robomill.config.step_settings import HubFiles
from robomill.config.training import TrainConfig
from robomill.data.store.prompts import Embeddings, write_embeddings
from robomill.inference.export import copy_placeless, open_export
from robomill.inference.hub_upload import Destination
from robomill.inference.prompts import REMEMBERED, EmbeddedPrompts, open_prompts
from robomill.models.encoders.text_encoder import TextEncoder
from robomill.models.encoders.wan_vae import WanVae
from robomill.report.intervals import Resampled
from robomill.report.model_card import model_card
from robomill.steps.push import uploads
from robomill.utils.errors import ConfigError

bucket = minio.bucket
NAME, PUSH = "maker/cups", "export.hub=maker/cups"
OBSERVATION = {CAMERA: datasets.picture(0, 0), "action": np.zeros((4, 3))}
OBSERVATION["task"] = datasets.TASKS[0]
NEW = "pull the cup"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return exports.save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, encoder):
    return exports.random_export(tmp_path_factory.mktemp("tiny"), encoder, rays=True)


@pytest.fixture
def export(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "export")


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def with_text(export, **keys):
    edit(export / "export.json", lambda settings: settings["text"].update(keys))
    return export


def embedding(encoder, task):
    return TextEncoder(encoder, exports.LENGTH).encode(f"robot {task}")


# New prompts


def test_a_new_prompt_has_the_bits_that_the_step_gives(finished):
    model = open_export(finished.latest / "export", device="cpu")
    assert model.settings.text.encoder.repository == "google-t5/t5-small"
    answer = model.predict(OBSERVATION | {"task": "juggle"})[CAMERA]
    assert answer.shape == (4, 16, 16, 3)
    job = finished.build("text_embeddings", "captions.default=juggle")
    assert np.array_equal(model.prompts["juggle"], Embeddings(job.out)["juggle"])

    plan = finished.plan()
    job = Job.read(plan.results.write_spec(plan.specs[plan.links["export"]]))
    with pytest.raises(RobomillError, match="no embedding of the prompt 'juggle'"):
        open_prompts(job)["juggle"]


def test_the_encoder_is_fetched_for_the_first_new_prompt_and_few_are_kept(
    export, encoder, hub, monkeypatch
):
    files = {f"text/{name}": body for name, body in files_in(encoder).items()}
    commit = hub.commit("models/maker/t5", files)
    hub.commit("models/maker/t5", {})
    pinned = {"kind": "hub", "repository": "maker/t5", "commit": commit, "names": list(files)}
    prompts = open_export(with_text(export, encoder=pinned), device="cpu").prompts
    assert prompts[exports.TASK].any()
    assert prompts[""].any()
    assert not hub.requests
    assert np.array_equal(prompts[NEW], embedding(encoder, NEW))

    encode, encoded = TextEncoder.encode, []
    monkeypatch.delattr(TextEncoder, "__init__")
    monkeypatch.setattr(TextEncoder, "encode", lambda *call: encoded.append(1) or encode(*call))
    others = [f"pull{' ' * gap}cup" for gap in range(1, REMEMBERED + 1)]
    for task in [NEW, *others, others[-1], NEW]:
        prompts[task]
    assert len(encoded) == REMEMBERED + 1


def test_a_copy_of_the_encoder_serves_and_another_is_refused(export, encoder, tmp_path):
    def embed(**keys):
        return open_export(export, device="cpu", **keys).prompts[NEW]

    other = exports.save_encoder(tmp_path / "other", seed=1)
    assert np.array_equal(embed(), embedding(encoder, NEW))
    with pytest.raises(RobomillError, match=r"has another model\.safetensors than training had"):
        embed(text_encoder=other)
    with pytest.raises(RobomillError, match="gone is no folder"):
        embed(text_encoder=tmp_path / "gone")

    names = list(files_in(encoder))
    pinned = {"kind": "hub", "repository": "maker/t5", "commit": "0" * 40, "names": names}
    with_text(export, encoder=pinned)
    assert np.array_equal(embed(text_encoder=encoder), embedding(encoder, NEW))
    with pytest.raises(RobomillError, match="other is not the encoder of training"):
        embed(text_encoder=other)
    with pytest.raises(RobomillError, match=r"has no config\.json.*text_encoder=FOLDER"):
        embed(text_encoder=tmp_path)
    with_text(export, encoder=pinned | {"names": ["../other/config.json"]})
    with pytest.raises(RobomillError, match="outside its text encoder's source"):
        embed(text_encoder=encoder)


def test_a_long_prompt_is_cut_or_refused_as_in_training(export, encoder, capsys):
    prompts, long = open_export(export, device="cpu").prompts, "push " * 9
    for task, message in [
        (long, "has 11 tokens, and the model reads 8"),
        ("a" * 10**6, "the limit is 100,000"),
        ("cup \ud800", "not valid Unicode"),
    ]:
        with pytest.raises(RobomillError, match=message):
            prompts[task]
    prompts = open_export(with_text(export, overflow="truncate"), device="cpu").prompts
    assert np.array_equal(prompts[long], embedding(encoder, long))
    assert "It is cut" in capsys.readouterr().out


@pytest.mark.slow
def test_an_encoder_in_s3_is_fetched_unless_it_has_changed(export, encoder, bucket):
    objects = {}
    for name, body in files_in(encoder).items():
        etag = bucket.put_object(Key=f"t5/{name}", Body=body).e_tag.strip('"')
        objects[name] = {"size": len(body), "etag": etag}
    place = {"kind": "s3", "bucket": bucket.name, "prefix": "t5/"}
    with_text(export, encoder=place | {"objects": objects})
    assert np.array_equal(open_export(export, device="cpu").prompts[NEW], embedding(encoder, NEW))
    bucket.put_object(Key="t5/config.json", Body=b"{}")
    with pytest.raises(RobomillError, match=r"t5/config\.json has changed"):
        open_export(export).prompts[NEW]


def test_the_id_does_not_depend_on_where_things_lie_or_go(project, encoder, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", hub.token)
    first = project.plan(f"text.encoder.source={encoder}")
    moved = [
        f"text.encoder.source={shutil.copytree(encoder, project.folder / 't5')}",
        f"dataset.source={shutil.copytree(project.data, project.folder / 'moved')}",
    ]
    assert ("push" not in first.links, hub.requests) == (True, 0)
    second = project.plan(*moved, PUSH)
    assert second.specs.keys() - first.specs.keys() == {second.links["push"]}
    assert any("its users need a copy" in note for note in second.notes)


# The card


def test_the_card_is_told_of_data_and_weights_on_the_hub(project, encoder, hub):
    hub.commit("datasets/maker/recordings", files_in(project.data))
    commit = hub.commit("models/maker/base", {"model.safetensors": b""})
    keys = ["dataset.source=hf://maker/recordings", "model.weights.source=maker/base"]
    keys += ["model.given_as=tokens", "model.residual=false", "model.flow.predict=velocity"]
    plan = project.plan(*keys, f"text.encoder.source={encoder}")
    told = plan.specs[plan.links["export"]].config
    assert told["sources"][0]["repository"] == "maker/recordings"
    assert (told["start"]["is_trained"], told["start"]["hub"]["commit"]) == (False, commit)


def test_the_card_tells_of_the_run_and_its_snippet_runs(original, monkeypatch):
    text = (original.latest / "export/README.md").read_text()
    assert ModelCard(text).data.library_name == "robomill"
    psnr = original.read("evaluate/metrics.json")["psnr"]
    for part in [
        "3 for training, 1 held out, 0 dropped",
        "It started from random weights",
        "6 steps of 4 samples",
        f"| **Model** | {psnr['model']:.2f} |",
        f"| Repeat the last given frame | {psnr['repeat_last']:.2f} |",
        "- `action`: 4 × 3,",  # noqa: RUF001
    ]:
        assert part in text
    monkeypatch.chdir(original.latest / "export")
    exec(exports.snippets(text)[0], names := {})
    assert names["answer"][CAMERA].shape == (4, 16, 16, 3)


def test_the_card_gives_intervals_where_there_are_enough_episodes(export):
    figures = {"clips": 9, "episodes": 9, "split": "val", "from_target": [], "prompt": None}
    figures["psnr"] = {"model": 21.0}
    record = exports.training_record(scores={"val": figures})
    assert "interval" not in model_card(open_export(export), record, has_diffusers=False)
    resampled = {"val": {"psnr": {"model": Resampled(np.repeat([20.0, 22.0], 50), 9)}}}
    card = model_card(
        open_export(export), replace(record, resampled=resampled), has_diffusers=False
    )
    assert "| **Model** | 21.00 (20.00 to 22.00) |" in card and "95% intervals" in card


def test_a_users_text_stays_text_and_scores_keep_their_caveats(export, monkeypatch):
    odd = "a`` | <img src=x> [b](c)\n```\n# d: *e* \\"
    edit(export / "blueprint.json", lambda b: b["samples"]["clip"].update(cameras=[odd]))
    figures = {"clips": 2, "episodes": 1, "psnr": {"model": None, "codec": 31.0}}
    caveats = {"split": "train", "from_target": ["control"], "prompt": odd}
    base = HubFiles(repository="maker/no", commit="abc", names=[])
    record = exports.training_record(
        sources=[CardSource(name="main", format=odd, fps=None, repository="null/1e3")],
        scores={odd: figures | caveats, "all": figures | caveats},
        start=StartingWeights(is_trained=False, hub=base),
        train=TrainConfig(batch_size=4, lr=1, steps=6, freeze=[odd], lora=LoraConfig(rank=4)),
    )
    text = model_card(open_export(export), record, has_diffusers=False)
    card = ModelCard(text)
    assert (card.data.datasets, card.data.base_model) == (["null/1e3"], "maker/no")
    page = MarkdownIt().enable("table").render(card.text)
    assert page.count("<code>a`` | &lt;img src=x&gt; [b](c) ``` # d: *e* \\</code>") == 8
    tags = {"<img": 0, "<a ": 0, "<em>": 0, "<h1>": 1, "<table>": 2}
    assert {tag: page.count(tag) for tag in tags} == tags
    assert "published weights: `maker/no` at commit `abc`" in text
    assert "LoRA adapters of rank 4" in text
    for part in ["These are training clips", "control came from the target", "| **Model** | ∞ |"]:
        assert part in text
    monkeypatch.chdir(export)
    exec(exports.snippets(text)[0], names := {})
    assert list(names["answer"]) == [odd]


def test_the_card_gives_the_closed_loop_success_and_says_which_step_was_chosen(tiny):
    def card(*tried):
        figures = {"step": 6, "target_step": 9, "episodes": 10, "success": 0.6, "interval": [0, 1]}
        protocol = {"environment": "pusht", "max_steps": 9, "execute": 4}
        rollouts = figures | protocol | {"selection": [{"step": step} for step in tried]}
        return model_card(model, exports.training_record(rollouts=rollouts), has_diffusers=False)

    model = open_export(tiny)
    assert "**60.0%**" in card() and "was chosen" not in card()
    assert "The run went to step 9. Step 6 was chosen of 3 checkpoints" in card(3, 6, 9)


# The Hub


def test_a_push_is_one_commit_that_loads_by_its_name(finished, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", hub.token)
    export = files_in(finished.latest / "export")
    del export["manifest.json"], export["done.json"]
    finished.build("push", PUSH)
    commit, files = hub.repositories[f"models/{NAME}"]["main"]
    assert files == export | {".gitattributes": b""}
    assert (finished.read("push/push.json")["commit"], hub.private) == (commit, True)
    assert len(hub.repositories[f"models/{NAME}"]) == 3  # main, its creation and the push
    assert not any(bytes(finished.folder.parent) in body for body in files.values())

    more = {"diffusers/transformer/config.json": b"{}", "LICENSE": b"Mine."}
    hub.commit(f"models/{NAME}", files | more)
    expected = robomill.load(finished.latest / "export").predict(OBSERVATION)[CAMERA]
    assert np.array_equal(robomill.load(NAME).predict(OBSERVATION)[CAMERA], expected)
    assert not more.keys() & set(hub.downloads)
    heir = finished.plan(f"init={NAME}")
    start = heir.specs[heir.links["export"]].config["start"]
    assert (start["is_trained"], start["hub"]["repository"]) == (True, NAME)

    edit(finished.latest / "export/export.json", lambda own: own["sampling"].update(steps=1))
    Destination(NAME, private=True).replace(uploads(finished.latest / "export"), "Add another")
    _, files = hub.repositories[f"models/{NAME}"]["main"]
    assert files.keys() == export.keys() | {".gitattributes", "LICENSE"}
    assert open_export(NAME).settings.sampling.steps == 1
    assert open_export(NAME, revision=commit).settings.sampling.steps == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.delenv("HF_TOKEN")
    assert open_export(NAME).settings.sampling.steps == 1
    assert not finished.plan(PUSH).notes


def test_the_place_of_a_local_encoder_stays_at_home(tiny, encoder, hub):
    assert str(encoder).encode() in (tiny / "export.json").read_bytes()
    assert str(encoder).encode() not in uploads(tiny)["export.json"]
    hub.commit(f"models/{NAME}", files_in(tiny))
    with pytest.raises(RobomillError, match="does not say where its files are"):
        open_export(NAME).prompts[NEW]
    prompts = open_export(NAME, device="cpu", text_encoder=encoder).prompts
    assert np.array_equal(prompts[NEW], embedding(encoder, NEW))


def test_a_vae_forgets_where_it_was_once_loaded_from(export):
    edit(export / "codec/config.json", lambda config: config.update(_name_or_path="/home/ann/vae"))
    copy_placeless(export / "codec", export / "copy")
    assert "/home/ann" not in (export / "copy/config.json").read_text()
    assert WanVae(export / "copy").vae.config.base_dim == 4


def test_a_push_that_cannot_succeed_is_refused_beforehand(hub, monkeypatch):
    def refuses(message, name=NAME):
        with pytest.raises(ConfigError, match=message):
            Destination(name, private=True).check()

    refuses("needs a token that may write")
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    refuses("does not accept your token")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    refuses("may write only under maker", "other/cups")
    hub.role = "read"
    refuses("may only read")
    hub.role = "fineGrained"
    with pytest.raises(ConfigError, match="does not let your token write there"):
        Destination("other/cups", private=True).replace({"README.md": b"Cups."}, "Add")
    assert not hub.repositories
    hub.commit(f"models/{NAME}", {"model.safetensors": b"Another's."})
    refuses(r"holds something that is no export: model\.safetensors")
    hub.commit(f"models/{NAME}", {".gitattributes": b""})
    refuses(r"is public, .* export\.private=false")
    Destination(NAME, private=False).check()


def test_planning_checks_the_push_and_still_works_offline(project, encoder, hub, monkeypatch):
    keys = [PUSH, f"text.encoder.source={encoder}"]
    with pytest.raises(ConfigError, match="Write owner/name"):
        project.plan("export.hub=https://huggingface.co/maker/cups")
    with pytest.raises(ConfigError, match="needs a token that may write"):
        project.plan(*keys)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    hub.stop()
    assert any("is not checked yet" in note for note in project.plan(*keys).notes)


def test_what_is_no_export_is_named(tiny, export, hub, tmp_path):
    hub.commit("models/maker/t5", {"config.json": b"{}"})
    edit(export / "export.json", lambda settings: settings.update(format=3, novelty=1))
    hub.commit(f"models/{NAME}", files_in(export))
    for place, keys, message in [
        (tmp_path / "gone", {}, "gone is no folder"),
        (tmp_path, {}, r"is no export: it has no export\.json"),
        (tiny, {"revision": "v1"}, "is for the Hub"),
        ("results/export", {}, "is no folder, and no repository"),
        ("maker/t5", {}, "is no export"),
        (NAME, {"revision": "v1"}, "has no revision v1"),
        (NAME, {}, "has format 3.*Upgrade"),
        (export, {}, "has format 3.*Upgrade"),
    ]:
        with pytest.raises(RobomillError, match=message):
            robomill.load(place, **keys)
    assert hub.downloads == ["export.json"]


def test_a_newer_blueprint_is_refused_before_the_weights_are_downloaded(export, hub):
    edit(export / "blueprint.json", lambda b: b.update(format=2, model={"kind": "later"}))
    hub.commit(f"models/{NAME}", files_in(export))
    for place in (export, NAME):
        with pytest.raises(RobomillError, match=r"blueprint\.json has format 2.*Upgrade"):
            robomill.load(place)
    assert hub.downloads == ["export.json", "blueprint.json"]


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_device_that_is_not_there_is_named(tiny, device):
    with pytest.raises(RobomillError, match=f"device={device}: .*Name cpu"):
        robomill.load(tiny, device=device)


def test_a_loaded_model_has_only_its_documented_names(tiny):
    names = [name for name in dir(robomill.load(tiny)) if not name.startswith("_")]
    assert names == ["observe", "predict", "predict_many", "reset", "write"]
    keys = ["export", "revision", "device", "dataset", "text_encoder", "strict", "results"]
    assert list(inspect.signature(robomill.load).parameters) == [*keys, "compile"]


def test_observations_and_seeds_must_come_in_pairs(tiny):
    model, seen = robomill.load(tiny), {"task": exports.TASK}
    assert model.predict_many([], []) == []
    for observations, seeds, message in [
        (seen, [0], "takes a list of observations"),
        ([seen, seen], [0], "2 observations need as many seeds, not 1"),
        ([np.zeros(3)], [0], "is ndarray, not a dict"),
        ([seen], [0.5], "0.5 is no whole number"),
    ]:
        with pytest.raises(RobomillError, match=message):
            model.predict_many(observations, seeds)


@pytest.mark.parametrize("name", ["export.json", "blueprint.json", "prompts/prompts.parquet"])
def test_a_damaged_file_is_named(export, name):
    (export / name).write_bytes(b"{")
    with pytest.raises(RobomillError, match=r"cannot be read|is incomplete or damaged"):
        robomill.load(export)


def test_an_export_imports_no_code_and_reads_nothing_outside(export, tiny, monkeypatch):
    (export / "stowaway.py").write_text("class Config: ...")
    monkeypatch.syspath_prepend(export)
    edit(export / "blueprint.json", lambda b: b["model"].update(type="stowaway.Config"))
    with pytest.raises(RobomillError, match="if you trust that module, import it first"):
        robomill.load(export)
    assert "stowaway" not in sys.modules
    (export / "blueprint.json").unlink()
    (export / "blueprint.json").symlink_to(tiny / "blueprint.json")
    with pytest.raises(RobomillError, match="leads out of the export"):
        robomill.load(export)


def test_a_datasets_text_keeps_its_template_beside_a_sets_equal_prompt(tmp_path):
    for name, prompt, value in [("dataset", "Do pick", 1), ("sets", "pick", 2)]:
        (tmp_path / name).mkdir()
        write_embeddings(tmp_path / name, {prompt: 1}, iter([np.full((1, 1), value, np.float16)]))
    config = PromptConfig(template="Do {task}")
    assert EmbeddedPrompts(config, tmp_path / "dataset", tmp_path / "sets")["pick"] == 1


@pytest.mark.slow
def test_loading_imports_nothing_that_only_training_needs():
    modules = "robomill.inference.export, robomill.models.wam.model, robomill.models.video.model"
    program = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"sympy", "torch.distributed.tensor"} & set(imported)
