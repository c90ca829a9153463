"""Published weights as their makers ship them: the sources, the files and the formats."""

import argparse
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from safetensors.torch import save_file
from support import minio, originals
from support.hub import files_in, serving
from transformers import AutoTokenizer, T5Config, T5EncoderModel

from robomill.artifacts.job import Job, execute
from robomill.artifacts.registry import find_step
from robomill.artifacts.results import Results
from robomill.config.encoders import Pretrained
from robomill.models.encoders.text_encoder import TextEncoder
from robomill.models.encoders.wan_vae import WanVae
from robomill.models.weight_files import read_weights
from robomill.pipeline.plan import PlanBuilder
from robomill.pipeline.pretrained import plan_pretrained
from robomill.utils.errors import ConfigError, RobomillError

bucket = minio.bucket
ONES = {"weight": torch.ones(300)}
CHOICES = [
    ({}, ["config.json", "model.safetensors"]),
    ({"files": ["model-720p.pt"]}, ["model-720p.pt"]),
    ({"files": ["*-480p*", "config.json"]}, ["config.json", "model-480p [2].PT"]),
    ({"files": ["model-480p [2].PT"]}, ["model-480p [2].PT"]),
    ({"files": ["tokenizer/tokenizer.pth"]}, ["tokenizer.pth"]),
    ({"folders": ["encoder/", "tokenizer"]}, ["config.json", "model.safetensors", "spiece.model"]),
    ({"files": ["model-720p.pt"], "folders": ["tokenizer"]}, ["model-720p.pt", "spiece.model"]),
]


@pytest.fixture
def published(tmp_path):
    root = tmp_path / "published/model"
    for name in ["model-720p.pt", "model-480p [2].PT", "tokenizer/tokenizer.pth"]:
        originals.save(ONES, root / name)
    (root / "tokenizer/spiece.model").write_text("pieces")
    for folder in [root, root / "encoder"]:
        folder.mkdir(exist_ok=True)
        save_file(ONES, folder / "model.safetensors")
        (folder / "config.json").write_text('{"width": 3}', encoding="utf-8-sig")
        (folder / "._model.safetensors").write_text("from macOS")
    return root


@pytest.fixture
def plan(tmp_path):
    def plan(source, key="model.weights", **choice):
        steps, results = PlanBuilder(), Results(tmp_path / "results")
        pinned = plan_pretrained(steps, results, key, Pretrained(source=str(source), **choice))
        return Job.read(results.write_spec(steps.specs[pinned.fetch[0]]))

    return plan


def fetched(job):
    execute(job, find_step("fetch").run)
    return sorted({path.name for path in job.out.iterdir()} - {"manifest.json", "done.json"})


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path / "cache") as server:
        server.commit("models/maker/model", files_in(published))
        yield server


@pytest.fixture
def s3(published, bucket):
    for path in published.rglob("*.*"):
        bucket.upload_file(str(path), f"my models/{path.relative_to(published)}")
    return f"s3://{bucket.name}/my models"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(folder)
    return folder


# Files


def test_transformer_engines_extra_state_is_left_out(tmp_path):
    states = [io.BytesIO(b"a pickle"), io.BytesIO(), None, torch.zeros(4, dtype=torch.uint8)]
    extras = {f"net.{n}._extra_state": state for n, state in enumerate(states)}
    originals.save({"net.weight": torch.ones(2), "step": 7, **extras}, tmp_path / "model.pt")
    save_file(ONES, tmp_path / "more.SAFETENSORS")
    (tmp_path / "._model.pt").write_text("from macOS")
    sizes = {name: len(tensor) for name, tensor in read_weights(tmp_path).items()}
    assert sizes == {"net.weight": 2, "weight": 300}


@pytest.mark.parametrize(("name", "save"), [("a.pt", torch.save), ("a.safetensors", save_file)])
def test_a_bad_file_is_named(tmp_path, name, save):
    save(ONES, tmp_path / name)
    whole = (tmp_path / name).read_bytes()
    for content, fault in [
        (whole[:-200], "damaged"),
        (b"", "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n", "a Git LFS pointer"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(RobomillError, match=f"{name} is {fault}"):
            read_weights(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"options": argparse.Namespace()}, "b.pt is damaged or needs argparse.Namespace"),
        ({"student": ONES}, r"b.pt has no named tensors .*entries: student"),
        (ONES, "b.pt and a.pt both hold weight"),
    ],
)
def test_a_file_that_is_no_plain_state_dict_is_refused(tmp_path, content, message):
    originals.save(ONES, tmp_path / "a.pt")
    originals.save(content, tmp_path / "b.pt")
    with pytest.raises(RobomillError, match=message):
        read_weights(tmp_path)


# Sources


