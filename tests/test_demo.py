import pytest
from support.project import Project


@pytest.mark.slow
def test_the_demo_learns_to_follow_its_actions(tmp_path):
    project = Project(tmp_path)
    outcome = project.robomill("run")
    assert outcome.stdout.splitlines()[-1] == f"Report: {project.latest}/report/index.html"
    scores = project.read("evaluate/metrics.json")
    assert scores["split"] == "val"
    assert scores["psnr"]["model"] >= scores["psnr"]["repeat_last"] + 1.5
    assert scores["psnr"]["model"] >= scores["psnr"]["shuffled_actions"] + 1


def test_a_recorded_demo_is_staged_like_any_dataset(tmp_path):
    project = Project(tmp_path)
    project.build("preflight", "dataset.source=demo://pusht/3", "model.text=false")
    assert project.read("preflight/preflight.json")["batch"]["actions"] == [4, 4, 2]
    assert len(list((project.latest / "stage").iterdir())) == 2
