import subprocess
import sys

import pytest
from support import datasets
from support.project import CHECKOUT

from robomill.config.compose import compose_experiment
from robomill.pipeline.graph import plan_experiment
from robomill.utils.errors import RobomillError

LATER = {"evaluate", "export", "report"}
TRAINING = {"preflight", "train"} | LATER
FILTERED = {"filter", "normalizer", "codec"} | TRAINING


def changed_steps(before, after):
    return {spec.step for artifact, spec in after.specs.items() if artifact not in before.specs}


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        ("parallel.ranks=2", set()),
        ("train.micro_batch=2", set()),
        ("train.compile=true", set()),
        ("train.device=cpu", set()),
        ("train.log_every=5", set()),
        ("evaluate.batch_size=2", set()),
        ("frames.store=jpeg", set()),
        ("dataset.episodes=0:4", set()),
        ("train.checkpoint_every=2", {"preflight"}),
        ("evaluate.clips=8", LATER),
        ("sampling.guidance=2", {"text_embeddings"} | LATER),
        ("seed=1", {"train"} | LATER),
        ("train.precision=bf16", {"train"} | LATER),
        ("train.schedule.length=9", {"train"} | LATER),
        ("train.batch_size=8", TRAINING),
        ("model.layers=2", TRAINING),
        ("normalizer.mode=z_score", TRAINING),
        ("normalizer.least_range=5", TRAINING),
        ("window.stride=2", TRAINING),
        ("actions.mode=relative", {"normalizer"} | TRAINING),
        ("codec.linear.channels=4", {"codec"} | TRAINING),
        ("text.length=16", {"text_embeddings"} | TRAINING),
        ("captions.template=Do {task}", {"captions", "text_embeddings"} | TRAINING),
        ("frames.jpeg_quality=80", {"frames", "codec"} | TRAINING),
        ("frames.fit=crop", {"frames", "codec"} | TRAINING),
        ("split.val_fraction=0.5", FILTERED),
        ("filter.exclude=[1]", FILTERED),
    ],
)
def test_a_key_changes_the_ids_of_just_the_steps_that_depend_on_it(project, change, steps):
    assert changed_steps(project.plan(), project.plan(change)) == steps


def test_equal_values_written_differently_give_one_id(project):
    one = project.plan("filter.exclude=[2,1,1]", "train.lr=1")
    assert not changed_steps(one, project.plan("filter.exclude=[1,2]", "+train.lr=1.0"))


def test_only_what_the_model_needs_is_planned(project):
    plan = project.plan("model.text=false", "model.tasks.world_model=0", "frames.store=source")
    steps = {spec.step for spec in plan.specs.values()}
    assert steps == {"stage", "filter", "codec"} | TRAINING


@pytest.mark.parametrize("write", [datasets.write_v3, datasets.write_zarr])
def test_appending_keeps_the_shards_whose_files_stay(project, write):
    plans = []
    for lengths in [(10,) * 6, (10,) * 8]:
        source = write(project.folder / f"{len(lengths)} episodes", lengths)
        plans.append(project.plan(f"dataset.source={source}"))
    new = [artifact[:19] for artifact in plans[1].specs if artifact not in plans[0].specs]
    assert [artifact for artifact in new if "stage" in artifact] == ["stage/000006-000007"]


