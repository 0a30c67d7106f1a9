"""When a failed run is tried again. A crash says nothing about a setting, so only a failure that repeats counts."""

import logging
from collections.abc import Mapping, Sequence

from steepest.records import Outcome

logger = logging.getLogger(__name__)

ATTEMPTS = 3
ATTEMPTS_IF_FLAKY = 6  # This holds once a failure has gone away, which shows that runs can fail by chance here.
MOST_ATTEMPTS = 20  # This counts over all calls, so a program that opens its study anew for each run comes to an end.


class Retries:
    """The rule for one call. `stored` holds the earlier calls' outcomes, by their runs' keys."""

    def __init__(self, stored: Mapping[str, Sequence[Outcome]]) -> None:
        self.is_flaky = any(_has_recovered(outcome) for outcomes in stored.values() for outcome in outcomes)
        self.last_chances: set[str] = set()  # The keys of runs that an earlier call gave up on, until they are tried.
        self._tried: set[str] = set()

    def has_ended(self, outcome: Outcome) -> bool:
        """Tell whether the design may see this outcome."""
        return outcome.status != "failed" or outcome.attempts >= (ATTEMPTS_IF_FLAKY if self.is_flaky else ATTEMPTS)

    def select_due(self, outcomes: Mapping[str, Outcome | None]) -> list[str]:
        """Return the keys of the runs to train: those that have not ended, and once in each call those that failed."""
        unended = {key for key, outcome in outcomes.items() if outcome is None or not self.has_ended(outcome)}
        failed = {key for key, o in outcomes.items() if o and o.status == "failed" and o.attempts < MOST_ATTEMPTS}
        self.last_chances = failed - unended - self._tried
        return [key for key in outcomes if key in unended or key in self.last_chances]

    def note(self, key: str, outcome: Outcome) -> None:
        """Take note of an attempt."""
        self._tried.add(key)
        self.last_chances.discard(key)
        if _has_recovered(outcome) and not self.is_flaky:
            self.is_flaky = True
            logger.info("A failure went away, so a run now gets %d attempts.", ATTEMPTS_IF_FLAKY)


def _has_recovered(outcome: Outcome) -> bool:
    return outcome.status != "failed" and outcome.attempts > 1
