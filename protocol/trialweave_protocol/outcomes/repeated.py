"""A measurement that is taken at several visits. One of them is the outcome."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from trialweave_protocol.outcomes.continuous import Continuous
from trialweave_protocol.outcomes.stand_ins import Columns, Synthetic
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

    def stand_ins(self, outcome: "Outcome", people: Synthetic) -> Columns:
        """The effect grows with time, and those who do worse are likelier to drop out."""
        random, n, columns = people.random, len(people.signal), {}
        own, stays = random.normal(size=n), np.ones(n, dtype=bool)
        for place, column in enumerate(outcome.columns, 1):
            score = people.signal * place / len(outcome.visits) + random.normal(0.8 * own, 0.6)
            columns[column] = np.where(stays, people.measured(column, score / 1.3), np.nan)
            stays &= random.random(n) > 0.6 / len(outcome.visits) / (1 + np.exp(score))
        return columns