@pytest.mark.parametrize(("choice", "names"), CHOICES)
def test_a_folder_and_the_hub_give_the_chosen_files(plan, published, hub, choice, names):
    assert fetched(plan(published, **choice)) == names
    job = plan("maker/model", **choice)
    assert set(hub.downloads) <= {"config.json", "encoder/config.json"}
    assert fetched(job) == names
    assert read_weights(job.out).keys() == ONES.keys()


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"files": ["model-720.pt"]}, "model.weights.files: .* Did you mean model-720p.pt"),
        ({"files": ["../model/model-720p.pt"]}, "a path within the source"),
        ({"folders": ["vae"]}, "file in vae/ .* model.weights.folders"),
        ({"folders": ["tokenizer"]}, "no weights, only spiece.model"),
        ({"folders": [".", "encoder"]}, "config.json and encoder/config.json would both"),
        ({"revision": "v2"}, "model.weights.revision=v2"),
    ],
)
def test_a_wrong_choice_is_refused_at_planning(plan, published, hub, choice, message):
    for source in [published, "maker/model"]:
        with pytest.raises(ConfigError, match=message):
            plan(source, **choice)


def test_one_file_is_a_source(plan, published):
    job = plan(published / "model-720p.pt")
    assert job.spec.id == plan(published, files=["model-720p.pt"]).spec.id
    assert fetched(job) == ["model-720p.pt"]
    with pytest.raises(ConfigError, match=r"is one file.* model.weights.folders=\[\]"):
        plan(published / "model-720p.pt", folders=["vae"])
    with pytest.raises(ConfigError, match="there is no folder"):
        plan("weights/gone.pt")


def test_an_export_is_a_source(plan, original):
    names = fetched(plan(original.latest / "export"))
    assert names == ["blueprint.json", "checksums.json", "export.json", "model.safetensors"]


def test_the_hubs_refusals_come_at_planning_and_it_is_asked_once(plan, hub):
    with pytest.raises(ConfigError, match=r"source=maker/other is no local path.*hf auth login"):
        plan("maker/other")
    pinned = plan("maker/model", files=["model-720p.pt"])
    hub.gated = True
    with pytest.raises(ConfigError, match=r"source=maker/model is gated\. Accept its terms"):
        plan("maker/model", files=["tokenizer/tokenizer.pth"])
    assert plan("maker/model", files=["model-720p.pt"]).spec == pinned.spec


@pytest.mark.slow
def test_s3_gives_the_chosen_files(plan, s3):
    for choice, names in CHOICES:
        assert fetched(plan(s3, **choice)) == names
    assert plan(f"{s3}/").spec.id == plan(s3).spec.id
    job = plan(f"{s3}/tokenizer/tokenizer.pth")
    assert fetched(job) == ["tokenizer.pth"]
    assert read_weights(job.out).keys() == ONES.keys()


@pytest.mark.slow
def test_s3_is_pinned_once_and_checked_at_planning(plan, s3, bucket, monkeypatch):
    source = f"{s3}/model-720p.pt"
    job = plan(source)
    bucket.put_object(Key="my models/model-720p.pt", Body=b"trained further")
    with pytest.raises(RobomillError, match=r"model-720p\.pt has changed") as refusal:
        fetched(plan(source))
    assert job.config("pin", str) in str(refusal.value)
    Path(job.config("pin", str)).unlink()
    newer = plan(source)
    assert newer.spec.id != job.spec.id
    with pytest.raises(ConfigError, match=r"there is no s3://.*/gone.pt"):
        plan(f"{s3}/gone.pt")
    with pytest.raises(ConfigError, match="NoSuchBucket"):
        plan("s3://no-such-bucket")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy-key")
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    assert plan(source).spec == newer.spec
    with pytest.raises(ConfigError, match=r"model.weights.source=s3://.* s3:GetObject"):
        plan(s3)


# The VAE


@pytest.fixture
def vae(tmp_path):
    return WanVae(originals.save(originals.wan_vae(), tmp_path / "a/Wan2.1_VAE.pth").parent)


def video(*shape):
    return torch.randint(256, (*shape, 16, 16, 3), generator=torch.manual_seed(0)).byte()


