"""A tiny model and a batch for each model family. Every family in config/model/ must be here."""

from dataclasses import dataclass, replace

import torch

from robomill.config.data import FrameSize
from robomill.config.language import Kind, Recipe
from robomill.config.model import Blueprint, ChannelStats, parse_model
from robomill.config.samples import (
    ClipConfig,
    CodecShape,
    CodesInput,
    LanguageInput,
    SampleConfig,
    SampleWindow,
    StateInput,
)
from robomill.models.video.model import TASKS
from support.odd_model import OddConfig

SAMPLES = 8
SPEAKS = "pi0.5, insulated, with text and codes"


@dataclass
class Family:
    blueprint: Blueprint
    batch: dict[str, torch.Tensor]
    unsharded: list[str]
    splits_tokens: bool = True


COSMOS = {"backbone": "cosmos", "adaln_rank": 7, "rope_scale": (5 / 6, 3, 2)}
WORLD_MODEL = {"forecast": 1, "world_model": 1}
ALL_TASKS = dict.fromkeys(TASKS, 0.2)


def video_blueprint(channels=4, text_channels=10, given=1, frames=9, size=(32, 48), **keys):
    usual = {"width": 32, "layers": 2, "heads": 2, "ffn_width": 40, "tasks": WORLD_MODEL}
    model = parse_model({"type": "video"} | usual | keys)
    clip = ClipConfig(
        cameras=[f"camera {view}" for view in range(model.views)],
        frames=FrameSize(height=size[0], width=size[1]),
        window=SampleWindow(frames=frames, given=given),
        codec=CodecShape(kind="linear", channels=channels, time_stride=4, space_stride=8),
    )
    values = dict.fromkeys(["min", "max", "mean", "std", "q01", "q99"], (0, 0))
    return Blueprint(
        model=model,
        model_version=model.version,
        samples=SampleConfig(clip=clip, actions=None),
        action_stats=ChannelStats(**values, constant=(False, False)),
        text_channels=text_channels,
    )


def wam_blueprint(expert=(), frames=9, size=(16, 32), **keys):
    usual = {"width": 32, "layers": 3, "heads": 2, "ffn_width": 40}
    usual["expert"] = {"width": 20, "layers": 1, "ffn_width": 23} | dict(expert)
    model = parse_model({"type": "wam"} | usual | keys)
    video = video_blueprint(frames=frames, size=size, views=model.views)
    clip = replace(
        video.samples.clip,
        window=SampleWindow(frames=frames, frame_step=2, pad=True),
        tiling=model.tiling if model.views > 1 else None,
    )
    state = StateInput(column="state", channels=None, normalizer="min_max")
    return replace(
        video,
        model=model,
        model_version=model.version,
        samples=SampleConfig(clip=clip, actions=None, state=state if model.proprio else None),
        state_stats=video.action_stats if model.proprio else None,
        text_channels=video.text_channels if model.text else None,
    )


def vla_blueprint(speaks=True, channels=2, **keys):
    usual = {"width": 20, "layers": 2, "heads": 3, "head_size": 8, "ffn_width": 23, "views": 2}
    usual["vision"] = {"width": 12, "layers": 1, "heads": 2, "ffn_width": 17, "patch": 4}
    usual |= {"vocabulary": 51, "expert": {"width": 14, "ffn_width": 19, "channels": 5, "draws": 2}}
    model = parse_model({"type": "vla"} | usual | keys)
    clip = ClipConfig(
        cameras=[f"camera {view}" for view in range(model.views)],
        frames=FrameSize(height=8, width=8),
        window=SampleWindow(frames=1, chunk=4, pad=True),
        codec=CodecShape(kind="pixels", channels=3, time_stride=1, space_stride=1),
    )
    language = LanguageInput(
        vocabulary=model.vocabulary,
        length=9,
        bos="<bos>",
        eos="<eos>",
        recipe=Recipe(branches={}) if speaks else None,
        codes=CodesInput(length=3, first=50) if speaks else None,
    )
    values = dict.fromkeys(["min", "max", "mean", "std", "q01", "q99", "constant"], [0] * channels)
    return Blueprint(
        model=model,
        model_version=model.version,
        samples=SampleConfig(clip=clip, actions=None, language=language),
        action_stats=ChannelStats(**values),
        text_channels=None,
    )


def visuomotor_blueprint(size=(16, 24), chunk=4, channels=2, **keys):
    usual = {"encoder": "conv", "conv": {"widths": [6, 10]}, "keypoints": 3, "width": 23}
    model = parse_model({"type": "visuomotor", "layers": 2} | usual | keys)
    window = SampleWindow(frames=1, chunk=chunk, pad=True)
    if model.history:
        offsets = model.offsets(window)
        frames = len(offsets.frames)
        window = replace(window, named=offsets, frames=frames, given=frames)
    clip = ClipConfig(
        cameras=[f"camera {view}" for view in range(model.views)],
        frames=FrameSize(height=size[0], width=size[1]),
        window=window,
        codec=CodecShape(kind="pixels", channels=3, time_stride=1, space_stride=1),
    )
    values = dict.fromkeys(["min", "max", "mean", "std", "q01", "q99", "constant"], [0] * channels)
    state = StateInput(column="state", channels=None, normalizer="min_max")
    return Blueprint(
        model=model,
        model_version=model.version,
        samples=SampleConfig(clip=clip, actions=None, state=state if model.proprio else None),
        action_stats=ChannelStats(**values),
        state_stats=ChannelStats(**values) if model.proprio else None,
        text_channels=10 if model.text else None,
    )


