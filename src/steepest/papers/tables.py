"""Sets our figures beside the published ones, for the report and the manual alike."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import fmean, stdev

from scipy.stats import spearmanr

from steepest.analysis.words import count, listing
from steepest.papers.claims import CLAIMS
from steepest.papers.measured import Measured, higher_is_better
from steepest.papers.protocols import PAPERS, Column, Paper, published
from steepest.report.blocks import MISSING, Cell, Table
from steepest.tasks.catalog import MODELS

Findings = Mapping[Column, Measured]


def _number(value: float | None, measure: str) -> str:
    if value is None:
        return MISSING
    if higher_is_better(measure):
        return f"{100 * value:.2f}"
    return f"{value:.1e}" if measure == "training loss" else f"{value:.4f}"


def _best(values: Mapping[str, float], measure: str) -> list[str]:
    best = (max if higher_is_better(measure) else min)(values.values(), default=None)
    return [name for name, value in values.items() if value == best]


def _our_best(measured: Measured, measure: str) -> list[str]:
    """Name our best by the repeats that the verdict uses, so that the table and the verdict name the same leader."""
    return _best({name: fmean(values) for name, values in measured.judged(measure).items()}, measure)


def _repeats(column: Column, measured: Measured) -> dict[str, int]:
    return {name: len(values) for name, values in measured.values[column.measures[0]].items()}


def _marked(title: str, measured: Measured) -> str:
    return f"{title} ({measured.odd_data})" if measured.odd_data else title


def _side_by_side(column: Column, measured: Measured) -> tuple[dict[str, float], dict[str, float]]:
    """Return the paper's figures and ours by the measure that ranks the column, for the optimizers that have both."""
    theirs, ours = published(column, column.measures[0]), measured.means(column.measures[0])
    shared = [name for name in theirs if name in ours]
    return {name: theirs[name] for name in shared}, {name: ours[name] for name in shared}


def rank_agreement(column: Column, measured: Measured) -> float | None:
    """Return Spearman's correlation of the paper's ranking and ours, or None if there is too little to rank."""
    theirs, ours = (list(side.values()) for side in _side_by_side(column, measured))
    if len(ours) < 3 or len(set(theirs)) == 1 or len(set(ours)) == 1:
        return None
    return float(spearmanr(theirs, ours).statistic)


def column_table(paper: Paper, column: Column, measured: Measured) -> Table:
    """List the paper's figures and ours for each optimizer of a column that was run."""
    names = [name for name in paper.optimizers if name in measured.values[column.measures[0]]]
    parts: dict[str, list[str | Cell]] = {"optimizer": list(names)}
    repeats = _repeats(column, measured)
    ours = "one run" if measured.repeats == 1 else f"the mean of {measured.repeats} repeats"
    bold = "The best of each column is in bold."
    if len(set(repeats.values())) > 1 or measured.failed:
        parts["repeats"] = [f"{repeats[name]}{' (then failed)' if name in measured.failed else ''}" for name in names]
        ours = "the mean of its own repeats"
        bold = "Bold marks the paper's best, and ours over the repeats that all the judged optimizers have."
    for measure in column.measures:
        label = f"{measure} (%)" if higher_is_better(measure) else measure
        for side, values in ("paper", published(column, measure)), ("ours", measured.means(measure)):
            if values:
                best = _best(values, measure) if side == "paper" else _our_best(measured, measure)
                parts[f"{label}, {side}"] = [Cell(_number(values.get(name), measure), name in best) for name in names]
        if measure == column.measures[0] and max(repeats.values()) > 1:
            spreads = {name: stdev(own) for name, own in measured.values[measure].items() if len(own) > 1}
            parts["s.d."] = [_number(spreads.get(name), measure) for name in names]
    caption = f"Each of our figures is {_marked(ours, measured)}. {bold}"
    if "best accuracy" in column.measures:
        caption += (
            " Best accuracy is the highest point of the test curve, and the other figures are from the end of training."
            " Our training loss is a mean over the last steps; the paper's is that of step 5,000."
        )
    return Table(list(parts), list(zip(*parts.values(), strict=True)), "l" + "r" * (len(parts) - 1), caption)


