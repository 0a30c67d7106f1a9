"""The settings in which a study's contenders were not alike."""

from collections.abc import Sequence
from typing import Any

from steepest.records import ContenderFacts

TUNED = "tuned"


def differences(contenders: Sequence[ContenderFacts]) -> dict[str, list[tuple[Any, list[str]]]]:
    """For each such setting, its values and who had them, the commonest first.

    A setting that an optimizer does not have is no difference, unless it was given or tuned for another. The settings
    of runs that were made elsewhere, which have no factory, are not known.
    """
    contenders = [facts for facts in contenders if facts.factory]
    settings = {
        facts.name: {"schedule": facts.schedule} | facts.defaults | facts.fixed | dict.fromkeys(facts.space, TUNED)
        for facts in contenders
    }
    for facts in contenders:
        if settings[facts.name].get("weight_decay"):
            settings[facts.name]["decay on"] = facts.parameters
    chosen = {key for facts in contenders for key in (*facts.fixed, *facts.space)}
    found = {}
    for key in dict.fromkeys(key for each in settings.values() for key in each):
        groups: dict[str, tuple[Any, list[str]]] = {}
        for name, each in settings.items():
            if key in each:
                groups.setdefault(repr(each[key] or 0), (each[key], []))[1].append(name)
        value, names = next(iter(groups.values()))
        if len(groups) > 1 or (value and key in chosen and len(names) < len(settings)):
            found[key] = sorted(groups.values(), key=lambda group: -len(group[1]))
    return found
