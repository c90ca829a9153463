"""What `robomill run` prints of jobs on Slurm."""

import re
import sys
from pathlib import Path

import pytest
from support.cluster import ON_SLURM
from support.faulty_config import FAULTY
from support.slurm_runs import UNTIL_TRAIN

pytestmark = pytest.mark.slurm
ROBOMILL_WITH_TWO_GROUPS = (
    "import robomill.pipeline.snakemake.resources, robomill.cli.main\n"
    "robomill.pipeline.snakemake.resources.MOST_JOBS = 2\n"
    "robomill.cli.main.main()"
)


def test_a_run_shows_each_trainings_line_and_ends_with_a_failures_cause(site):
    changes = [FAULTY, "resources.env.FAULT=bug 0 3", "train.steps=2", "train.batch_size=1,4"]
    changes.append("train.micro_batch=1")  # so only the larger batch gets to a third pass
    outcome = site.robomill("run", *site.overrides(*changes), "--", *UNTIL_TRAIN, succeeds=False)
    assert re.search(r"train \(train.batch_size=1\): Submitted as Slurm job \d+", outcome.output)
    assert "train (train.batch_size=1): step 2/2  loss " in outcome.output
    title, *cause, log = outcome.output.rpartition("\n\n")[2].splitlines()
    assert title.endswith("(train.batch_size=4) failed:")
    assert "KeyError: 'planted'" in cause[-2]
    assert cause[-2] in Path(log.removeprefix("Log: ")).read_text()
    (slurm_log,) = site.results.glob("logs/slurm/rule_train/**/*.log")
    assert cause[-2] in slurm_log.read_text()


def test_groups_that_slurm_refuses_end_with_its_reason(site):
    words = site.overrides("dataset.shard_size=1", "site.partition=none_such")
    command = [sys.executable, "-c", ROBOMILL_WITH_TWO_GROUPS, "run", *words, "--", *ON_SLURM]
    output = site.call([*command, "--until", "stage"], succeeds=False).output
    title, cause, log = output.rpartition("\n\n")[2].splitlines()
    assert re.fullmatch(r"stage/\S+ failed, and 3 more in the same way:", title)
    assert cause.startswith("Slurm refused the job: invalid partition specified")
    assert "Group job" in Path(log.removeprefix("Log: ")).read_text()
