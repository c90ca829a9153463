"""Code of the user's own: how it is found, and what it may import."""

import subprocess
import sys

import pytest

from robomill import plugins
from robomill.config.dotted import find_class, find_module
from robomill.errors import ConfigError

WITH_TORCH = {"Model", "Question", "Role", "normal", "uniform"}
WITHOUT_TORCH = {
    *("ConfigError", "EpisodeError", "SourceError"),
    *("Reader", "Listing", "Entry", "Part", "SHARED", "Episode", "Frames", "Finding"),
    *("index_video", "ModelConfig", "Needs", "section"),
    *("Environment", "Outcome", "View", "Judge", "Reading"),
}
JUDGES = """
from robomill.plugins import Judge

class Unversioned(Judge):
    def read(self, cameras): ...

class Good(Unversioned):
    version = 1

class Heir(Good): ...

class Unfinished(Judge):
    version = 1

class Other: ...
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory. What is imported from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def test_the_public_names_are_kept():
    assert set(plugins.__all__) == WITH_TORCH | WITHOUT_TORCH
    assert all(getattr(plugins, name) is not None for name in plugins.__all__)
    assert not hasattr(plugins, "Blueprint")


def test_only_a_network_needs_torch():
    program = f"import sys; from robomill.plugins import {', '.join(WITHOUT_TORCH)}"
    subprocess.run(
        [sys.executable, "-c", f"{program}; sys.exit('torch' in sys.modules)"], check=True
    )


@pytest.mark.parametrize("file", ["my_robot.py", "my_robot/__init__.py", "my_robot/judges.py"])
def test_a_module_or_package_is_found_in_the_working_directory(folder, file):
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text(JUDGES)
    module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    assert find_class("key", f"{module}.Good", plugins.Judge).__module__ == module


def test_the_working_directory_wins_as_it_does_in_a_job(folder):
    (folder / "installed").mkdir()
    (folder / "installed/my_robot.py").write_text("place = 'installed'")
    (folder / "my_robot.py").write_text("place = 'here'")
    sys.path.insert(0, str(folder / "installed"))
    assert find_module("key", "my_robot").place == "here"


def test_a_folder_that_lacks_the_module_is_not_searched_for_others(folder):
    find_module("key", "json")
    assert str(folder) not in sys.path


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pushy", "key=pushy is unknown. Did you mean pusht\\? .* MODULE.CLASS"),
        ("my_robot.py", "my_robot has no py. Choose from: Unversioned, Good"),
        ("code/my_robot.Good", "write dots"),
        ("my_robt.Good", "there is no module my_robt in .*, and none is installed"),
        ("my_robot.God", "my_robot has no God. Did you mean Good"),
        ("my_robot.Other", "not a subclass of robomill.plugins.Judge"),
        ("my_robot.Unversioned", "no version of its own"),
        ("my_robot.Heir", "no version of its own"),
        ("my_robot.Unfinished", "must define read"),
        ("my_lack.Good", "No module named 'my_library'\n  .*my_lack.py, line 2$"),
        ("my_bug.Good", "NameError: name 'x' is not defined\n  .*my_bug.py, line 1$"),
        ("my_typo.Good", "SyntaxError: .*my_typo.py, line 1"),
        ("json.Good", "json.py has the name of another module. Rename it"),
    ],
)
def test_a_wrong_name_says_why(folder, name, message):
    files = {"my_robot": JUDGES, "json": JUDGES, "my_lack": "\nimport my_library"}
    for module, text in (files | {"my_bug": "x", "my_typo": "def"}).items():
        (folder / f"{module}.py").write_text(text)
    with pytest.raises(ConfigError, match=message):
        find_class("key", name, plugins.Judge, {"pusht": "any.Class"})
