"""Judges pictures of Push-T. Planning imports this, so torch is loaded only to read."""

from collections.abc import Mapping

from robomill.errors import ConfigError, some
from robomill.simulation.environment import Picture
from robomill.simulation.judge import Judge, Judgement

SUCCESS = 0.95  # gym-pusht's
LEAST_LIKENESS = 0.9  # a T that has doubled has 2/3, and one that has half faded 0.8


class PushTJudge(Judge):
    version = 1
    score = "coverage"
    max_steps = 300

    def read(self, cameras: Mapping[str, Picture]) -> Judgement:
        from robomill.scoring.pusht_poses import read_poses

        if len(cameras) != 1:
            raise ConfigError(
                f"dream.judge=pusht reads one camera, and the world has {some(cameras)}."
            )
        poses = read_poses(*cameras.values())
        is_intact = poses.likeness >= LEAST_LIKENESS
        coverage = poses.coverage * is_intact
        measures = {"coverage": coverage, "intact": is_intact.astype(float)}
        return Judgement(poses.pusher, coverage > SUCCESS, measures)
