"""`robomill eval` with its jobs on Slurm."""

import json

import pytest
from support.cluster import ON_SLURM

pytestmark = pytest.mark.slurm


def test_a_small_model_fits_a_small_node_and_stdout_holds_only_the_scores(site, cluster):
    keys = ["dataset.shard_size=2", "evaluate.clips=4", "evaluate.videos=0", "resources.gpus=0"]
    outcome = site.robomill("eval", "demo", "data", *keys, "--json", "--", *ON_SLURM)
    assert json.loads(outcome.stdout)["episodes"] == 4
    assert [job["rule"] for job in cluster.jobs()] == ["match", "evaluate"]
