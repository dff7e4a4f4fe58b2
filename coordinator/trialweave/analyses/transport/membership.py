"""The logistic regression of being in the target, by Newton rounds over every site."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trialweave.analyses.steps import Failure, Steps, ask, together
from trialweave.analyses.transport.overlap import poor_overlap
from trialweave.analyses.transport.populations import Comparison
from trialweave_protocol.operations.membership import MOST_NEWTON_ROUNDS, ScoreMembership
from trialweave_protocol.operations.weigh import Numbers
from trialweave_protocol.variables import Rows

# Of a step in standardised coefficients. What is left after it is smaller a hundredfold or more.
_TOLERANCE = 1e-9


class Membership(NamedTuple):
    coefficients: Numbers  # of the intercept and the standardised terms
    left_out: dict[str, str]


def fit_membership(
    comparison: Comparison, trials: Sequence[str], target_rows: Rows, parts: Sequence[str]
) -> Steps[Membership]:
    scaling, left_out = comparison.scaling(), dict[str, str]()
    coefficients = np.zeros(1 + len(scaling.centres))
    for completed in range(MOST_NEWTON_ROUNDS):
        staying = [name for name in trials if name not in left_out]
        here, there = yield from together(
            *(
                ask(
                    dict.fromkeys(
                        names,
                        ScoreMembership(
                            rows=rows, scaling=scaling, coefficients=tuple(coefficients)
                        ),
                    )
                )
                for rows, names in ((comparison.rows, staying), (target_rows, parts))
            )
        )
        left_out |= here.reasons
        if there.refused or not here.given:
            if completed:
                raise poor_overlap(comparison, "logistic weights rest on a few people", left_out)
            raise Failure(
                "Logistic weights need 10 people per coefficient at every site of the target, and "
                'in a trial. Use fewer covariates, or weights = "entropy".',
                left_out,
            )
        answers = [*here.given.values(), *there.given.values()]
        root = np.vstack([each.information_root for each in answers])
        score = np.sum([each.score for each in answers], axis=0)
        step = np.linalg.lstsq(root.T @ root, score, rcond=1e-12)[0]
        coefficients = coefficients + step
        if np.abs(step).max() < _TOLERANCE:
            return Membership(tuple(coefficients), left_out)
    raise poor_overlap(
        comparison, "the covariates tell some of the two populations apart for certain", left_out
    )


def by_term(coefficients: Numbers, comparison: Comparison) -> dict[str, float]:
    """On the plan's own centres and scales."""
    scaling = comparison.scaling()
    slopes = coefficients[1:] / scaling.scales
    values = [coefficients[0] - slopes @ scaling.centres, *slopes]
    return dict(zip(["intercept", *comparison.rows.terms], map(float, values), strict=True))
