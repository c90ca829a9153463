"""Writes the trained model as a folder that stands alone."""

from robomill.artifacts.job import Job
from robomill.artifacts.run import CHECKPOINT
from robomill.config.captions import PromptConfig
from robomill.config.sampling import SamplingConfig
from robomill.inference.exported import (
    NEGATIVE,
    PROMPTS,
    SET_PROMPTS,
    TOKENIZER,
    ExportSettings,
    load,
    write_export,
)
from robomill.store.prompts import Captions
from robomill.training.checkpoint import CODEC, codec_folder, read_blueprint, read_config


def run(job: Job) -> None:
    checkpoint = job.input("train") / CHECKPOINT
    settings = ExportSettings(
        sampling=job.config("sampling", SamplingConfig),
        captions=job.config("captions", PromptConfig),
        has_negative=job.has("negative"),
        fps=job.optional("fps", float),
        precision=read_config(checkpoint).precision,
        prompts=sorted(Captions(job.inputs("captions")).prompts),
    )
    folders = {
        CODEC: codec_folder(job, read_blueprint(checkpoint).samples.clip.codec, checkpoint),
        PROMPTS: job.optional_input("text_embeddings"),
        NEGATIVE: job.optional_input("negative"),
        SET_PROMPTS: job.optional_input("validation_prompts"),
        TOKENIZER: job.optional_input("tokenizer"),
    }
    write_export(job.out, checkpoint, settings, {k: v for k, v in folders.items() if v})
    load(job.out, device="cpu")  # an export that does not load must not look finished
