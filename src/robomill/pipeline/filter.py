"""Checks the `filter` keys against the sources, and turns them into the job's rules."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from robomill.config.compose import Composed
from robomill.config.data import DATASET, Where, accepted, canonical
from robomill.config.filter import FilterRules
from robomill.data.finding_codes import OF_EPISODES, OF_SOURCES
from robomill.data.io.limits import MOST_METADATA_BYTES
from robomill.data.io.text_files import (
    SEPARATOR_LINE,
    json_lines,
    plain_title,
    read_text,
    table_lines,
    wrong_line,
)
from robomill.pipeline.source import Source, require_episodes
from robomill.utils.errors import ConfigError, EpisodeError, format_list, suggest

# pandas writes 3.0 in a column with blanks. 3.000 is refused: it may mean three thousand.
ID = re.compile(r"([0-9]{1,19})(?:\.0)?|episode[_-]?([0-9]{1,19})(?:\.[a-z][a-z0-9]*)?", re.I)
TITLES = [re.compile(r"(episode|ep)s?(_?(ids?|index|indices|idx|number|no))?"), re.compile("ids?")]
"""Patterns for the title of the id column. The first that matches a header wins."""
LONE_TITLE = re.compile(r"[a-z_]*(episode|include|exclude|index|(?<![a-z])id)[a-z_]*")
WORD = re.compile(r"""(["'])(.*?)\1|([^,; \t]+)""")
# Not comments: a lone # (the title of row numbers), and spreadsheet errors like #N/A or #REF!.
COMMENT = re.compile("#(?![,;\t]|N/A|[A-Z/0]+[!?]).*")

Words = list[tuple[int, str]]
"""Words from a file, each with its line number."""


class KnownAttributes:
    """Checks config keys that select by episode attribute against the sources' attributes."""

    def __init__(self, composed: Composed, sources: Mapping[str, Source], notes: list[str]) -> None:
        self.names = {name for source in sources.values() for name in source.listing.attributes}
        self._composed = composed
        self._notes = notes
        self._datasets = list(sources) if len(sources) > 1 else []
        if self._datasets:
            if DATASET in self.names:
                notes.append(f"With dataset.others, a source's own `{DATASET}` is not used.")
            self.names.add(DATASET)

    def holds(self, key: str, name: str) -> bool:
        """Returns whether the attribute `name` exists. If not, raises unless a trial ignores it."""
        if name in self.names:
            return True
        lack = f"{key}: the episodes have no attribute {name}"
        if not self._composed.may_lapse(key):
            hint = suggest(name, sorted(self.names)) if self.names else "They have none at all."
            raise ConfigError(f"{lack}. {hint}")
        self._notes.append(f"{lack}, so this trial goes without it.")
        return False

    def where(self, key: str, where: Where) -> Where:
        """Checks the conditions, and returns those whose attributes exist."""
        for name in accepted(where.get(DATASET, [])) if self._datasets else []:
            if name not in map(canonical, self._datasets):
                raise ConfigError(f"{key}.{DATASET}={name}. {suggest(name, self._datasets)}")
        return {name: wanted for name, wanted in where.items() if self.holds(f"{key}.{name}", name)}


def filter_rules(
    composed: Composed, sources: Collection[Source], attributes: KnownAttributes, notes: list[str]
) -> FilterRules:
    """Checks the `filter` keys against the sources, and returns the filter job's rules."""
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
    configs = composed.experiment.dataset.sources
    for (name, own), source in zip(configs.items(), sources, strict=True):
        for attribute in own.where.keys() - source.listing.attributes:
            raise ConfigError(
                f"{source.key}.where: its episodes have no attribute {attribute}. "
                + suggest(attribute, source.listing.attributes)
            )
        if own.where:
            rules.setdefault("source_where", {})[name] = own.where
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


def listed_episodes(key: str, value: list[int] | str, known: Collection[int]) -> list[int]:
    """Returns the ids in a list or a file, sorted and unique so that order changes no id."""
    if isinstance(value, str):
        key, value = f"{key}={value}", _read_ids(key, value)
    require_episodes(known, key, value)
    return value


def _read_ids(key: str, name: str) -> list[int]:
    path = Path(name).expanduser().absolute()
    try:
        path.open("rb").close()
        words = _words(path, read_text(path, MOST_METADATA_BYTES))
        return sorted({_id(path, number, word) for number, word in words})
    except OSError as error:
        raise ConfigError(
            f"{key}={name}: {path} cannot be read: {error.strerror}. "
            f"Name a file of ids, or give them as {key}=[3,7]."
        ) from None
    except EpisodeError as error:
        raise ConfigError(f"{key}: {error}") from None


def _words(path: Path, text: str) -> Words:
    if text.lstrip().startswith("{"):
        records = json_lines(path, text).items()
        return [(n, str([*record.values()][_id_column(path, n, record)])) for n, record in records]
    plain = COMMENT.sub("", SEPARATOR_LINE.sub("", text))
    if as_list := re.fullmatch(r"(\s*)\[(.*)\]\s*", plain, re.DOTALL):
        plain = as_list[1] + as_list[2]
    lines = {n: line.strip() for n, line in enumerate(plain.split("\n"), start=1) if line.strip()}
    words = [(n, word) for n, line in lines.items() for word in _split(line)]
    if words and not as_list:
        if not ID.fullmatch(words[0][1]) and (column := _titled_words(path, text)) is not None:
            return column
        _require_no_table(path, lines)
    return words


def _split(line: str) -> list[str]:
    return [word for _, quoted, bare in WORD.findall(line) if (word := quoted.strip() or bare)]


def _titled_words(path: Path, text: str) -> Words | None:
    """Returns the column of ids, if the first line is a header."""
    header, *rows = table_lines(path, re.sub(f"(?m)^ *{COMMENT.pattern}", "", text))
    titles = [plain_title(COMMENT.sub("", cell).strip()) for cell in header.cells]
    if not any(pattern.fullmatch(title) for pattern in [*TITLES, LONE_TITLE] for title in titles):
        return None
    place, words = _id_column(path, header.number, titles), []
    for row in rows:
        if len(row.cells) > len(titles):
            fault = f"it has {len(row.cells)} cells for {len(titles)} title(s). Give one id a row"
            raise wrong_line(path, row.number, fault)
        words.append((row.number, COMMENT.sub("", "".join(row.cells[place : place + 1])).strip()))
    return words


def _id_column(path: Path, number: int, names: Iterable[str]) -> int:
    titles = list(map(plain_title, names))
    for pattern in [*TITLES, *[LONE_TITLE] * (len(list(filter(None, titles))) == 1)]:
        places = [place for place, title in enumerate(titles) if pattern.fullmatch(title)]
        if len(places) == 1:
            return places[0]
        if places:
            break
    fault = (
        f"it is unclear which of {format_list(titles)} holds the ids. Title only that one episode"
    )
    raise wrong_line(path, number, fault)


def _require_no_table(path: Path, lines: dict[int, str]) -> None:
    """Refuses a table without a header, whose other columns would be mistaken for ids."""
    rows = [line for line in lines.values() if _split(line)]
    counts = {len(_split(line)) for line in rows[rows[0] == ",0" :]}  # pandas' default header
    is_typed = any(", " in line or not re.search("[,;\t]", line) for line in rows)
    if len(rows) > 1 and len(counts) == 1 and counts != {1} and not is_typed:
        fault = "this is a table with no header. Title the ids' column episode, or give one a line"
        raise wrong_line(path, min(lines), fault)


def _id(path: Path, number: int, word: str) -> int:
    if match := ID.fullmatch(word):
        return int(match[1] or match[2])
    raise wrong_line(
        path,
        number,
        f"{word!r:.80} is no episode id. Write whole numbers with commas or spaces between and # "
        "before a comment, or a table with a column titled episode",
    )
