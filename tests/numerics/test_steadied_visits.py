"""Tiny trials' mixed models, whose made-up people must not lean on the effect."""

import numpy as np

from trialweave_numerics.repeated_measures import RepeatedMeasures


def test_the_made_up_peoples_pull_is_mostly_undone():
    """The visits correlate by 0.2 where theirs do by 0.75, and the two who did worst drop out."""
    random, columns, steadied, undone = np.random.default_rng(0), np.ones((7, 1)), [], []
    for _ in range(150):
        first = np.sort(random.normal(size=7))
        last = np.where(np.arange(7) < 2, np.nan, 0.2 * first + random.normal(size=7))
        fit = RepeatedMeasures(columns, np.column_stack([first, last]))
        assert fit.steadied
        # With the true slope on the first visit, this has no bias.
        fair = np.nanmean(last) + 0.2 * (first.mean() - first[2:].mean())
        undone.append(fit.coefficients[1, 0] - fair)
        steadied.append(undone[-1] - fit._alone[1][1] * fit._undoing[0][1, 0])
    assert abs(np.mean(undone)) < 0.7 * abs(np.mean(steadied))
