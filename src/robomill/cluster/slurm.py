"""A job's own dealings with Slurm."""

import os
import re
import socket
import subprocess
from dataclasses import dataclass
from datetime import timedelta

from robomill.errors import RobomillError

JOB_VARIABLE = "ROBOMILL_SLURM_JOB"
"""Set only in jobs that the profile submitted. An allocation of the user's is theirs to manage."""
PATIENCE = 120  # seconds for an answer


class SlurmError(RobomillError):
    """A Slurm command failed."""


def ask(*command: str, patience: int = PATIENCE) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=patience
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} could not be run: {error}") from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def own_job() -> str | None:
    return os.environ.get(JOB_VARIABLE)


def granted_gpus() -> str:
    """Their numbers, as text. Some versions of Slurm have a word for none."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").replace("NoDevFiles", "")


def describe_host() -> str:
    node = f"{os.environ.get('SLURMD_NODENAME')} (host {socket.gethostname()})"
    return f"Slurm job {own_job()} on {node}, GPUs: {granted_gpus() or 'none'}"


@dataclass(frozen=True)
class JobStatus:
    is_running: bool
    is_preempted: bool
    restarts: int
    seconds_left: float

    @classmethod
    def of(cls, job: str) -> "JobStatus":
        facts = _facts("job", job)
        return cls(
            is_running=facts["JobState"] == "RUNNING",
            is_preempted=facts.get("PreemptTime", "None") != "None",
            restarts=int(facts["Restarts"]),
            seconds_left=_seconds(facts["TimeLimit"]) - _seconds(facts["RunTime"]),
        )


def requeue(job: str) -> None:
    """Slurm would do it for a cancelled job too, so the caller must know that this is none."""
    ask("scontrol", "requeue", job)


def requeue_if_preempted(job: str) -> None:
    """Where preemption cancels, the job would end in a state for which Snakemake waits forever."""
    if JobStatus.of(job).is_preempted:
        requeue(job)


def node_address() -> str:
    """Where the other nodes reach this one."""
    return _facts("node", os.environ["SLURMD_NODENAME"])["NodeAddr"]


def neighbour_address(job: str) -> str:
    """That of another of the job's nodes."""
    nodes = ask("scontrol", "show", "hostnames", _facts("job", job)["NodeList"]).split()
    nodes.remove(os.environ["SLURMD_NODENAME"])
    return _facts("node", nodes[0])["NodeAddr"]


def on_every_node(nodes: int, *options: str) -> list[str]:
    """The start of a command that runs once on each of the job's nodes."""
    return ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", *options]


def all_nodes_answer(nodes: int) -> bool:
    try:
        ask(*on_every_node(nodes, "--overlap"), "true", patience=60)
    except SlurmError:
        return False
    return True


def _facts(kind: str, name: str) -> dict[str, str]:
    """Of two alike the first counts, since free text, such as a comment, comes late."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", ask("scontrol", "show", kind, name))))


def _seconds(text: str) -> float:
    """From `[days-]hours:minutes:seconds`. Any word, such as UNLIMITED, is infinite."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)
    if not match:
        return float("inf")
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()
