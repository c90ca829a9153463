"""The manual's code blocks, and a reader who follows a page from top to bottom."""

import re
import shlex
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from support.project import CHECKOUT, PROGRAMS, Project

PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted(CHECKOUT.glob("docs/**/*.md"))]
FENCED = re.compile(r"(?:`([\w./]+)`:\n\n)?^( *)```(\w*)\n(.*?)^\2```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: str
    language: str
    text: str
    file: str | None
    """Where the reader is to save it, if the text before it ends with `FILE`: and an empty line."""

    @property
    def commands(self):
        """The words of each. Other blocks than `sh` show output, at times with its command."""
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language != "sh":
            typed = r"\$ .*|(robomill|snakemake) .*"
            lines = [line.removeprefix("$ ") for line in lines if re.fullmatch(typed, line)]
        parts = [part for line in lines for part in line.split(" && ")]
        return [words for part in parts if (words := shlex.split(part, comments=True))]


def blocks_of(page: Path):
    text = page.read_text()
    found = FENCED.findall(text)
    assert 2 * len(found) == len(re.findall(r"^[ >]*(```|~~~)", text, re.MULTILINE)), page
    return [Block(page.name, kind, textwrap.dedent(code), file) for file, _, kind, code in found]


class Follower:
    """Saves a page's files, and runs its commands and its Python, in order."""

    def __init__(self, folder, smaller=(), spared=lambda words: False):
        """`smaller` are overrides for each command that plans. The page's own win over them.

        `folder / "data"` stands for the page's /path/to/dataset and /path/to/other_dataset.
        """
        self._data = str(folder / "data")
        self.folder = folder
        self.outcomes = {}
        """By the command, as the page has it."""
        self._smaller, self._spared = list(smaller), spared

    def follow(self, page):
        """Gives what the Python printed. Each block runs after those before it, again."""
        program, printed = "", ""
        for block in blocks_of(CHECKOUT / page):
            block = replace(block, text=re.sub(r"/path/to/\w*dataset", self._data, block.text))
            if block.file:
                self.save(block)
            elif block.language == "python":
                program += block.text
                printed = self.call([sys.executable, "-c", program]).stdout
            for words in block.commands:
                if words[0] == "cd":
                    self.folder /= words[1]
                elif not self._spared(words):
                    self.outcomes[shlex.join(words)] = self.call(self._made_small(words))
        return printed

    def save(self, block):
        path = self.folder / block.file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block.text)

    def call(self, words):
        program = PROGRAMS / words[0] if words[0] in ("robomill", "snakemake") else words[0]
        return Project(self.folder).call([str(program), *words[1:]])

    def _made_small(self, words):
        if words[:2] in (["robomill", "run"], ["robomill", "plan"], ["robomill", "why"]):
            return [*words[:2], *self._smaller, *words[2:]]
        first = f"overrides={shlex.join(self._smaller)} "
        return [re.sub("^overrides=", first, word) for word in words]
