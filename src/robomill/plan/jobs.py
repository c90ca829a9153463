"""What the rules ask about their jobs: files, resources and the command."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from snakemake.ioflags import update
from snakemake.settings.types import DeploymentMethod

from robomill.artifacts.results import Results
from robomill.artifacts.spec import digest
from robomill.files import write_link
from robomill.plan.compose import WORKFLOW
from robomill.plan.requests import Request


class Jobs:
    """The rules' view on a compute node: where each job's spec is, and nothing composed."""

    def __init__(
        self, workflow: Any, results: Results, specs: dict[str, str], requests: dict[str, Request]
    ) -> None:
        self.results = results
        self.specs = specs
        self.requests = requests
        self._workflow = workflow

    def command(self, step: str) -> str:
        """A shell's words that run a spec."""
        words = [sys.executable, "-m", "robomill.steps"]
        if step in self.requests and self._uses_conda:
            words[0] = "python"
            words = ["env", f"PYTHONPATH={self._code_folder()}", *words]
        if self._workflow.remote_exec and not self.requests.get(step, Request()).gpus:
            # Not every cluster hides the GPUs of other jobs.
            return 'CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES-}" ' + shlex.join(words)
        return shlex.join(words)

    def threads(self, step: str) -> int:
        return self.requests[step].threads

    def resources(self, step: str) -> dict[str, int | str]:
        return self.requests[step].resources

    def conda(self, step: str) -> str:
        return str(WORKFLOW / "envs" / ("cuda.yaml" if self.requests[step].gpus else "cpu.yaml"))

    def receipt(self, step: str) -> Any:
        # Without the flag Snakemake deletes the receipt as the job starts, under the feet of
        # any other run that shares the artifact.
        return update(str(self.results.receipt(f"{step}/{{artifact}}")))

    def log(self, step: str) -> str:
        return str(self.results.log(f"{step}/{{artifact}}"))

    def spec(self, step: str) -> Callable[[Any], str]:
        return lambda wildcards: self.specs[f"{step}/{wildcards.artifact}"]

    def inputs(self, step: str) -> Callable[[Any], list[Any]]:
        return lambda wildcards: self._inputs_of(f"{step}/{wildcards.artifact}")

    def targets(self, wildcards: Any) -> list[str]:
        return []

    def start(self) -> None:
        """Only the main process does."""

    def announce(self) -> None:
        """Only the main process does."""

    def _inputs_of(self, artifact: str) -> list[Any]:
        """The main process has waited for them."""
        return []

    @property
    def _uses_conda(self) -> bool:
        return DeploymentMethod.CONDA in self._workflow.deployment_settings.deployment_method

    def _code_folder(self) -> Path:
        """Holds this very robomill and no other package, to add to a conda environment."""
        package = Path(__file__).parents[1].resolve()
        folder = self.results.planner_file(f"code/{digest(str(package))}").resolve()
        write_link(folder / package.name, package)
        return folder