def kinds_of(*rows):
    """A letter for each token: padding, prompt, target, code or mark."""
    return torch.tensor([[".ptcm".index(letter) for letter in row] for row in rows])


def vla_batch(blueprint):
    """In some passes of two samples nothing is written, and in others nothing acts."""
    spoken = ["pppttp......", "ppppmcccm...", "pttppttp....", "pppppppp...."]
    spoken += ["ppttpmccm...", "pppppppmcccc", "ppppppppp...", "pptp........"]
    plain = ["p" * length + "." * (9 - length) for length in range(2, 10)]
    kinds = kinds_of(*spoken if blueprint.samples.language.recipe else plain)
    random, clip = torch.Generator().manual_seed(0), blueprint.samples.clip
    shape = (SAMPLES, clip.window.chunk, blueprint.action_channels)
    return {
        "seed": torch.arange(SAMPLES),
        "latents": torch.randn(SAMPLES, clip.latent_views, *clip.latent_shape, generator=random),
        "actions": torch.randn(shape, generator=random),
        "length": torch.linspace(1, clip.window.rows, SAMPLES).long(),
        "tokens": torch.randint(blueprint.model.vocabulary - 1, kinds.shape, generator=random),
        "kinds": kinds,
        "acts": (kinds == Kind.CODE).any(1) | ~(kinds == Kind.TARGET).any(1),
    }


def random_batch(blueprint, samples=SAMPLES):
    clip, needs = blueprint.samples.clip, blueprint.model.needs
    latents = (clip.latent_views, *clip.latent_shape)
    shapes = {"latents": latents, "text": (5, blueprint.text_channels or 1)}
    shapes |= {"state": (2,)} if needs.state else {}
    if past := clip.window.offsets.by_key.get("past_states"):
        shapes["past_states"] = (len(past), 2)
    shapes |= {"actions": (clip.window.action_steps, 2)} if needs.actions else {}
    shapes |= {"control": latents} if needs.control else {}
    shapes |= {"rays": (needs.cameras, 6, *latents[2:])} if needs.rays else {}
    random = torch.Generator().manual_seed(0)
    batch = {key: torch.randn(samples, *shape, generator=random) for key, shape in shapes.items()}
    if clip.window.pad:
        batch["length"] = torch.linspace(1, clip.window.rows, samples).long()
    return {"seed": torch.arange(samples)} | batch


def _video(**keys):
    blueprint = video_blueprint(**keys)
    unsharded = ["transformer.heads", "*.times", "*.blocks.1.self_attn.o"]
    return Family(blueprint, random_batch(blueprint), unsharded)


def _wam(**keys):
    blueprint = wam_blueprint(**keys)
    unsharded = ["video.heads", "*.blocks.0.self_attn.o"]
    return Family(blueprint, random_batch(blueprint), unsharded, splits_tokens=False)


def _vla(**keys):
    blueprint = vla_blueprint(**keys)
    unsharded = ["vlm.projector", "*.blocks.0.k_proj"]
    return Family(blueprint, vla_batch(blueprint), unsharded, splits_tokens=False)


def _visuomotor(**keys):
    blueprint = visuomotor_blueprint(**keys)
    unsharded = ["head.out", "*.layers.0.conv1"]
    return Family(blueprint, random_batch(blueprint), unsharded, splits_tokens=False)


# Neither their tokens nor the rows of all their weights divide evenly among the ranks.
FAMILIES = {
    "Cosmos, 3 views of 11 latent frames, all tasks": _video(
        **COSMOS,
        views=3,
        frames=41,
        size=(16, 48),
        ffn_width=41,
        control="canny",
        tasks=ALL_TASKS,
        given_frames="random",
        actions={"span": "chunk", "octaves": 0},
    ),
    "Wan with control, 11 views of 1 frame": _video(
        backbone="wan_control",
        views=11,
        frames=1,
        given=0,
        size=(48, 48),
        control="canny",
        tasks={"forecast": 1},
        structured_noise={"channels": 2},
    ),
    "Wan, given frames as channels": _video(
        frames=5, size=(24, 24), patch=1, given_as="channels", learned_positions=True, ffn_width=3
    ),
    "FlashWAM, 2 cameras, 2 draws": _wam(
        views=2, expert={"layers": 2, "draws": 2}, stem_width=5, learned_positions=True, max_delay=3
    ),
    "Fast-WAM": _wam(
        expert={"layers": 3, "reads": "layers", "undo_rope": False, "cross_attention": True}
    ),
    SPEAKS: _vla(insulate=True, losses={"flow": 5}),
    "pi0.5, plain": _vla(speaks=False),
    "visuomotor, flow, 2 cameras, history and text": _visuomotor(
        views=2,
        history=1,
        text=True,
        head="flow",
        state_noise=0.1,
        max_delay=2,
        conv={"widths": [6, 10, 10, 10, 9]},
    ),
}
ODD = Family(
    replace(
        video_blueprint(), model=OddConfig(type="support.odd_model.OddConfig"), model_version=1
    ),
    {"seed": torch.arange(SAMPLES), "values": torch.linspace(-1, 1, 5 * SAMPLES).view(-1, 5)},
    ["unused", "*.even", "*.odd"],
)
