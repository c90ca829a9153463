import shutil
from unittest.mock import patch

import pandas as pd
import pytest
from support import datasets
from support.captions import SIDE_CAMERA, add_side_camera, captions_of
from support.datasets import CAMERA, TASKS
from support.scenes import SceneReader, write_scenes

from robomill.data.formats.registry import READERS
from robomill.utils.errors import ConfigError, SourceError

MISSING, ALL = "captions.describe=missing", "captions.describe=all"
DEFAULT = "A robot performs a task."


def changed_steps(before, after):
    return {spec.step for artifact, spec in after.specs.items() if artifact not in before.specs}


def test_only_the_vlms_own_keys_describe_again(project, vlm):
    before = project.plan(vlm.key, ALL)
    own = ["captions.instruction=Why?", "captions.frames=5", "captions.max_tokens=9", MISSING]
    others = ["captions.template=Do {task}", "captions.default=Idle", "filter.exclude=[1]"]
    for change in own:
        assert "descriptions" in changed_steps(before, project.plan(vlm.key, ALL, change)), change
    after = project.plan(vlm.key, ALL, *others, "frames.height=32", "window.frames=5")
    assert changed_steps(before, after) & {"descriptions", "captions"} == {"captions"}
    moved = shutil.copytree(project.data, project.folder / "moved")
    same = [f"dataset.source={moved}", f"captions.camera={CAMERA}"]
    assert not changed_steps(before, project.plan(vlm.key, ALL, *same))
    (vlm.folder / "chat_template.jinja").write_text("another")
    assert "descriptions" in changed_steps(before, project.plan(vlm.key, ALL))


def test_with_none_the_vlms_keys_reach_no_spec(project):
    keys = ["vlm.source=no/such-model", "frames=5", "instruction=Why?", "max_tokens=9", "camera=x"]
    plan = project.plan(*(f"captions.{key}" for key in keys))
    usual = project.plan().specs
    # The report shows the command as it was typed, which is not in its id.
    plan.specs[plan.links["report"]].config["request"] = usual[plan.links["report"]].config[
        "request"
    ]
    assert plan.specs == usual
    assert "descriptions" not in {spec.step for spec in plan.specs.values()}


def test_planning_refuses_a_wrong_camera_instruction_or_model(project, vlm):
    with pytest.raises(ConfigError, match=f"captions.camera=.*Did you mean {CAMERA}"):
        project.plan(vlm.key, ALL, "captions.camera=observation.images.tip")
    with pytest.raises(ConfigError, match="leave out <image>"):
        project.plan(vlm.key, ALL, "captions.instruction=<image> Why?")
    (vlm.folder / "config.json").write_text("{}")
    with pytest.raises(ConfigError, match="Name a vision-language model"):
        project.plan(vlm.key, ALL)


def test_an_answer_must_fit_the_text_encoder_unless_it_may_be_cut(project, vlm):
    keys = [vlm.key, "captions.max_tokens=25", "text.length=24"]
    with pytest.raises(ConfigError, match=r"max_tokens=25 allows answers beyond text.length=24"):
        project.plan(*keys, ALL, "text.overflow=error")
    assert project.plan(*keys, ALL, "text.overflow=truncate").specs
    assert project.plan(*keys, "text.overflow=error").specs


def test_a_trained_camera_stands_for_its_view_in_every_source(project, vlm):
    main = write_scenes(project.folder / "main", [{}] * 2, cameras=["a", "b", "c"])
    lab = write_scenes(project.folder / "lab", [{}] * 2, cameras=["x", "y"])
    keys = [vlm.key, ALL, "model.views=2", f"dataset.source={main}"]
    keys += [f"dataset.others.lab.source={lab}", "dataset.others.lab.cameras=[x,y]"]
    with patch.dict(READERS, scenes=SceneReader):
        specs = project.plan(*keys, "captions.camera=b").specs.values()
        with pytest.raises(ConfigError, match=r"dataset.others.lab.source has no such camera"):
            project.plan(*keys, "captions.camera=c")
    shards = [spec.config["shard"] for spec in specs if spec.step == "descriptions"]
    assert [shard["streams"]["cameras"] for shard in shards] == [["b"], ["y"]]


