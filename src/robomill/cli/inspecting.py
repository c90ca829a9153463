"""The commands that look at the results. Each imports what it needs when it is called."""

from typing import Annotated

import typer

from robomill.cli.options import AsJson, Where

app = typer.Typer()


@app.command()
def ls(where: Where = "", as_json: AsJson = False) -> None:
    """List the artifacts, with their state, size and the experiments that use them."""
    from robomill.cli.inspect import list_artifacts
    from robomill.cli.lookup import open_results

    list_artifacts(open_results(where), as_json=as_json)


@app.command()
def show(
    artifact: Annotated[str, typer.Argument(metavar="ID")],
    where: Where = "",
    as_json: AsJson = False,
) -> None:
    """Show an artifact's config, inputs and files. ID is its id, a part of that, or its path."""
    from robomill.cli.inspect import show_artifact
    from robomill.cli.lookup import open_results

    show_artifact(open_results(where), artifact, as_json=as_json)
