"""Declares the `robomill` commands. Each imports what it needs when it is called."""

import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from robomill.config.data import Flip
from robomill.utils.errors import exiting_on_errors
from robomill.utils.log import log_to
from robomill.utils.startup import collect_garbage_rarely

app = typer.Typer(
    help="From raw robot recordings to a trained, evaluated world model or policy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
FILE = "[CAMERA=]FILE"
Export = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An export's folder or owner/name on the Hub, a run or a checkpoint."
    ),
]
Revision = Annotated[str | None, typer.Option(metavar="NAME", help="Of a Hub repository.")]
TextEncoder = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="A copy of training's, for new prompts.")
]
Strict = Annotated[
    bool, typer.Option(help="Refuse images and values that are unlike the recordings.")
]
Module = Annotated[
    str | None, typer.Option("--import", metavar="MODULE", help="Defines a model of your own.")
]
Device = Annotated[
    str | None, typer.Option(metavar="cuda:0", help="By default a GPU, if there is one.")
]
Dataset = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of a mixture: whose keys and units to use.")
]
DryRun = Annotated[bool, typer.Option("-n", "--dry-run", help="Only list the jobs that would run.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE")]
Where = Annotated[str, typer.Argument(metavar="results=DIR", show_default=False)]


def _say_version(is_asked: bool) -> None:
    if is_asked:
        print(metadata.version("robomill"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, help="Show the version and exit.")
    ] = False,
) -> None: ...


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Make a project folder.

    It has a Snakefile, a recipe to edit, and the profiles.
    """
    from robomill.cli.init import make_project

    make_project(folder)


@app.command(context_settings={"ignore_unknown_options": True})  # for a hint of our own
def run(
    context: typer.Context,
    overrides: Overrides = None,
    dry_run: DryRun = False,
) -> None:
    """Run an experiment's DAG, on all cores. What follows `--` goes to Snakemake.

    KEY=A,B sweeps. For example: robomill run dataset.source=my_data train.lr=1e-3,3e-3
    """
    from robomill.cli.run import run_experiment

    run_experiment(overrides or [], ["--dry-run"] * dry_run + context.obj)


@app.command()
def plan(
    overrides: Overrides = None,
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="Of one GPU; by default this machine's.")
    ] = None,
    config: Annotated[
        bool, typer.Option("--config", help="Print the resolved config instead.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Estimate a run's GPUs, memory, disk and time, step by step.

    If something does not fit, it says which keys to change. It writes nothing to the results.
    """
    from robomill.cli.plan import print_plan

    print_plan(overrides or [], gpu_memory, only_config=config, as_json=as_json)


@app.command()
def check(
    source: Annotated[str, typer.Argument(metavar="SOURCE")],
    as_json: AsJson = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page that plays every episode.")
    ] = None,
    episodes: Annotated[
        str | None, typer.Option(metavar="0,3,10:20", help="Only these ids and half-open ranges.")
    ] = None,
    cameras: Annotated[
        str | None, typer.Option(metavar="A,B", help="Only these cameras; '' for none.")
    ] = None,
    action: Annotated[str | None, typer.Option(metavar="COLUMN", help="The actions.")] = None,
    state: Annotated[str | None, typer.Option(metavar="COLUMN", help="The states.")] = None,
    format_name: Annotated[
        str, typer.Option("--format", metavar="NAME", help="As dataset.format.")
    ] = "auto",
    videos: Annotated[str | None, typer.Option(metavar="A,B", help="As dataset.videos.")] = None,
    caption_files: Annotated[
        str | None, typer.Option(metavar="A,B", help="As dataset.caption_files; '' for none.")
    ] = None,
    caption_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="As dataset.caption_column.")
    ] = None,
) -> None:
    """Audit a dataset, by reading every row and frame.

    Exits with 0 if there are no errors, 1 if there are, and 2 if SOURCE cannot be opened.
    """
    from robomill.cli.check import CheckOptions, check_source
    from robomill.data.io.folders import FolderKeys

    files = None if caption_files is None else list(filter(None, caption_files.split(",")))
    keys = FolderKeys(videos.split(",") if videos else None, files, caption_column)
    choice = CheckOptions(format_name, episodes, cameras, action, state, keys, html)
    collect_garbage_rarely()
    raise typer.Exit(check_source(source, choice, as_json=as_json))


