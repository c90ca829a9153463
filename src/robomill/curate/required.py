"""Chooses episodes by the styles of their annotations."""

from collections.abc import Iterator, Sequence

from robomill.errors import ConfigError, some
from robomill.sources.annotations import UNREAD_ANNOTATIONS
from robomill.store.annotations import Annotations
from robomill.store.staged import Staged


def lacking_styles(staged: Staged, styles: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The usable episodes that lack one of the styles, and why. Each style must occur."""
    found = Annotations(staged).episodes_by_style()
    unread = {e: own.message for e, own in staged.findings() if own.code == UNREAD_ANNOTATIONS}
    if absent := [style for style in styles if style not in found]:
        complaint = (
            f"filter.require asks for {some(absent)}, which none of the {len(staged.places)} "
            f"readable episodes has. The styles that they have: {some(sorted(found), 24)}."
        )
        causes = [f"  episode {episode}: {cause}" for episode, cause in unread.items()]
        raise ConfigError("\n".join([complaint, *causes[:8]]))
    for style in styles:
        reason = f"no {style} annotation, which filter.require asks for"
        for episode in staged.places.keys() - found[style]:
            yield episode, f"{reason}: {unread[episode]}" if episode in unread else reason