def test_the_original_vae_is_the_one_that_diffusers_converts(vae, tmp_path):
    converted = AutoencoderKLWan(base_dim=4)
    converted.load_state_dict(convert_wan_vae_to_diffusers(originals.wan_vae()))
    converted.save_pretrained(tmp_path / "b")
    theirs, latents = WanVae(tmp_path / "b"), vae.encode(video(5))
    torch.testing.assert_close(vae.vae.state_dict(), converted.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(latents, theirs.encode(video(5)))
    assert (vae.decode(latents).int() - theirs.decode(latents)).abs().max() <= 1
    assert vae.mean.flatten()[[0, 7, 15]].tolist() == pytest.approx([-0.7571, 1.5508, -0.2921])
    assert vae.std.flatten()[[0, 7, 15]].tolist() == pytest.approx([2.8184, 2.0743, 1.9160])


@pytest.mark.parametrize(("frames", "latent_frames"), [(1, 1), (5, 2)])
def test_the_vae_sees_one_clip_at_a_time(vae, frames, latent_frames):
    batches = set()
    for half in [vae.vae.encoder, vae.vae.decoder]:
        attention = half.mid_block.attentions[0]
        attention.register_forward_pre_hook(lambda _, inputs: batches.add(len(inputs[0])))
    clips = video(2, 2, frames)
    latents = vae.encode(clips)
    decoded = vae.decode(latents)
    assert (latents.shape, decoded.shape) == ((2, 2, 16, latent_frames, 2, 2), clips.shape)
    assert torch.equal(latents[1, 0], vae.encode(clips[1, 0]))
    assert torch.equal(decoded[1, 0], vae.decode(latents[1, 0]))
    assert batches == {1}


def test_the_original_vae_passes_preflight_and_no_other_its_fetch(finished):
    path = finished.folder / "Wan2.1_VAE.pth"
    keys = ["codec.kind=wan_vae", f"codec.wan_vae.source={path}", "codec.wan_vae.folders=[]"]
    originals.save(originals.wan_vae(), path)
    assert (finished.build("preflight", *keys).out / "preflight.json").exists()
    for weights, message in [
        (originals.wan_vae(channels=48), r"(?s)not Wan2\.1's VAE.* is \(.*\), not \("),
        (originals.wan_vae() | ONES, "weight has no place"),
        (ONES, "holds weight. Name Wan2.1's original VAE"),
    ]:
        originals.save(weights, path)
        with pytest.raises(RobomillError, match=message):
            finished.build("fetch", *keys)


# Text encoders


def test_wans_original_umt5_computes_its_formulas(plan, tokenizer, tmp_path):
    weights, prompt = originals.wan_umt5(), "stack the red cup on the blue one, " * 16
    shutil.copytree(tokenizer, tmp_path / "wan/google/umt5-xxl")
    originals.save(weights, tmp_path / "wan/umt5.pth")
    job = plan(tmp_path / "wan", "text.encoder", files=["umt5.pth"], folders=["google/umt5-xxl"])
    fetched(job)
    ids = AutoTokenizer.from_pretrained(tokenizer)(prompt).input_ids
    assert len(ids) > 128  # the farthest distance that has a bias of its own
    ours = TextEncoder(job.out, 200).encode(prompt)
    np.testing.assert_allclose(ours[: len(ids)], originals.umt5_states(weights, ids), atol=2e-3)
    assert not ours[len(ids) :].any()


def test_t5_loads_from_shards_as_cosmos_ships_it(plan, tokenizer, tmp_path, monkeypatch):
    config = T5Config(vocab_size=32128, d_model=8, d_kv=8, d_ff=24, num_layers=2, num_heads=4)
    model, root = T5EncoderModel(config).bfloat16().eval(), tmp_path / "cosmos"
    model.save_pretrained(root / "text_encoder", max_shard_size="100KB")
    shutil.copytree(tokenizer, root / "tokenizer")
    originals.save(ONES, root / "tokenizer/tokenizer.pth")
    job = plan(root, "text.encoder", folders=["text_encoder", "tokenizer"])
    assert "model-00002-of-00002.safetensors" in fetched(job)
    tokens = AutoTokenizer.from_pretrained(tokenizer)("stack the cups", return_tensors="pt")
    states = model.float()(**tokens).last_hidden_state[0].detach()
    ours = TextEncoder(job.out, len(states)).encode("stack the cups")
    np.testing.assert_allclose(ours, states, atol=2e-3)

    monkeypatch.setattr("robomill.models.encoders.text_encoder._free_bytes", lambda device: 8000)
    cramped = TextEncoder(job.out, len(states))  # with room for one block
    np.testing.assert_array_equal(cramped.encode("stack the cups"), ours)
    blocks = cramped._model.encoder.block
    assert [next(own.parameters()).dtype for own in blocks] == [torch.float32, torch.bfloat16]


def test_an_encoder_that_does_not_fit_is_refused_by_its_fetch(plan, tokenizer, tmp_path):
    whole, root = originals.wan_umt5(), tmp_path / "wan"
    shutil.copytree(tokenizer, root / "tokenizer")
    for weights, folders, message in [
        (whole, [], "no tokenizer.json"),
        (originals.wan_umt5(tokens=40000), ["tokenizer"], "40000 tokens, but a tokenizer of 32100"),
        (
            {n: t for n, t in whole.items() if n != "norm.weight"},
            [],
            r"encoder\.final\S* is missing",
        ),
        (whole | {"blocks.1.attn.q.weight": torch.ones(2)}, [], r"is \(2,\), not \(8, 12\)"),
        (ONES, [], "holds weight, with model_type=None"),
    ]:
        originals.save(weights, root / "umt5.pth")
        with pytest.raises(RobomillError, match=message):
            fetched(plan(root, "text.encoder", files=["umt5.pth"], folders=folders))
