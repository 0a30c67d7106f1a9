"""Bring the figures in papers.md up to date: `python docs/refresh_papers.py [STUDY_FOLDER]...`

Each column of the folders updates its entry in papers.json, and the page's results are redrawn from that.
"""

import json
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path

from steepest import SteepestError, load, papers
from steepest.files import write_atomically
from steepest.papers import tables
from steepest.papers.measured import Measured
from steepest.papers.protocols import SOYDANER
from steepest.papers.reproduction import Reproduction
from steepest.report.blocks import Table
from steepest.report.markup import to_markdown
from steepest.tasks.catalog import DATA_SETS, MODELS

PAGE, FIGURES = Path(__file__).with_name("papers.md"), Path(__file__).with_name("papers.json")
RESULTS = re.compile(r"(?<=<!-- results: written by refresh_papers.py -->\n).*(?=<!-- end of results -->)", re.DOTALL)
LEGEND = "Our figures are means over the repeats. The best of each column is in bold."


def paper_results(paper, figures):
    """The captions that a report puts under every table are given once."""
    findings = {column: Measured(**figures[column.name]) for column in paper.columns if column.name in figures}
    yield f"## Results for {paper.name}\n"
    yield tables.not_run(paper, findings) + "\n"
    if findings:
        for table in tables.agreement_table(findings), *tables.claims_table(findings):
            yield markdown(table, table.caption if paper is SOYDANER else "")
        yield markdown(machines(findings), LEGEND if paper is SOYDANER else "")
    for place in dict.fromkeys(column.place for column in findings):
        columns = {column: measured for column, measured in findings.items() if column.place == place}
        parts = {column: tables.column_table(paper, column, measured) for column, measured in columns.items()}
        if all(len(part.columns) == 3 and len(part.rows) == len(paper.optimizers) for part in parts.values()):
            yield f"### {place}: test loss on {DATA_SETS[next(iter(columns)).data_set]}\n"
            notes = (f"{column.title}: {note}" for column, measured in columns.items() for note in measured.notes)
            yield markdown(side_by_side(parts), " ".join(notes))
            continue
        for column, part in parts.items():
            yield f"### {column.title}\n"
            yield markdown(part, " ".join(columns[column].notes))


def side_by_side(parts):
    """Join the tables of columns that each have one figure of the paper's and one of ours."""
    headings = [heading for column in parts for heading in (f"{MODELS[column.model]}, paper", "ours")]
    lines = zip(*(part.rows for part in parts.values()), strict=True)
    rows = [[line[0][0], *(cell for row in line for cell in row[1:])] for line in lines]
    return Table(["optimizer", *headings], rows, "l" + "r" * len(headings))


def markdown(table, caption):
    return to_markdown(replace(table, caption=caption)).rstrip() + "\n"


def machines(findings):
    columns = {}
    for column, measured in findings.items():
        setting = "; ".join(f"{name}: {value}" for name, value in measured.environment.items())
        columns.setdefault(setting, []).append(column)
    rows = [[setting, tables.name_columns(alike)] for setting, alike in columns.items()]
    return Table(["measured with", "columns"], rows, "ll")


def refreshed(page, figures):
    results = "\n".join(part for paper in papers.PAPERS.values() for part in paper_results(paper, figures))
    return RESULTS.sub(lambda _: f"\n{results}\n", page)


def merged(old, new):
    """Parts of a column are joined if they were measured alike. If not, the new one must have every cell."""
    if old is None:
        return new
    if all(old[key] == new[key] for key in ("repeats", "sequential", "test_examples", "environment")):
        return new | {"values": {name: old["values"].get(name, {}) | cells for name, cells in new["values"].items()}}
    return old if any(cells.keys() - new["values"][name].keys() for name, cells in old["values"].items()) else new


def main(folders):
    figures = json.loads(FIGURES.read_text("utf-8"))
    for folder in folders:
        if not isinstance(reproduction := load(folder), Reproduction):
            raise SteepestError(f"{folder} was not made by `steepest reproduce`.")
        for column, measured in reproduction.findings.items():
            old = figures.get(column.name)
            figures[column.name] = merged(old, asdict(measured))
            if figures[column.name] is old:
                print(f"{column.name} is left as it is: {folder} has only some of its cells, measured differently.")
    columns = (f"\n {json.dumps(name)}: {json.dumps(figures[name])}" for name in sorted(figures))
    write_atomically(FIGURES, "{" + ",".join(columns) + "\n}\n")
    write_atomically(PAGE, refreshed(PAGE.read_text("utf-8"), figures))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except SteepestError as error:
        sys.exit(str(error))
