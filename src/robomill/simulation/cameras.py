"""Pairs a model's cameras with those of what it plays in."""

from robomill.errors import ConfigError, some, suggest


def match_cameras(
    own: list[str], offered: list[str], named: list[str] | None, section: str, place: str
) -> dict[str, str]:
    """As they are `named` in that section of the config, or else by name, or else in order."""
    if named is None:
        named = own if set(own) <= set(offered) else offered
        is_crossed = any(a != b and a in offered for a, b in zip(own, named, strict=False))
        if is_crossed or len(named) != len(own):
            raise ConfigError(
                f"The model sees {some(own)}, and {place} has {some(offered)}. "
                f"Name one of those for each of the model's, as {section}.cameras."
            )
    if len(named) != len(own):
        raise ConfigError(f"{section}.cameras={named}: name one for each of {some(own)}.")
    for name in named:
        if name not in offered:
            raise ConfigError(f"{section}.cameras: {place} has no {name}. {suggest(name, offered)}")
    return dict(zip(own, named, strict=True))
