"""Draws the README's picture of the DAG, with graphviz: python tests/support/dag.py"""

import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

CHECKOUT = Path(__file__).parents[2]
PICTURE = CHECKOUT / "docs/images/dag.svg"
STYLE = """
    rankdir=LR; bgcolor=white; nodesep=0.15; ranksep=0.22; pad=0.1
    node [shape=box, style="rounded,filled", fillcolor="#eef2f6", color="#8895a3", height=0.36,
          width=0, fontname=Helvetica, fontsize=13]
    edge [color="#66727f", arrowsize=0.6]
    train [fillcolor="#ffe2b0"]
"""


def planned_edges():
    """Those of the demo's `snakemake --rulegraph`, less `all` and any that a longer way implies."""
    snakemake = [Path(sys.executable).with_name("snakemake"), "--snakefile", CHECKOUT / "Snakefile"]
    with TemporaryDirectory() as folder:
        graph = subprocess.check_output([*snakemake, "--rulegraph"], cwd=folder, text=True)
    rules = dict(re.findall(r'(\d+)\[label = "(\w+)"', graph))
    edges = {(rules[a], rules[b]) for a, b in re.findall(r"(\d+) -> (\d+)", graph)}
    edges = {(a, b) for a, b in edges if b not in (a, "all")}

    def later(rule):
        after = {b for a, b in edges if a == rule}
        return after.union(*map(later, after))

    return {(a, b) for a, b in edges if not any(b in later(between) for between in later(a))}


def drawn_edges():
    return set(re.findall(r"<title>(\w+)&#45;&gt;(\w+)</title>", PICTURE.read_text()))


if __name__ == "__main__":
    lines = "\n".join(f"{a} -> {b}" for a, b in sorted(planned_edges()))
    program = f"digraph robomill {{ {STYLE} {lines} }}"
    subprocess.run(["dot", "-Tsvg", "-o", PICTURE], input=program, text=True, check=True)