@app.command()
def doctor(
    context: typer.Context,
    overrides: Overrides = None,
    wait: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="How long a job may wait in the queue.")
    ] = 300,
    as_json: AsJson = False,
) -> None:
    """Try what a first run needs, on this machine or on Slurm.

    With `-- --profile slurm` it submits short jobs. Exits with 0 if a run can work, 1 if it cannot,
    and 2 if not everything could be tried.
    """
    from robomill.cli.doctor import examine

    raise typer.Exit(examine(overrides or [], context.obj, wait, as_json=as_json))


@app.command("eval")
def score(
    context: typer.Context,
    model: Export,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="As dataset.source.")],
    overrides: Overrides = None,
    dry_run: DryRun = False,
    module: Module = None,
    as_json: AsJson = False,
) -> None:
    """Score a trained model on all episodes of a dataset. What follows `--` goes to Snakemake.

    It trains nothing, and uses the model's own settings. For example:
    robomill eval my_arm new_data 'dataset.cameras=[front]'
    """
    from robomill.cli.eval import score_model

    flags = ["--dry-run"] * dry_run + context.obj
    score_model(model, source, overrides or [], flags, module, as_json=as_json)


@app.command()
def serve(
    export: Export,
    where: Where = "",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")
    ] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CLIENT[,CLIENT]=DATASET",
            help="Read the client's key as the dataset's, or join several. Repeat it for each.",
        ),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="For requests that have none.")
    ] = None,
    flip: Annotated[
        Flip | None, typer.Option(help="Flip the client's images. `both` turns them by 180°.")
    ] = None,
    max_mib: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="The largest request.")
    ] = 64,
    limits: Annotated[
        bool, typer.Option(help="Keep actions near the recordings' range and speed.")
    ] = True,
    range_margin: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Of a channel's range, allowed beyond it. Default 0.1."),
    ] = None,
    speed_factor: Annotated[
        float | None,
        typer.Option(metavar="TIMES", help="Of the highest recorded speed. Default 1.5."),
    ] = None,
    revision: Revision = None,
    device: Device = None,
    dataset: Dataset = None,
    text_encoder: TextEncoder = None,
    module: Module = None,
    strict: Strict = True,
) -> None:
    """Serve a policy to robots, by openpi's websocket protocol.

    If ROBOMILL_API_KEY is set, clients must send that key.
    """
    from robomill.cli.exports import ChosenExport
    from robomill.cli.serve import serve_export
    from robomill.config.limits import chosen_limits

    chosen = ChosenExport(export, revision, device, dataset, text_encoder, module, strict, where)
    margins = chosen_limits(limits, range_margin, speed_factor)
    serve_export(chosen, host, port, key or [], prompt, max_mib, flip, margins)


@app.command()
def generate(
    export: Export,
    where: Where = "",
    image: Annotated[
        list[str] | None,
        typer.Option(metavar=FILE, help="An image or clip to start from, for each camera."),
    ] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The task.")] = None,
    actions: Annotated[
        str | None, typer.Option(metavar="FILE", help="Rows in the robot's units.")
    ] = None,
    state: Annotated[
        str | None, typer.Option(metavar="FILE", help="Where actions are relative to it.")
    ] = None,
    source: Annotated[
        list[str] | None, typer.Option(metavar=FILE, help="A clip to make edges or noise from.")
    ] = None,
    edges: Annotated[
        list[str] | None, typer.Option(metavar=FILE, help="Ready edge maps, white on black.")
    ] = None,
    control: Annotated[
        list[str] | None, typer.Option(metavar=FILE, help="A control camera's clip.")
    ] = None,
    calibration: Annotated[
        list[str] | None, typer.Option(metavar=FILE, help="A row for each frame, or one for all.")
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="New ones; by default as far as the inputs reach."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, metavar="N")] = 0,
    out: Annotated[Path, typer.Option(metavar="FILE.mp4")] = Path("generated.mp4"),
    revision: Revision = None,
    device: Device = None,
    dataset: Dataset = None,
    text_encoder: TextEncoder = None,
    module: Module = None,
    strict: Strict = True,
) -> None:
    """Generate a video with a world model. Given only MODEL, it says what the model needs.

    A clip is a video or a folder of images. Numbers are .npy, .csv or .json.
    """
    from robomill.cli.exports import ChosenExport
    from robomill.cli.generate import generate_video

    options = {"--image": image, "--source": source, "--edges": edges, "--control": control}
    options |= {"--calibration": calibration, "--actions": _all(actions), "--state": _all(state)}
    given = {option: words for option, words in options.items() if words}
    chosen = ChosenExport(export, revision, device, dataset, text_encoder, module, strict, where)
    generate_video(chosen, given, prompt, frames, seed, out)


