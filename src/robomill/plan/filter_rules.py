"""Checks the `filter` keys against the sources, and puts them as the job takes them."""

from collections.abc import Collection
from dataclasses import asdict

from robomill.config.filter import FilterRules
from robomill.errors import ConfigError, suggest
from robomill.plan.attributes import KnownAttributes
from robomill.plan.compose import Composed
from robomill.plan.id_lists import listed_episodes
from robomill.plan.source import Source
from robomill.sources.remedies import OF_EPISODES, OF_SOURCES


def filter_rules(
    composed: Composed, sources: Collection[Source], attributes: KnownAttributes, notes: list[str]
) -> FilterRules:
    config = composed.experiment.filter
    _require_codes(config.drop)
    known = {source.first_id + episode for source in sources for episode in source.listing.entries}
    rules = asdict(config)
    rules["exclude"] = listed_episodes("filter.exclude", config.exclude, known)
    if config.include is not None:
        rules["include"] = listed_episodes("filter.include", config.include, known)
        if not rules["include"]:
            raise ConfigError(
                f"filter.include={config.include} lists no episode. "
                "To keep all, set filter.include=null."
            )
    rules["where"] = attributes.where("filter.where", config.where)
    if config.balance and not attributes.holds("filter.balance", config.balance):
        rules["balance"] = None
    if config.require and not any(source.listing.annotated for source in sources):
        lack = f"filter.require=[{','.join(config.require)}]: the episodes have no annotations"
        if not composed.may_lapse("filter.require"):
            raise ConfigError(f"{lack}. Use a dataset that has some, or set filter.require=[].")
        notes.append(f"{lack}, so this trial goes without it.")
        rules["require"] = []
    return FilterRules(**rules)


def _require_codes(codes: list[str]) -> None:
    for code in sorted(set(codes) - OF_EPISODES.keys()):
        if code in OF_SOURCES:
            raise ConfigError(f"filter.drop: {code} is found of a source, not of its episodes.")
        raise ConfigError(
            f"filter.drop: no finding has the code {code}. {suggest(code, OF_EPISODES)}"
        )
