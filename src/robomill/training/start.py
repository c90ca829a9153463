"""The state that training starts from: new, or that of the run's last checkpoint."""

from pathlib import Path

from robomill.artifacts.blueprint import read_blueprint
from robomill.artifacts.job import Job
from robomill.config.parallel import ParallelConfig
from robomill.config.training import TrainConfig
from robomill.features.codecs import clip_codec
from robomill.loading.inputs import draw_blueprint
from robomill.training.checkpoint import codec_folder
from robomill.training.learner import Learner
from robomill.training.world import World


def starting_learner(job: Job, checkpoint: Path | None, world: World) -> Learner:
    """A checkpoint's own statistics and fitted codec count, not those of a rebuilt cache."""
    blueprint = read_blueprint(checkpoint) if checkpoint else draw_blueprint(job)
    clip, codec = blueprint.samples.clip, None
    if job.has("codec") or clip.codec.kind == "pixels":
        codec = clip_codec(clip, codec_folder(job, clip.codec, checkpoint)).to(world.device)
    unsharded = job.config("parallel", ParallelConfig).unsharded
    learner = Learner(blueprint, job.config("train", TrainConfig), world, unsharded, codec)
    if checkpoint:
        learner.resume(checkpoint)
    else:
        learner.begin(job.config("seed", int), job.optional_input("weights"))
    return learner
