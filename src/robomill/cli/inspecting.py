"""The commands that look at the results. Each imports what it needs when it is called."""

from pathlib import Path
from typing import Annotated

import typer

from robomill.cli.options import AsJson, Overrides, Where

app = typer.Typer()


@app.command()
def ls(
    where: Where = "",
    step: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this step, with a line for each shard.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the artifacts, with their state, size, age and users."""
    from robomill.cli.inspection.listing import list_artifacts
    from robomill.cli.lookup import open_results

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

    ID is its id, a part of that, or its path.
    """
    from robomill.cli.inspection.show import show_artifact
    from robomill.cli.lookup import open_results

    show_artifact(open_results(where), artifact, out, as_json=as_json)


@app.command()
def why(overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Say which steps `run` would run with these words, and why."""
    from robomill.cli.inspection.why import explain_command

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
    from robomill.cli.inspection.diff import print_diff
    from robomill.cli.lookup import open_results

    print_diff(open_results(where), first, second, as_json=as_json)
