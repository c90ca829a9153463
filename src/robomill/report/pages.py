"""Renders a page: one file, which needs no network and can be copied alone."""

import base64
import io
import mimetypes
import re
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure
from PIL import Image

from robomill.evaluation.labels import MAKERS, cautions, metric, shortfalls
from robomill.report.scores import TOO_FEW, best_of
from robomill.report.suites import suite_tables
from robomill.utils.credentials import without_credentials

PAGE = "index.html"
CONTENTS = '<nav aria-label="Contents"></nav>'
"""A template's place for its table of contents, which `render` fills."""


def render(template: str, **facts: Any) -> str:
    """Returns the HTML of a template, without credentials. An undefined variable is an error."""
    pages = Environment(
        loader=PackageLoader("robomill.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_forwardable,
    )
    pages.globals |= {"makers": MAKERS, "metric": metric, "best_of": best_of, "too_few": TOO_FEW}
    pages.globals |= {"cautions": cautions, "shortfalls": shortfalls, "suite_tables": suite_tables}
    pages.globals |= {"file_url": file_url, "figure_url": figure_url, "frame_size": frame_size}
    pages.filters["without_credentials"] = without_credentials
    return _with_contents(pages.get_template(template).render(facts))


def _forwardable(value: object) -> object:
    """Hides credentials in each text that a template prints. Markup has been through here."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return without_credentials(str(value)) if is_text else value


def _with_contents(page: str) -> str:
    """Links each <h2> from `CONTENTS`. Users' text is escaped by now, so it cannot hold a tag."""
    if CONTENTS not in page:
        return page
    titles: dict[str, str] = {}

    def anchored(heading: re.Match[str]) -> str:
        anchor = "-".join(re.findall("[a-z0-9]+", heading[1].lower()))
        while anchor in titles:
            anchor += "-"
        titles[anchor] = heading[1]
        return f'<h2 id="{anchor}">{heading[1]}</h2>'

    page = re.sub("<h2>([^<]*)</h2>", anchored, page)
    links = "".join(f'<a href="#{anchor}">{title}</a>\n' for anchor, title in titles.items())
    return page.replace(CONTENTS, CONTENTS.replace("><", f">\n{links}<"))


def write_page(folder: Path, template: str, **facts: Any) -> None:
    """Renders a template to index.html. A path that is not UTF-8 shows with escapes."""
    page = render(template, **facts)
    (folder / PAGE).write_text(page, encoding="utf-8", errors="backslashreplace")


def frame_size(path: Path) -> tuple[int, int]:
    """Returns the width and height of an image or a video, in pixels."""
    if path.suffix == ".png":
        with Image.open(path) as image:
            return image.size
    import av  # here, since a page without videos needs no FFmpeg

    with av.open(path) as container:
        stream = container.streams.video[0]
        return stream.width, stream.height


def file_url(path: Path) -> str:
    """Returns a file's content as a data URL, typed by its suffix."""
    return data_url(path.read_bytes(), mimetypes.types_map[path.suffix])


def figure_url(figure: Figure) -> str:
    """Returns a figure as an SVG data URL, without a date or random ids in it."""
    picture = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "robomill"}):
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return data_url(picture.getvalue(), "image/svg+xml")


def data_url(content: bytes, media_type: str) -> str:
    """Returns `content` as a base64 data URL, which a template prints as it is."""
    return Markup(f"data:{media_type};base64,{base64.b64encode(content).decode()}")
