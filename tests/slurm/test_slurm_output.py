"""What `robomill run` prints of jobs on Slurm."""

import re
from pathlib import Path

import pytest
from support.faulty_config import FAULTY
from support.slurm_runs import UNTIL_TRAIN

pytestmark = pytest.mark.slurm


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
