"""The latents step."""

import logging
import math
import shutil
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from robomill.artifacts.job import Job
from robomill.config.base import Place, section
from robomill.config.samples import ClipConfig
from robomill.steps import Step
from robomill.utils.errors import RobomillError

if TYPE_CHECKING:
    from robomill.pipeline.graph import Graph
    from robomill.report.preview import Preview

log = logging.getLogger(__name__)


@section
class Settings:
    """Describes the windows and their codec."""

    clip: ClipConfig
    source: Place


class LatentsStep(Step):
    """Encodes every window of a shard."""

    version = 2
    settings = Settings
    runs_on = "gpu"
    threads = 4
    groups_shards = True
    waits_for_filter = True

    def plan(self, graph: "Graph") -> list[str]:
        graph.notes.append(graph.latent_disk_need)
        return _plan_shards(graph, "latents", frames=graph["frames"], videos=graph.videos)

    def plan_control(self, graph: "Graph") -> list[str]:
        """Plans the latents of the control frames."""
        frames = graph["frames-control"]
        return _plan_shards(graph, "latents-control", frames=frames) if frames else []

    def run(self, job: Job) -> None:
        import torch

        from robomill.data.inputs import PreparedInputs
        from robomill.data.loader import read_ahead
        from robomill.data.store.frames import DTYPE, write_latents
        from robomill.data.store.staged import Staged
        from robomill.data.store.verdicts import read_verdicts
        from robomill.data.windows import Windows
        from robomill.launch.device import best_device
        from robomill.models.encoders.loading import clip_codec

        clip, staged = job.settings(Settings).clip, Staged(job.inputs("stage"))
        whole = {episode: range(place.frames) for episode, place in staged.places.items()}
        windows = list(Windows(whole, clip.window))
        # With a filter, padding begins where trimming ends an episode. Later windows go unread.
        verdicts = read_verdicts(job.input("filter")) if job.has("filter") else []
        ends = staged.frames | {
            verdict.episode: verdict.stop for verdict in verdicts if verdict.kept
        }
        shape = (clip.latent_views, *clip.latent_shape)
        need = len(windows) * math.prod(shape) * np.dtype(DTYPE).itemsize
        free = shutil.disk_usage(job.out).free
        message = (
            f"{len(windows)} windows need {need / 1e6:,.1f} MB, and {free / 1e6:,.0f} MB are free"
        )
        if need > free:
            raise RobomillError(
                f"{message}. Raise window.stride, or set codec.cache_latents=false."
            )
        log.info(message)
        frames, device = PreparedInputs.of(job).open_frames(staged, clip), best_device()
        codec = clip_codec(clip, job.input("codec")).to(device)

        def read(window: tuple[int, int]) -> NDArray[np.uint8]:
            episode, start = window
            return frames.read(episode, clip.window.frame_rows(start, ends[episode]))

        videos = (torch.from_numpy(video).to(device) for video in read_ahead(read, windows))
        write_latents(job.out, windows, (codec.encode(v).cpu().numpy() for v in videos), shape)

    def preview(self, job: Job, preview: "Preview") -> None:
        from robomill.data.inputs import PreparedInputs
        from robomill.data.store.packed import PackedArray
        from robomill.data.store.staged import Staged
        from robomill.data.windows import spread
        from robomill.report.codec_preview import (
            affordable_windows,
            decode,
            draw_side_by_side,
            opening_of,
            read_windows,
        )

        whole, array = job.config("clip", ClipConfig), PackedArray(job.out / "latents.zarr")
        preview.facts |= {"windows": len(array), "shape": array.item_shape}
        clip, listed = opening_of(whole), preview.records("windows")
        if not (items := spread(len(array), affordable_windows(clip))):
            return
        windows = [(listed[item]["episode"], listed[item]["start"]) for item in items]
        codes = array.read(items).astype(np.float32)
        preview.facts |= {"mean": float(codes.mean()), "std": float(codes.std())}
        videos = {}
        with preview.part("the frames"):
            job.require_inputs("stage", "frames", "videos")
            staged = Staged(job.inputs("stage"))
            videos["frames"] = read_windows(
                PreparedInputs.of(job).open_frames(staged, clip), staged, clip, windows
            )
        with preview.part("the decoded latents"):
            job.require_inputs("codec")
            opening = codes[:, :, :, : clip.latent_shape[1]]
            videos["decoded"] = decode(clip, job.input("codec"), opening)
        draw_side_by_side(preview, clip, windows, videos)


def _plan_shards(graph: "Graph", link: str, **frames: list[str]) -> list[str]:
    clip = replace(graph.clip, window=replace(graph.clip.window, given=0))
    settings, shared = Settings(clip=clip, source=graph.place), graph.inputs("codec")
    if graph.pads_from_trimmed_end or (clip.window.pad and graph.trims_repeated_row):
        shared |= graph.inputs("filter")
    own = frames | graph.inputs("stage")
    return graph.each_shard(link, lambda _, label: (settings, shared | graph.of_shard(label, own)))
