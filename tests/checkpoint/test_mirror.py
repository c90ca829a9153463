"""The S3 mirror, against a MinIO server on loopback."""

import shutil
import socket

import pytest
import torch
from safetensors.torch import load_file
from support import minio
from support.hub import files_in

from robomill.checkpoint.mirror import MirrorError

pytestmark = pytest.mark.slow
bucket = minio.bucket


def mirrored(bucket):
    keys = (item.key.split("/") for item in bucket.objects.all())
    return sorted((key[-3], int(key[-2][5:])) for key in keys if key[-1] == "index.json")


def test_a_run_resumes_from_its_mirror_when_its_folder_is_gone(original, finished, bucket):
    mirror = f"checkpoints.mirror=s3://{bucket.name}/my runs/"
    shutil.rmtree(finished.results / "train")
    finished.build("train", mirror, "train.steps=4", "checkpoints.keep_last=1")
    origin = finished.run.origin
    assert mirrored(bucket) == [(origin, 4)]
    home = f"my runs/{finished.run.folder.name}/{origin}"
    bucket.put_object(Key=f"{home}/step-00000005/model.safetensors", Body=b"cut off in uploading")

    shutil.rmtree(finished.results / "train")
    output = finished.call(finished.prepare(mirror)).output
    assert "Restoring step 4" in output
    assert "resuming after step 4" in output
    assert finished.weights() == original.weights()
    assert finished.figures("loss") == original.figures("loss")
    assert mirrored(bucket) == [(origin, 4), (origin, 6)]

    shutil.rmtree(finished.results / "train")
    output = finished.call(finished.prepare(mirror, "train.steps=4")).output
    assert "Training on" not in output
    assert len(finished.metrics()) == 4


def test_frozen_weights_come_back_from_the_mirror_and_are_shared_again(finished, bucket):
    words = ["train.lora.rank=2", f"checkpoints.mirror=s3://{bucket.name}"]
    finished.build("train", *words)
    unbroken = finished.weights()
    bucket.objects.filter(
        Prefix=f"{finished.run.folder.name}/{finished.run.origin}/step-00000006"
    ).delete()
    shutil.rmtree(finished.results / "train")
    assert "Restoring step 3" in finished.call(finished.prepare(*words)).output
    assert finished.weights() == unbroken
    restored, saved = (finished.run.checkpoint(step) / "frozen.safetensors" for step in (3, 6))
    assert saved.samefile(restored)


def test_a_forced_run_starts_anew_beside_the_old_one(finished, bucket):
    mirror = f"checkpoints.mirror=s3://{bucket.name}"
    shutil.rmtree(finished.results / "train")
    finished.build("train", mirror)
    old = finished.run.origin
    outcome = finished.snakemake(mirror, flags=["--forcerun", "train", "--until", "train"])
    assert "step 1/6" in outcome.output
    new = finished.run.origin
    assert mirrored(bucket) == [(old, 3), (old, 6), (new, 3), (new, 6)]


def test_a_damaged_object_is_named_and_restores_nothing(finished, bucket):
    mirror = f"checkpoints.mirror=s3://{bucket.name}"
    shutil.rmtree(finished.results / "train")
    finished.build("train", mirror)
    key = f"{finished.run.folder.name}/{finished.run.origin}/step-00000006/ema.safetensors"
    bucket.put_object(Key=key, Body=b"short")
    shutil.rmtree(finished.results / "train")
    assert f"{key} is not" in finished.call(finished.prepare(mirror), succeeds=False).output
    assert finished.run.saved_steps() == []


def test_preflight_finds_a_mirror_that_cannot_be_written(finished, bucket):
    with pytest.raises(MirrorError, match=r"s3://no-such-bucket cannot be used.*NoSuchBucket"):
        finished.build("preflight", "checkpoints.mirror=s3://no-such-bucket")


def test_an_outage_stops_no_run_that_has_its_checkpoints(finished, bucket, monkeypatch):
    command = finished.prepare(f"checkpoints.mirror=s3://{bucket.name}", "train.steps=7")
    with monkeypatch.context() as outage, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outage.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        outage.setenv("AWS_MAX_ATTEMPTS", "1")
        assert "running again only uploads" in finished.call(command, succeeds=False).output
    assert "Training on" not in finished.call(command).output
    assert [step for _, step in mirrored(bucket)] == [3, 6, 7]


def test_a_checkpoint_and_an_export_are_taken_from_s3(finished, bucket):
    folders = {"step": finished.latest / "train/checkpoint", "export": finished.latest / "export"}
    for name, folder in folders.items():
        for file, content in files_in(folder.resolve()).items():
            bucket.put_object(Key=f"{name}/{file}", Body=content)
    expected = load_file(folders["export"] / "model.safetensors")
    for name in folders:
        start = finished.build("init", f"init=s3://{bucket.name}/{name}").out
        torch.testing.assert_close(load_file(start / "model.safetensors"), expected, rtol=0, atol=0)
        assert (start / "codec/codec.safetensors").exists()
