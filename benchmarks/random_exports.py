"""Exports of the recipes' models, with random weights and encoders, which `robomill.load` opens."""

import shutil
import string
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import stand_ins
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from robomill.checkpoint.blueprint import read_blueprint
from robomill.config.base import plain
from robomill.config.export import (
    NEGATIVE,
    PROMPTS,
    SETTINGS,
    TOKENIZER,
    WEIGHTS,
    ExportSettings,
    RecordedCamera,
    Recordings,
    TypicalView,
)
from robomill.config.model import BLUEPRINT, CODEC, Blueprint, ChannelStats
from robomill.config.samples import LanguageInput, Streams
from robomill.data.language.prompts import prompt_for
from robomill.data.store.prompts import write_embeddings
from robomill.inference.export_lookup import read_settings
from robomill.inference.image_checks import CELLS
from robomill.utils.files import write_json

TASK = "Pick up the red cup on the left side of the table and put it in the sink."
CHANNELS = 14  # of the actions and of the state
PROMPT_TOKENS, TEXT_TOKENS, TEXT_CHANNELS = 32, 512, 1024
WAN_21_VAE = {"dim_mult": [1, 2, 4, 4], "temperal_downsample": [False, True, True], "z_dim": 16}


def prepare(words: list[str], picture: tuple[int, int], folder: Path) -> None:
    """Composes a recipe, whose cameras record at `picture` size. Only this needs Hydra."""
    from robomill.config.compose import compose_experiment
    from robomill.pipeline.language import load_recipe
    from robomill.pipeline.samples import derive_samples

    config = compose_experiment([*words, "dataset.source=none"]).experiment
    needs, language = config.model.needs, None
    if config.model.type == "vla":
        language = LanguageInput(
            vocabulary=config.model.vocabulary,
            length=config.language.length,
            bos="<bos>",
            eos="<eos>",
            recipe=load_recipe(config.language.recipe),
            codes=None,
        )
    cameras = [f"camera{view}" for view in range(config.model.views)]
    streams = Streams(cameras=cameras, action="action", state="state")
    vae = WAN_21_VAE | {"_class_name": "AutoencoderKLWan"}
    values = {"min": -1, "q01": -1, "mean": 0, "q99": 1, "max": 1, "std": 1, "constant": False}
    stats = ChannelStats(**{name: [value] * CHANNELS for name, value in values.items()})
    blueprint = Blueprint(
        model=config.model,
        model_version=config.model.version,
        samples=derive_samples(config, streams, vae, language),
        action_stats=stats if needs.actions else None,
        state_stats=stats if needs.state else None,
        text_channels=None if language else TEXT_CHANNELS,
    )
    recorded = RecordedCamera(  # so that every check of an image runs
        shapes=[picture],
        min=0,
        max=255,
        has_blank_frames=False,
        has_flat_edges=False,
        black_bars=(0, 0),
        view=TypicalView(edges=[0] * (CELLS - 2) ** 2, flip_threshold=1, tints=(0, 0)),
    )
    settings = ExportSettings(
        sampling=config.sampling,
        captions=config.captions.prompts,
        has_negative=config.sampling.guidance != 1,
        fps={"main": 15},
        precision="bf16",
        recordings={"main": Recordings(cameras=dict.fromkeys(cameras, recorded))},
    )
    write_json(folder / BLUEPRINT, plain(blueprint))
    write_json(folder / SETTINGS, plain(settings, for_spec=True))


@contextmanager
def completed(prepared: Path, device: torch.device, vae_width: int) -> Iterator[Path]:
    """Yields a whole export. Its weights alone are not on disk, and are made when it is loaded."""
    blueprint, settings = read_blueprint(prepared), read_settings(prepared)
    with TemporaryDirectory() as scratch, patch("robomill.inference.pipeline.map_file") as mapped:
        mapped.side_effect = lambda _: stand_ins.random_weights(blueprint, device)
        folder = Path(shutil.copytree(prepared, Path(scratch, "export")))
        (folder / WEIGHTS).touch()
        if blueprint.samples.language:
            _save_tokenizer(folder / TOKENIZER)
        else:
            stand_ins.save_vae(folder / CODEC, device, base_dim=vae_width)
            _save_embedding(folder / PROMPTS, prompt_for(TASK, settings.captions))
            _save_embedding(folder / NEGATIVE, settings.sampling.negative_prompt)
        yield folder


def _save_embedding(folder: Path, prompt: str) -> None:
    embedding = np.random.default_rng(len(prompt)).normal(size=(TEXT_TOKENS, TEXT_CHANNELS))
    embedding[PROMPT_TOKENS:] = 0
    folder.mkdir()
    write_embeddings(folder, {prompt: PROMPT_TOKENS}, iter([embedding.astype(np.float16)]))


def _save_tokenizer(folder: Path) -> None:
    """Like PaliGemma's, it has a token for each word, each digit, and the space before a number."""
    tokens = ["<unk>", "<eos>", "<bos>", *string.printable, *(f" {word}" for word in TASK.split())]
    vocabulary = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(" ?[A-Za-z]+|."), "isolated")
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