def test_missing_describes_only_episodes_with_no_text_at_all(project, vlm):
    root = datasets.write_v2(project.folder / "blank", tasks=[" |  | ", "pour"])
    datasets.edit_table(datasets.data_file(root, 2), task_index=lambda v: [0] * 5 + [1] * 11)
    datasets.write_lines(root / "meta/episodes.jsonl", [{"episode_index": n} for n in range(4)])
    changes = ["captions.template=Task: {task}", "captions.frames=3", "captions.instruction=Why?"]
    project.build("captions", vlm.key, MISSING, f"dataset.source={root}", *changes)
    assert captions_of(project).values.tolist() == [
        [0, 0, "0 at [0, 6, 11]", "model", "Task: 0 at [0, 6, 11]"],
        [1, 0, "pour", "dataset", "Task: pour"],
        [2, 0, " |  | ", "dataset", DEFAULT],
        [2, 5, "pour", "dataset", "Task: pour"],
        [3, 0, "pour", "dataset", "Task: pour"],
    ]
    assert [instruction for instruction, _ in vlm.loads] == ["Why?"]  # not in the second shard


@pytest.mark.parametrize(("count", "rows"), [(1, [6]), (2, [0, 11]), (50, list(range(12)))])
def test_frames_are_spread_over_the_episode(project, vlm, count, rows):
    root = datasets.write_zarr(project.folder / "replay.zarr", lengths=(12,))
    project.build("captions", vlm.key, ALL, f"dataset.source={root}", f"captions.frames={count}")
    assert captions_of(project).text.tolist() == [f"0 at {rows}"]


def test_empty_and_cut_answers_are_reported_and_unusable_episodes_left_out(project, vlm, capsys):
    vlm.answers = {0: ("...", False), 1: ("It lifts the", True)}
    datasets.video_file(project.data, 2).write_bytes(b"")
    project.build("captions", vlm.key, ALL, "captions.max_tokens=3", "captions.frames=1")
    captions = captions_of(project)
    assert captions.episode.tolist() == [0, 1, 3]
    assert captions.prompt.tolist() == [DEFAULT, "It lifts the", "3 at [8]"]
    log = capsys.readouterr().out
    assert "2 episodes described, 1 cut at captions.max_tokens=3" in log
    assert "Warning: captions.vlm gave an empty answer for 1 episodes (0)" in log


def test_a_camera_that_is_not_trained_on_is_read_and_counts_by_content(project, vlm):
    files = add_side_camera(project.data)
    keys = [vlm.key, ALL, f"dataset.cameras=[{CAMERA}]", f"captions.camera={SIDE_CAMERA}"]
    project.build("captions", *keys)
    assert [text[:3] for text in captions_of(project).text] == ["100", "101", "102", "103"]
    before = project.plan(*keys).links
    files[3].write_bytes(b"")
    after = project.plan(*keys).links
    shards = {link for link in before if "/" in link and before[link] != after[link]}
    assert shards == {"descriptions/000002-000003", "captions/000002-000003"}
    with pytest.raises(SourceError, match=f"{SIDE_CAMERA} cannot be read in episode 3"):
        project.build("captions", *keys)


def test_the_datasets_own_text_says_so(project):
    project.build("captions")
    captions = captions_of(project)
    assert (captions.text.tolist(), set(captions.origin)) == (TASKS * 2, {"dataset"})


@pytest.mark.slow
def test_smolvlm_describes_a_real_scene_whatever_else_is_in_its_shard(project, real_data):
    def describe(*changes):
        source = f"dataset.source={real_data / 'droid_v3_multi'}"
        job = project.build("descriptions", source, ALL, "captions.frames=1", *changes)
        return pd.read_parquet(job.out / "descriptions.parquet").set_index("episode")

    question = "captions.instruction=Which piece of furniture is this? Answer in one word."
    together = describe(question, "dataset.episodes=[0,1]")
    assert "table" in together.text[0].lower()
    assert "bed" in together.text[1].lower()
    assert not together.cut.any()
    assert describe(question, "dataset.episodes=[1]").text[1] == together.text[1]
    assert describe("dataset.episodes=[1]", "captions.max_tokens=2").cut[1]
