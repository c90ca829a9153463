"""Arguments that several commands take."""

from typing import Annotated

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE")]
Where = Annotated[str, typer.Argument(metavar="results=DIR", show_default=False)]
