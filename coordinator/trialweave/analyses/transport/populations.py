"""Moments of a population that is spread over several trials."""

from collections.abc import Collection, Sequence

import numpy as np

from trialweave.analyses.transport.result import Baseline
from trialweave_protocol.operations.summarise import Summary
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats


def merge(
    sizes: Sequence[int], means: Sequence[Floats], covariances: Sequence[Floats]
) -> tuple[Floats, Floats]:
    mean = np.average(means, axis=0, weights=sizes)
    spreads = [c + np.outer(m - mean, m - mean) for m, c in zip(means, covariances, strict=True)]
    return mean, np.average(spreads, axis=0, weights=sizes)


def moments(summaries: Collection[Summary]) -> tuple[Floats, Floats]:
    """Each term's mean and variance."""
    mean, covariance = merge(
        [summary.participants.n for summary in summaries],
        [summary.means for summary in summaries],
        [np.diag(np.square(summary.deviations)) for summary in summaries],
    )
    return mean, np.diag(covariance)


def baseline(
    rows: Rows, trials: Collection[Summary], target: Collection[Summary]
) -> dict[str, Baseline]:
    (here, here_variance), (there, there_variance) = moments(trials), moments(target)
    spreads = np.sqrt((here_variance + there_variance) / 2)
    table = {}
    for position, term in enumerate(rows.terms):
        number = rows.covariates.get(term)
        scale, centre = (number.scale, number.center or 0) if number else (1, 0)
        gap, spread = there[position] - here[position], spreads[position]
        table[term] = Baseline(
            trials=centre + scale * here[position],
            target=centre + scale * there[position],
            standardised_difference=gap / spread if spread else 0,
        )
    return table
