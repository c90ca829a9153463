"""The commands that remove results. Each imports what it needs when it is called."""

from typing import Annotated

import typer

from robomill.cli.options import AsJson

app = typer.Typer()


@app.command()
def rm(
    words: Annotated[list[str], typer.Argument(metavar="ID... [results=DIR]")],
    as_json: AsJson = False,
) -> None:
    """Move artifacts, runs or checkpoints to the trash. What was made from them stays.

    ID is an id, a part of that, or a path.
    """
    from robomill.cli.tend import remove_named

    remove_named(words, as_json=as_json)