def _all(word: str | None) -> list[str]:
    return [] if word is None else [word]


@app.command()
def runs(
    where: Where = "",
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it up to date until Ctrl-C.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the trainings, with their differences, states and scores."""
    from robomill.cli.catalog import open_results
    from robomill.cli.runs import list_runs, watch_runs

    (watch_runs if watch else list_runs)(open_results(where), as_json=as_json)


@app.command()
def tag(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RUN NAME] [results=DIR]")] = None,
    force: Annotated[bool, typer.Option("--force", help="Move the tag from another run.")] = False,
    delete: Annotated[str | None, typer.Option(metavar="NAME", help="Delete this tag.")] = None,
    as_json: AsJson = False,
) -> None:
    """Name a training, or list the tags.

    The tag then stands for it in every command, and `gc` keeps all of it.
    """
    from robomill.cli.tag import tag_run

    tag_run(words or [], force=force, delete=delete, as_json=as_json)


@app.command()
def ls(
    where: Where = "",
    step: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this step, with a line for each shard.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the artifacts, with their state, size, age and users."""
    from robomill.cli.catalog import open_results
    from robomill.cli.ls import list_artifacts

    list_artifacts(open_results(where), step, as_json=as_json)


@app.command()
def show(
    artifact: Annotated[str, typer.Argument(metavar="ID")],
    where: Where = "",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="In place of results/previews/ID.png.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show an artifact's spec, its lineage and a preview.

    ID is its id, a part of that, its path, or a tag.
    """
    from robomill.cli.catalog import open_results
    from robomill.cli.show import show_artifact

    show_artifact(open_results(where), artifact, out, as_json=as_json)


@app.command()
def why(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Say which steps `run` would run with these overrides, and why."""
    from robomill.cli.why import explain_command

    explain_command(overrides or [], as_json=as_json)


@app.command()
def diff(
    first: Annotated[str, typer.Argument(metavar="A")],
    second: Annotated[str, typer.Argument(metavar="B")],
    where: Where = "",
    as_json: AsJson = False,
) -> None:
    """Compare the keys and results of two artifacts or experiments.

    An artifact is named as for `show`, and a sweep's member as EXPERIMENT/KEY=VALUE.
    """
    from robomill.cli.catalog import open_results
    from robomill.cli.diff import print_diff

    print_diff(open_results(where), first, second, as_json=as_json)


@app.command()
def gc(
    where: Where = "",
    yes: Annotated[bool, typer.Option("--yes", help="Delete without asking.")] = False,
    trashed_weights: Annotated[
        bool, typer.Option("--trashed-weights", help="Also the trained weights in the trash.")
    ] = False,
    thin: Annotated[
        bool, typer.Option("--thin", help="Also the earlier checkpoints of finished runs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the files that nothing needs, and offer to delete them.

    Trained weights, their scores, and all that is in use are spared.
    """
    from robomill.cli.catalog import open_results
    from robomill.cli.gc import free_space

    results = open_results(where)
    free_space(results, yes=yes, trashed_weights=trashed_weights, thin=thin, as_json=as_json)


@app.command()
def rm(
    words: Annotated[list[str], typer.Argument(metavar="ID... [results=DIR]")],
    as_json: AsJson = False,
) -> None:
    """Move artifacts, runs or checkpoints to the trash. What was made from them stays.

    ID is an id, a part of that, a path, or a tag.
    """
    from robomill.cli.gc import remove_named

    remove_named(words, as_json=as_json)


@app.command()
def mend(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT")], where: Where = ""
) -> None:
    """Rebuild a checkpoint's damaged frozen weights.

    They are taken from those that its run began with. CHECKPOINT is an id or a path. The run's
    other checkpoints share them, and are mended too.
    """
    from robomill.cli.catalog import open_results
    from robomill.cli.gc import mend_named

    mend_named(open_results(where), checkpoint)


def main() -> None:
    """Runs the `robomill` command."""
    log_to("stderr")
    words = sys.argv[1:]
    # Flags after `--` are Snakemake's.
    has_flags = words[:1] in (["run"], ["eval"], ["doctor"]) and "--" in words
    cut = words.index("--") if has_flags else len(words)
    with exiting_on_errors():
        app(words[:cut], obj=words[cut + 1 :])
