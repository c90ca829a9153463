"""The commands that remove results. Each imports what it needs when it is called."""

from typing import Annotated

import typer

from robomill.cli.options import AsJson, Where

app = typer.Typer()


@app.command()
def gc(
    where: Where = "",
    yes: Annotated[bool, typer.Option("--yes", help="Delete without asking.")] = False,
    trashed_weights: Annotated[
        bool, typer.Option("--trashed-weights", help="Also the trained weights in the trash.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what nothing needs, then ask whether to delete it.

    Trained weights, their scores, and all that is in use are spared.
    """
    from robomill.cli.lookup import open_results
    from robomill.cli.tend import free_space

    free_space(open_results(where), yes=yes, trashed_weights=trashed_weights, as_json=as_json)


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
