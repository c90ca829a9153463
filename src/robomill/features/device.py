"""Where a step that can use a GPU runs."""

from functools import cache

import torch

from robomill.cluster.gpus import require_free_gpus
from robomill.cluster.slurm import granted_gpus, own_job


@cache  # later on, the GPU is in use by this very process
def best_device() -> torch.device:
    if own_job() and granted_gpus():
        require_free_gpus()
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
