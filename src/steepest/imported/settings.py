"""Which columns were chosen before a run, and which were only measured or noted."""

from collections.abc import Mapping, Sequence
from typing import Any

from steepest.imported.headings import is_rate, role
from steepest.imported.sheet import Sheet

Values = Sequence[Any]


def find_settings(
    sheet: Sheet, columns: Mapping[str, Values], optimizers: Values, seeds: Values
) -> tuple[list[str], list[str]]:
    """Of `columns`, the settings, and those that vary but were passed over on the evidence of their values alone.

    Names decide where they can. Otherwise a setting shows itself by telling apart runs of the same optimizer and
    seed, with values that come again on other seeds, which a measurement's do not.
    """
    rows = len(optimizers)
    varying = [name for name, values in columns.items() if len(set(values)) > 1 or is_rate(name)]
    for name in varying:
        if role(name) == "problem" and len(kinds := list(dict.fromkeys(filter(None, columns[name])))) > 1:
            raise sheet.error(
                columns[name].index(kinds[1]),
                f"has {kinds[1]!r} for {name}, and earlier runs have {kinds[0]!r}. Judge one at a time with "
                f'--where "{name}={kinds[0]}", or name it with --setting if the best of them should count.',
            )
    settings = [name for name in varying if role(name) == "setting"]
    groups = _numbered(optimizers, *(columns[name] for name in settings))
    known_seeds = [seed for seed in seeds if seed is not None]
    seeds_recur = len(set(known_seeds)) < len(known_seeds)

    def told_apart(name: str) -> int:
        """How many runs of the same optimizer, settings and seed this column would separate."""
        return len(set(zip(groups, seeds, columns[name], strict=True))) - len(set(zip(groups, seeds, strict=True)))

    passed_over = []
    for name in sorted((name for name in varying if role(name) in ("unknown", "unsure")), key=role):
        finer = _numbered(groups, columns[name])
        if max(finer) == max(groups):
            continue
        recurs, separates = 2 * (max(finer) + 1) <= rows, seeds_recur and told_apart(name) >= rows / 4
        if role(name) == "unsure":
            is_setting = recurs and separates
        elif seeds_recur:
            is_setting = (recurs and told_apart(name) > 1) or (separates and 2 * len(set(columns[name])) <= rows)
        else:
            is_setting = recurs
        if is_setting:
            settings.append(name)
            groups = finer
        elif role(name) == "unknown":
            passed_over.append(name)
    # A random search over a name that we do not know looks just like a measurement.
    for name in passed_over:
        is_unclear = told_apart(name) >= rows / 4 if seeds_recur else max(groups) + 1 == len(set(optimizers))
        numbers = (row for row, value in enumerate(columns[name]) if isinstance(value, int | float))
        if is_unclear and (row := next(numbers, None)) is not None:
            raise sheet.error(
                row,
                f"has {columns[name][row]!r} for {name}, which may be a setting or a measurement. "
                "Name each setting with --setting, or pass --setting none.",
            )
    return settings, passed_over


def _numbered(*columns: Values) -> list[int]:
    """A number from 0 for each row, the same for rows that are equal in these columns."""
    numbers: dict[tuple[Any, ...], int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in zip(*columns, strict=True)]
