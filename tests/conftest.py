import os
import shutil
from pathlib import Path

import pytest
from support import datasets, lerobot
from support.project import CHECKOUT, Project

# The tests run side by side, and bits are compared between steps run here and by Snakemake.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("SVT_LOG", "0")  # the AV1 encoder's banner
# Jobs import this checkout's code, and the models in support/.
os.environ["PYTHONPATH"] = os.pathsep.join(str(CHECKOUT / name) for name in ("src", "tests"))
os.environ.pop("ROBOMILL_SITE", None)


@pytest.fixture
def project(tmp_path):
    """A dataset of four episodes, and no results yet."""
    datasets.write_v2(tmp_path / "data")
    return Project(tmp_path)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """The same for a whole module, whose tests reuse what the others have built."""
    project = Project(tmp_path_factory.mktemp("shared"))
    datasets.write_v2(project.data)
    return project


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The same after one whole run of `snakemake`. Tests must not change it."""
    project = Project(tmp_path_factory.mktemp("original"))
    datasets.write_v2(project.data)
    project.first_run = project.snakemake()
    return project


@pytest.fixture
def finished(original, tmp_path):
    return original.copy_to(tmp_path)


@pytest.fixture(scope="session")
def clean_lerobot(tmp_path_factory):
    """By version. Tests change the copies that `v2` and `v3` give."""
    folder = tmp_path_factory.mktemp("clean")
    return {version: lerobot.write_clean(folder / version, version) for version in ("v2.1", "v3.0")}


@pytest.fixture
def v2(clean_lerobot, tmp_path):
    return shutil.copytree(clean_lerobot["v2.1"], tmp_path / "data")


@pytest.fixture
def v3(clean_lerobot, tmp_path):
    return shutil.copytree(clean_lerobot["v3.0"], tmp_path / "data")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("ROBOMILL_TEST_DATA", CHECKOUT / "../shared/data")).resolve()
    if not folder.is_dir():
        pytest.skip("no real datasets: set ROBOMILL_TEST_DATA to their folder")
    return folder
