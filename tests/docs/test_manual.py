"""The manual's commands are run, or else parsed and composed, or else listed with the reason."""

import ast
import shlex
import sys
from dataclasses import fields
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

import pytest
import snakemake.cli
import typer
import yaml
from support import dag, datasets
from support.manual import PAGES, Follower, blocks_of
from support.project import CHECKOUT, MICRO, Project

from robomill.cli.main import app
from robomill.config.base import parse
from robomill.config.cluster import SiteConfig
from robomill.config.compose import compose_experiment
from robomill.pipeline.language import load_recipe
from robomill.pipeline.sweeps import members_of
from robomill.utils.errors import RobomillError

BLOCKS = [block for page in PAGES for block in blocks_of(page)]
NOT_RUN = {
    "*KEY=VALUE*": "a synopsis",
    "make *": "CI runs these targets, and test_demo.py the demo",
    ". .venv/bin/activate": "the tests run in that environment",
    "pip *install *": "test_demo.py installs robomill",
    "cd *": "the shell's own",
    "cp -a results/experiments/*": "it only copies links",
    "rm -r results/experiments/*": "it only removes links",
    "tail -f *": "it never ends",
    "apptainer build *": "it needs Apptainer and a registry; containers.md says what is untested",
    "hf auth login": "it needs an account on the Hub",
    "python benchmarks/*": "they take long, and need a GPU, a peer or real data",
    "*python tests/peers/*": "they need a peer's environment",
    "lerobot-*": "they need LeRobot; tests/peers/lerobot_commands.py runs them",
    "python tests/support/errands.py *": "it records the data of a run on a GPU",
    "*python -m campaign *": "it takes long; the tests run a short campaign",
}
OWN_RECIPE = "# @package _global_\ndefaults: [demo]\n"


def of_kind(language):
    chosen = [block for block in BLOCKS if block.language == language]
    return pytest.mark.parametrize("block", chosen, ids=lambda block: block.page)


def commands():
    """Each once, and without the variables that are set for it."""
    for block in BLOCKS:
        for words in block.commands:
            while "=" in words[0]:
                words = words[1:]
            yield shlex.join(words)


