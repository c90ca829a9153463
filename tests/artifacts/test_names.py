"""How a training was asked for, and the names by which it is found."""

import shlex

import pytest

from robomill.artifacts.invocations import Invocation, read_invocation, record_invocation
from robomill.artifacts.links import link_experiment, links_of
from robomill.artifacts.locks import lock
from robomill.artifacts.names import find_run
from robomill.artifacts.results import Results
from robomill.artifacts.tags import tag_link
from robomill.utils.errors import RobomillError
from robomill.utils.files import write_link

ONE, OTHER = "train/wan-8x1-0123456789ab", "train/wan-8x1-ba9876543210"


@pytest.fixture
def results(tmp_path):
    """One run that is finished at step 3 and on its way to 20, and another that has just begun."""
    results = Results(tmp_path / "results")
    for name in ("steps-3", "steps-20", "checkpoints/step-00000003", "checkpoints/step-00000010"):
        results.folder(f"{ONE}/{name}").mkdir(parents=True)
    results.folder(f"{OTHER}/steps-3").mkdir(parents=True)
    results.folder(f"{ONE}/steps-3/manifest.json").touch()
    checkpoint = results.folder(f"{ONE}/checkpoints/step-00000003")
    write_link(results.folder(f"{ONE}/steps-3/checkpoint"), checkpoint)
    write_link(tag_link(results, "best"), results.folder(f"{ONE}/steps-3"))
    link_experiment(results, "demo", {"train": f"{ONE}/steps-3"})
    members = {"seed=0/train": f"{ONE}/steps-3", "seed=1/train": f"{OTHER}/steps-3"}
    link_experiment(results, "seeds", members | {"comparison": "comparison/seeds-0123456789ab"})
    return results


@pytest.mark.parametrize(
    "name",
    [
        *(ONE, f"{ONE}/", f"{ONE}/steps-3", "wan-8x1-012", "0123", "0123/steps-3", "best"),
        *("demo", "seeds/seed=0", "seed=0", "{}/tags/best", f"{{}}/{ONE}", "{}/experiments/demo"),
        *("{}/experiments/demo/train", "{}/experiments/demo/train/checkpoint"),
    ],
)
def test_a_run_is_found_by_each_of_its_names(results, name):
    found = find_run(results, name.format(results.root))
    assert (found.results, found.id, found.target) == (results, ONE, f"{ONE}/steps-3")
    assert found.checkpoint().resolve() == found.run.checkpoint(3)


def test_a_path_names_a_checkpoint_in_any_results(results, tmp_path):
    checkpoint = results.folder(f"{ONE}/checkpoints/step-00000010")
    assert find_run(results, "0123/checkpoints/step-10").checkpoint() == checkpoint
    found = find_run(Results(tmp_path / "absent"), str(checkpoint))
    assert (found.results, found.target, found.step) == (results, None, 10)


def test_what_is_no_run_is_left_to_the_caller(results, tmp_path):
    for name in ("", "owner/model", "export/wan-8x1-0123456789ab", str(tmp_path)):
        assert find_run(results, name) is None


def test_an_unclear_name_is_refused(results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "best").mkdir()
    for name, words in {
        "wan": "fits 2 runs",
        "seeds": "is a sweep",
        "results/experiments/seeds": "is a sweep",
        "best": "both a tag and a path",
        "0123/steps-20": "is not finished. Name one of its checkpoints, at step 3, 10",
        "0123/checkpoints/step-4": "no checkpoint at step 4",
        "ba98": "no weights yet",
    }.items():
        with pytest.raises(RobomillError, match=words):
            find_run(results, name).checkpoint()


def test_a_training_is_known_by_the_command_that_finishes_it(results):
    target = f"{ONE}/steps-20"

    def ask(experiment, *overrides):
        asked = Invocation(experiment=experiment, overrides=list(overrides), date="2026-01-01")
        record_invocation(results, target, asked)

    ask("demo", "train.workers=64")
    ask("demo", "train.workers=2")
    with lock(results.folder(target)):
        ask("other")
    results.folder(f"{target}/manifest.json").touch()
    ask("other")
    command = read_invocation(results, target).command
    assert command == "robomill run experiment=demo train.workers=2"


def test_a_command_is_on_record_with_its_training_and_its_report(original):
    results = Results(original.results)
    typed = [word for word in original.overrides() if not word.startswith("results=")]
    for link in ("train", "report"):
        asked = read_invocation(results, links_of(results, "demo")[link])
        assert shlex.split(asked.command) == ["robomill", "run", "experiment=demo", *typed]
