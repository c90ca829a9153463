"""Checks the GPUs that Slurm has granted, before anything of ours is on them."""

import socket
from pathlib import Path

from robomill.errors import RobomillError

IDLE_BYTES = 256 * 2**20  # less than any CUDA process takes
DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/kfd"))


def require_free_gpus() -> None:
    """Log each one, and refuse one that is in use: schedulers do book them twice."""
    import torch

    host = socket.gethostname()
    if not torch.cuda.is_available():
        if any(driver.exists() for driver in DRIVERS):
            raise RobomillError(
                f"The job has GPUs on {host}, but torch {torch.__version__} can use none. Install "
                "a build that fits the driver, or set resources.gpus=0."
            )
        print(f"Warning: the job asked for GPUs, but {host} has no driver for any.", flush=True)
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        name = f"GPU {index} of {host} ({gpu.name}, {gpu.total_memory / 2**30:.0f} GiB)"
        used = used_bytes(f"GPU-{gpu.uuid}")
        use = "its use is unknown" if used is None else f"{used / 2**20:,.0f} MiB in use"
        print(f"{name}: {use}", flush=True)
        if used and used > IDLE_BYTES:
            raise RobomillError(
                f"{name} has {use} by someone else. Tell the cluster's managers, and run again, "
                "perhaps with a resources.nodelist that avoids it."
            )


def used_bytes(uuid: str) -> int | None:
    """None where NVIDIA's library cannot tell, as for a MIG slice or another maker's GPU."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        # The first version counts what the driver reserves as used.
        return pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used
    except pynvml.NVMLError:
        return None