@pytest.fixture
def in_project(tmp_path, monkeypatch):
    """With a recipe `mine`, and the code of extending.md."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for block in blocks_of(CHECKOUT / "docs/extending.md"):
        if block.file:
            Follower(tmp_path).save(block)
    (tmp_path / "config/experiment").mkdir(parents=True)
    (tmp_path / "config/experiment/mine.yaml").write_text(OWN_RECIPE)
    yield
    sys.modules.pop("my_model", None)


def check_command(command):
    program, *words = shlex.split(command)
    if any(fnmatch(command, pattern) for pattern in NOT_RUN):
        assert all((CHECKOUT / word).exists() for word in words[:1] if word.endswith(".py"))
    elif program == "robomill":
        cut = words.index("--") if "--" in words else len(words)
        group = typer.main.get_command(app)
        options = group.commands[words[0]].make_context(words[0], words[1:cut]).params
        if words[0] in ("run", "why", "doctor"):
            compose(options["overrides"] or [])
        if words[cut:]:
            snakemake.cli.get_argument_parser().parse_args(words[cut + 1 :])
    else:
        assert program == "snakemake", "Add it to NOT_RUN, with the reason."
        settings = snakemake.cli.get_argument_parser().parse_args(words)
        typed = dict(word.split("=", 1) for word in settings.config or [])
        chosen = [f"experiment={typed.pop('experiment', 'demo')}"]
        compose(chosen + shlex.split(typed.pop("overrides", "")))
        assert not typed


def compose(words):
    for member in members_of(words):
        compose_experiment(member.words)


@pytest.mark.slow
@pytest.mark.parametrize("command", dict.fromkeys(commands()))
def test_a_command_is_understood(command, in_project):
    check_command(command)


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("robomill fly", KeyError),
        ("robomill run train.rl=1", RobomillError),
        ("robomill run train.lr=1e-3,fast", RobomillError),
        ("robomill run -- --till train", SystemExit),
        ("snakemake --config overrides=size=huge", RobomillError),
        ("python benchmarks/gone.py", AssertionError),
        ("curl example.org", AssertionError),
    ],
)
def test_a_wrong_command_would_be_noticed(command, error, in_project):
    with pytest.raises(error):
        check_command(command)


def test_no_block_is_in_a_language_that_goes_unchecked():
    assert {block.language for block in BLOCKS} <= {"sh", "python", "yaml", "snakemake", "text", ""}


@of_kind("python")
def test_python_compiles_and_imports_what_exists(block):
    for node in ast.walk(ast.parse(block.text)):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "robomill":
            assert all(hasattr(import_module(node.module), own.name) for own in node.names)


@of_kind("yaml")
def test_yaml_composes(block, in_project, tmp_path):
    keys = yaml.safe_load(block.text)
    if keys.keys() <= {key.name for key in fields(SiteConfig)}:
        parse(SiteConfig, keys)
    elif block.file and block.file.startswith("config/model/"):
        compose([f"model={Path(block.file).stem}"])
    elif "blend" in keys:
        (tmp_path / "prompts.yaml").write_text(block.text)
        load_recipe("prompts.yaml")
    else:
        header = "" if "defaults" in keys else OWN_RECIPE
        (tmp_path / "config/experiment/mine.yaml").write_text(header + block.text)
        compose(["experiment=mine"])


@pytest.mark.slow
@of_kind("snakemake")
def test_a_snakefile_plans_its_jobs(block, tmp_path):
    (tmp_path / "Snakefile").write_text(block.text)
    assert "train" in Follower(tmp_path).call(["snakemake", "--dry-run"]).output


def test_the_readme_lists_every_page():
    listed = (CHECKOUT / "README.md").read_text().partition("## Docs")[2]
    unlisted = [page.name for page in PAGES if f"({page.relative_to(CHECKOUT)})" not in listed]
    assert unlisted == ["README.md"]


def test_the_picture_of_the_dag_is_todays():
    assert dag.drawn_edges() == dag.planned_edges(), "Run: python tests/support/dag.py"


@pytest.mark.slow
def test_a_new_user_follows_the_readme_and_then_the_quickstart(tmp_path):
    """The pages run as they are written, with two changes that make them quick: the dataset has
    four short episodes, and each `run`, `plan` and `why` gets MICRO's overrides before its own.

    Installing and the demo are left to test_demo.py, and what needs a GPU is only composed. The
    README's sweep, tag and score are left to the quickstart, which has the same steps.
    """

    def follow(page, *left_out):
        def spared(words):
            command = shlex.join(words)
            return words[0] in ("make", ".") or any(o in command for o in ("size=small", *left_out))

        follower = Follower(tmp_path, MICRO, spared)
        return follower.follow(page), follower.outcomes

    datasets.write_v2(tmp_path / "data")
    project = Project(tmp_path / "my_project", "mine")
    _, outcomes = follow("README.md", "filter.exclude", "robomill runs", " best")
    *_, checked, planned, run = outcomes.values()
    assert "jobs would run for experiment=mine" in planned.stdout
    assert (tmp_path / "my_project/episodes.html").exists()
    assert "Usable: 4 of 4 episodes" in checked.stdout
    assert run.stdout.splitlines()[-1] == f"Report: {project.latest}/report/index.html"
    assert (project.latest / "report/index.html").exists()

    printed, outcomes = follow("docs/quickstart.md")
    assert printed == "(4, 16, 16, 3)\n"
    assert not outcomes["robomill run experiment=mine"].built  # the README's run, by a recipe
    assert "train.lr" in outcomes["robomill why experiment=mine train.lr=1e-3"].stdout
    changed = outcomes["robomill run experiment=mine train.lr=1e-3"].built_steps
    assert changed["train"] == 1 and not {"stage", "frames", "codec"} & set(changed)
    swept = outcomes["robomill run experiment=mine train.lr=3e-4,1e-3,3e-3"].built_steps
    assert swept["train"] == swept["comparison"] == 1
    report = (project.latest / "train.lr=1e-3/report").resolve().name
    assert f"results/report/{report}/index.html" in outcomes["robomill show best"].stdout
    assert "Report: " in outcomes[f"robomill eval best {tmp_path}/data"].stdout
    assert "train" in outcomes["robomill ls"].stdout
    assert "action" in outcomes["robomill show normalizer"].stdout
    assert len(list(project.results.glob("train/*/checkpoints"))) == 3  # after gc
