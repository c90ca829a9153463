"""The horizon step."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from robomill.artifacts.job import Job
from robomill.artifacts.run import CHECKPOINT
from robomill.config.base import Fps, Place, added, section
from robomill.config.diffusion import SamplingConfig
from robomill.config.evaluation import HorizonConfig
from robomill.config.filter import TrimsPadding
from robomill.config.samples import DecoderVersion
from robomill.steps import Step, Summary
from robomill.utils.errors import ConfigError
from robomill.utils.files import read_json, write_json

if TYPE_CHECKING:
    from robomill.pipeline.graph import Graph
    from robomill.report.preview import Preview

log = logging.getLogger(__name__)


@section
class Settings:
    """Says how far to generate, and on which clips."""

    horizon: HorizonConfig
    sampling: SamplingConfig
    fps: Fps
    source: Place
    trims_padding: TrimsPadding = added(False)
    decoder_version: DecoderVersion = added(1)


class HorizonStep(Step):
    """Rolls a world model out autoregressively along recorded clips, and scores each frame."""

    version = 2
    settings = Settings
    is_target = True
    runs_on = "gpu"
    threads = 8
    holds_scores = True
    report_category = "Scores"
    report_files = ("metrics.json",)

    def plan(self, graph: "Graph") -> list[str]:
        config, horizon = graph.config, graph.config.horizon
        if not horizon.frames:
            if horizon != HorizonConfig():
                graph.notes.append("Without horizon.frames, the other horizon keys do nothing.")
            return []
        key, window = f"horizon.frames={horizon.frames}", graph.clip.window
        if not (window.given and config.model.capabilities(config.sampling).forecasts):
            raise ConfigError(
                f"{key} needs a video model that goes on from given frames: window.given of 1 or "
                "more, and sampling.tasks=[world_model] or [forecast]. Set horizon.frames=null."
            )
        lengths = [
            entry.declared_length for shard in graph.shards.values() for entry in shard.entries
        ]
        if lengths and all(lengths):  # some formats do not say
            most = (max(filter(None, lengths)) - 1) // window.frame_step + 1 - window.given
            if horizon.frames > most:
                raise ConfigError(
                    f"{key}: the longest episode has at most {most} after the given ones."
                )
        settings = Settings(
            horizon=replace(horizon, batch_size=horizon.batch_size or config.evaluate.batch_size),
            sampling=config.sampling,
            fps=graph.source.fps,
            source=graph.place,
            trims_padding=config.filter.trim_idle,
            decoder_version=graph.clip.codec.decoder_version,
        )
        inputs = graph.inference_inputs | graph.data_inputs | graph.pixels
        return graph.add("horizon", graph.run_label, settings, inputs, plugins=[type(config.model)])

    def run(self, job: Job) -> None:
        from robomill.data.inputs import PreparedInputs
        from robomill.evaluation.horizon import LongClips
        from robomill.evaluation.videos import write_grid
        from robomill.inference.pipeline import checkpoint_pipeline
        from robomill.launch.device import best_device

        settings, inputs = job.settings(Settings), PreparedInputs.of(job)
        config, split = settings.horizon, inputs.scored_split
        assert config.frames and config.batch_size
        checkpoint = job.input("train") / CHECKPOINT
        pipeline = checkpoint_pipeline(inputs, checkpoint, best_device())(settings.sampling)
        clips = LongClips(inputs, pipeline, split, config.frames)
        figures, scenes = clips.score(config.clips, config.videos, config.batch_size)
        window, fps = pipeline.blueprint.samples.clip.window, settings.fps
        rate = fps and fps / window.frame_step
        protocol = {
            "format": 1,
            "split": split,
            "frames": config.frames,
            "window": window.frames - window.given,
            "fps": rate,
            "from_target": pipeline.from_target,
        }
        write_json(job.out / "metrics.json", protocol | figures)
        videos = [
            {"file": f"videos/{write_grid(job.out / 'videos', scene, rate).name}"}
            | (scene.words or {})
            for scene in scenes
        ]
        write_json(job.out / "videos.json", videos)
        log.info(
            f"PSNR of {figures['clips']} {split} clips, at frame 1 and at frame {config.frames}:"
        )
        for maker, values in figures["psnr"].items():
            first, last = (
                float("inf") if each is None else each for each in (values[0], values[-1])
            )
            log.info(f"  {maker}: {first:.2f}, {last:.2f}")

    def summary(self, folder: Path) -> Summary:
        data = read_json(folder / "metrics.json")
        last = {f"last_psnr.{maker}": values[-1] for maker, values in data["psnr"].items()}
        return {key: data[key] for key in ("split", "clips", "frames")} | last

    def preview(self, job: Job, preview: "Preview") -> None:
        data = read_json(job.out / "metrics.json")
        frames = range(1, data["frames"] + 1)
        preview.tables["frames"] = [
            {"frame": frame}
            | {f"psnr.{maker}": values[frame - 1] for maker, values in data["psnr"].items()}
            for frame in frames
        ]
        plots = {name: {m: (frames, v) for m, v in data[name].items()} for name in ("psnr", "ssim")}
        preview.draw_curves(plots, "frame")