def agreement_table(findings: Findings, links: Mapping[Column, str] | None = None) -> Table:
    """List how well each column that was run agrees with the paper. `links` has the URLs of their reports."""
    rows: list[list[str | Cell]] = []
    for column, measured in findings.items():
        measure, agreement = column.measures[0], rank_agreement(column, measured)
        theirs, ours = _side_by_side(column, measured)
        gap = fmean(abs(ours[name] - theirs[name]) for name in ours) if ours else None
        verdict = measured.verdict(measure, measured.judged(measure))
        fewest, most = (end(_repeats(column, measured).values()) for end in (min, max))
        rows.append(
            [
                Cell(_marked(column.title, measured), link=(links or {}).get(column)),
                str(most) if most == fewest else f"{fewest} to {most}",
                MISSING if agreement is None else f"{agreement:z.2f}",
                _number(gap, measure),
                ", ".join(_best(published(column, measure), measure)),
                ", ".join(_our_best(measured, measure)),
                ", ".join(verdict.shortlist) if verdict else MISSING,
            ]
        )
    caption = (
        "Rank agreement is Spearman's correlation between the paper's order of the optimizers and ours: 1 is the same "
        "order. The mean gap is in points of accuracy, or in loss. The shortlist holds the best with 95% confidence, "
        "and needs three repeats. All go by the first measure in a column's own table."
    )
    if any(measured.odd_data for measured in findings.values()):
        caption += " Figures on partial or altered data are not comparable with the paper's."
    headings = ["column", "repeats", "rank agreement", "mean gap", "paper's best", "our best", "our shortlist"]
    return Table(headings, rows, "lrrrlll", caption)


def name_columns(columns: Sequence[Column]) -> str:
    """Name columns briefly, as in "CNN-1 and CNN-3 of Table 5; Table 6"."""
    parts = []
    for place in dict.fromkeys(column.place for column in columns):
        models = [MODELS[column.model] for column in columns if column.place == place]
        in_all = sum(column.place == place for paper in PAPERS.values() for column in paper.columns)
        parts.append(place if len(models) == in_all else f"{listing(models)} of {place}")
    return "; ".join(parts)


def claims_table(findings: Findings) -> Iterator[Table]:
    """List each claim's findings, with the columns that gave each. There is no table if no column bears on a claim."""
    alike = defaultdict(list)
    for claim in CLAIMS:
        for column in claim.columns:
            if column in findings and (finding := claim.finding(findings[column])):
                alike[claim.text, finding, findings[column].odd_data].append(column)
    rows = [
        [text, _marked(name_columns(columns), findings[columns[0]]), finding]
        for (text, finding, _), columns in alike.items()
    ]
    caption = (
        "A claim holds if every gap that it implies is shown by simultaneous 95% intervals over paired repeats, and is "
        "contradicted if one is shown to go the other way. Each column is tested by itself."
    )
    if rows:
        yield Table(["claim", "columns", "finding"], rows, "lll", caption)


def cells_run(findings: Findings) -> int:
    """Count the cells that have a figure of ours."""
    return sum(len(measured.values[column.measures[0]]) for column, measured in findings.items())


def _absent(paper: Paper, column: Column, tried: Collection[str]) -> Iterator[str]:
    if not tried:
        yield MODELS[column.model]
    elif names := [name for name in paper.optimizers if name not in tried]:
        yield f"{MODELS[column.model]} ({', '.join(names)})"


def not_run(paper: Paper, findings: Findings, failed: Mapping[Column, Collection[str]] | None = None) -> str:
    """Write a sentence that names every cell that has no figure of ours, and has not failed."""
    tried = {column: set((failed or {}).get(column, ())) for column in paper.columns}
    for column, measured in findings.items():
        tried[column].update(measured.values[column.measures[0]])
    parts = []
    for place in dict.fromkeys(column.place for column in paper.columns):
        columns = [column for column in paper.columns if column.place == place]
        if not any(tried[column] for column in columns):
            parts.append(place)
        elif absent := [model for column in columns for model in _absent(paper, column, tried[column])]:
            parts.append(f"{listing(absent)} of {place}")
    cells = len(paper.columns) * len(paper.optimizers) - sum(map(len, tried.values()))
    return f"Not run ({count(cells, 'cell')}): {'; '.join(parts)}." if parts else "Every cell has been run."
