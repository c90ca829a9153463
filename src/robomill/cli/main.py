"""The `robomill` command."""

import sys
from typing import Annotated

import typer

from robomill.errors import exiting_on_errors

app = typer.Typer(
    help="From raw robot recordings to a trained, evaluated world model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Where = Annotated[str, typer.Argument(metavar="[results=DIR]", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def run(
    context: typer.Context,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
) -> None:
    """Run an experiment's DAG, on all cores. What follows `--` goes to Snakemake.

    For example: robomill run experiment=demo dataset.source=my_data train.lr=1e-3 -- -n
    """
    from robomill.cli.run import run_experiment

    run_experiment(overrides or [], context.obj)


@app.command()
def check(
    source: Annotated[str, typer.Argument(metavar="SOURCE")],
    as_json: AsJson = False,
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
) -> None:
    """Audit a dataset as staging does: read every row and decode every frame.

    Exits with 0 if there are no errors, 1 if there are, and 2 if SOURCE cannot be opened.
    """
    from robomill.cli.check import Choice, check_source

    choice = Choice(format_name, episodes, cameras, action, state)
    raise typer.Exit(check_source(source, choice, as_json=as_json))


@app.command()
def ls(where: Where = "", as_json: AsJson = False) -> None:
    """List the artifacts, with their state, size and the experiments that use them."""
    from robomill.cli.inspect import list_artifacts, open_results

    list_artifacts(open_results(where), as_json=as_json)


@app.command()
def show(
    artifact: Annotated[str, typer.Argument(metavar="ID")],
    where: Where = "",
    as_json: AsJson = False,
) -> None:
    """Show an artifact's config, inputs and files. ID is its id, a part of that, or its path."""
    from robomill.cli.inspect import open_results, show_artifact

    show_artifact(open_results(where), artifact, as_json=as_json)


def main() -> None:
    words = sys.argv[1:]
    cut = words.index("--") if words[:1] == ["run"] and "--" in words else len(words)
    with exiting_on_errors():
        app(words[:cut], obj=words[cut + 1 :])
