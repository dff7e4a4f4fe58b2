"""A measurement that is taken at several visits. One of them is the outcome."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from trialweave_protocol.outcomes.continuous import Continuous
from trialweave_protocol.sections import spelt, suggest

if TYPE_CHECKING:
    from trialweave_protocol.variables import Outcome

MOST_VISITS = 24


class Repeated(Continuous):
    handlings = "auto", "jump-to-reference", "ignore"

    def implied(self, outcome: "Outcome") -> dict[str, Any]:
        """`column` is the chosen visit's. Visits that share a column are told apart by name."""
        if len(outcome.visits) < 2:
            raise ValueError(
                "a repeated outcome needs two or more visits in order of time, as in columns = "
                '{ week1 = "W1", week8 = "W8" }; for one visit, use type = "continuous"'
            )
        times = Counter(column.casefold() for column in outcome.visits.values())
        if len(times) == 1:
            columns = {visit: f"{column}_{visit}" for visit, column in outcome.visits.items()}
        elif len(times) < len(outcome.visits):
            raise ValueError(f"columns: {max(times, key=times.__getitem__)!r} is at two visits")
        else:
            columns = outcome.visits
        at = spelt(outcome.at, columns) if outcome.at else list(columns)[-1]
        at = next((v for v, column in columns.items() if at == column and at not in columns), at)
        if at not in columns:
            raise ValueError(f"at: there is no visit {at!r}; {suggest(at, columns)}")
        if outcome.column not in ("", columns[at]):
            raise ValueError("give `columns` in place of `column`, and choose a visit with `at`")
        return {"visits": columns, "at": at, "column": columns[at]}
