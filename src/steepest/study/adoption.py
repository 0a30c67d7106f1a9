"""Lets a `Study` carry on from the runs that an earlier release was told, which are stored under other keys."""

from steepest.records import Outcome, Planned
from steepest.seeds import derive
from steepest.study.rounds import restore_settings
from steepest.study.setup import StudySetup
from steepest.study.storage.schema import IS_MIGRATED
from steepest.study.storage.store import Store


def earlier_runs(store: Store, setup: StudySetup) -> list[tuple[Planned, Outcome]]:
    """The finished runs that an earlier release stored for this study, if their optimizers are unchanged."""
    if not store.recall(setup.scope, IS_MIGRATED):
        return []
    scope, record, runs = store.shown()
    if scope != setup.scope or record.design["kind"] != ("grid" if setup.plan.is_grid else "budgeted"):
        return []
    before = {facts.name: (facts.factory, facts.fixed) for facts in record.contenders}
    now = {name: (each.facts.factory, each.facts.fixed) for name, each in setup.subject.entrants.items()}
    searches = {search.name: search for search in setup.searches if before.get(search.name) == now[search.name]}
    found = []
    for run in runs:
        if run.outcome is not None and (search := searches.get(run.optimizer)):
            settings = restore_settings(search, run.hyperparameters)
            seed = derive(record.seed, "tune" if run.stage == "tune" else "repeat", run.repeat)
            found.append((Planned(run.optimizer, settings, seed, run.stage, run.repeat, run.trial), run.outcome))
    return found