@pytest.mark.parametrize(
    "change",
    [
        lambda root: datasets.write_video(
            datasets.video_file(root, 0), datasets.pictures_of(9, 12)
        ),
        lambda root: datasets.video_file(root, 0).unlink(),
        lambda root: datasets.edit_info(root, fps=30),
        lambda root: (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "new"}'),
    ],
    ids=["another video", "a lost video", "another rate", "another text"],
)
def test_changed_data_is_noticed(project, change):
    before = project.plan()
    change(project.data)
    assert "stage" in changed_steps(before, project.plan())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("experiment=dem", "no experiment=dem. Did you mean demo?"),
        ("size=huge", "size='huge'"),
        ("lr", "not of the form KEY=VALUE"),
        ("model.widht=3", "model.widht is not a config key"),
        ("model.heads=5", "model.heads=5"),
        ("train.lr=-1", "train.lr=-1: Input should be greater than 0"),
        ("train.lr=nan", "train.lr=nan"),
        ("train.lr=1,2", "gives several values"),
        ("parallel.ranks=3", "train.batch_size=4 must be a multiple of 3 ranks"),
        ("dataset.source=/no/such/folder", "/no/such/folder does not exist"),
        ("dataset.source=demo://pusht", "write demo://pusht/N"),
        ("dataset.cameras=[top]", "has no top"),
        ("dataset.action=actoin", "Did you mean action?"),
        ("dataset.episodes=[0,7]", "does not have: 7"),
        ("dataset.episodes=2:9", "does not have: 8"),
        ("dataset.episodes=2", "dataset.episodes='2': give ids as [0,3] or a range"),
        ("results=", "results=''"),
        ("dataset.fps=30", "stores 10 fps"),
        ("filter.exclude=[4]", "filter.exclude names episodes that the source does not have: 4"),
        ("window.frames=6", "Use 5 or 9"),
        ("frames.height=20", "must be multiples of 8"),
        ("codec.cache_latents=true", "needs codec.kind=wan_vae"),
        ("captions.template=no slot", "has no {task}"),
        ("sampling.negative_prompt=blur", "acts only with sampling.guidance"),
    ],
)
def test_a_wrong_key_fails_the_plan_and_is_named(project, change, message):
    with pytest.raises(RobomillError) as error:
        project.plan(change)
    assert message in str(error.value)


@pytest.mark.parametrize("text", ["a,b [c] é (d)=e", "${oc.env:HOME}", r"a\${b}", "null"])
def test_paths_and_prompts_stay_text(text):
    experiment = compose_experiment(
        [f"dataset.source={text}", f"captions.default={text}"]
    ).experiment
    assert experiment.dataset.source == experiment.captions.default == text


def test_a_target_in_epochs_replaces_the_recipes_steps():
    train = compose_experiment(["train.epochs=3"]).experiment.train
    assert (train.steps, train.target) == (None, "epochs-3")


@pytest.mark.parametrize("size", ["tiny", "small", "full"])
@pytest.mark.parametrize(
    "recipe", sorted(CHECKOUT.glob("config/experiment/*.yaml")), ids=lambda p: p.stem
)
def test_every_recipe_composes_at_every_size(recipe, size):
    experiment = compose_experiment(
        [f"experiment={recipe.stem}", f"size={size}", "dataset.source=data"]
    ).experiment
    pretrained_sizes = ["small", "full"] if recipe.stem.startswith("metaworld") else ["full"]
    assert (experiment.model.published is not None) == (size in pretrained_sizes)
    is_large = size == "full" and experiment.model.type != "visuomotor"
    assert (experiment.text.encoder.source == "google-t5/t5-small") != is_large


@pytest.fixture
def write_recipe(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    path = project.folder / "config/experiment/mine.yaml"
    path.parent.mkdir(parents=True)
    return lambda text: path.write_text(f"# @package _global_\ndefaults: [demo]\n{text}")


def test_a_recipes_values_hold_at_its_own_size(write_recipe):
    write_recipe("size: small\ntrain: {lr: 1e-4}\nsizes: {tiny: {train: {batch_size: 2}}}")
    own = compose_experiment(["experiment=mine"]).experiment
    assert (own.train.lr, own.model.width) == (1e-4, 384)
    tiny = compose_experiment(["experiment=mine", "size=tiny"]).experiment
    assert (tiny.train.lr, tiny.train.batch_size, tiny.model.width) == (3e-3, 2, 96)


@pytest.mark.slow
def test_a_recipes_expectations_are_about_its_own_dataset(project, write_recipe):
    write_recipe("dataset: {source: data}\nexpect: {episodes: 100}")

    def expected(*words):
        return compose_experiment(["experiment=mine", *words]).experiment.expect

    assert expected().episodes == 100
    assert expected(f"dataset.source={project.data}/").episodes == 100
    assert expected("dataset.source=other").episodes is None
    assert expected("dataset.source=other", "expect.fps=5").fps == 5
    assert plan_experiment(compose_experiment(["experiment=mine"])).name == "mine"


def test_planning_again_needs_neither_the_hub_nor_torch(project):
    project.plan()
    program = (
        "import sys\n"
        "from robomill.pipeline.snakemake.workflow import plan_command\n"
        "plan_command(sys.argv[1:])\n"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", program, *project.overrides()]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "huggingface_hub", "av"} & set(modules)
