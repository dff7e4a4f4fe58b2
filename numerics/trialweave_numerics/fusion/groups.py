"""Public groups of people: strata or kernels along a score, or the cells of the moderators."""

from itertools import pairwise, product
from math import prod
from typing import Literal

import numpy as np

from trialweave_numerics.fusion.sources import Sources
from trialweave_numerics.terms.axes import typical_values
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import MOST_FACTORS, Basis, Levels, Ramp, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.regressors import Regressors


def along(
    sources: Sources, score: PortableModel, link: Literal["strata", "kernels"], count: int
) -> Regressors:
    """At a score's quantiles among made-up people like the trials', so at nobody's value."""
    values = score.effect(sources.trials.reference.rows)
    shares = np.arange(1, count) / count if link == "strata" else (np.arange(count) + 0.5) / count
    points = np.unique(np.quantile(values, shares, method="lower")).tolist()
    if link == "strata":
        # Midway to the next value, so that rounding cannot move people who tie across a cut.
        points = [(at + values[values > at].min()) / 2 for at in points if at < values.max()]
    loadings = score.coefficients[:, None]
    return Regressors(basis=score.basis, loadings=loadings, link=link, points=tuple(points))


def crossed(sources: Sources, count: int) -> Regressors | None:
    """The cells of the moderators' levels and quantiles, if the trials have room for them."""
    axes = sources.trials.axes[: sources.moderators]
    numbers = sum(not axis.levels for axis in axes)
    left = count / prod(axis.levels or 1 for axis in axes)
    bins = int(left ** (1 / max(numbers, 1)) + 1e-9)
    if left < 1 or (numbers and bins < 2) or 2 * len(axes) > MOST_FACTORS:
        return None
    sides = [_sides(place, axis, bins) for place, axis in enumerate(axes)]
    cells = [sum(cell, start=()) for cell in product(*sides)]
    # The score is the cell's number.
    return Regressors(
        basis=Basis(terms=((), *cells[1:])),
        loadings=np.arange(float(len(cells)))[:, None],
        link="strata",
        points=tuple(np.arange(len(cells) - 1) + 0.5),
    )


def _sides(place: int, axis: Axis, bins: int) -> list[Term]:
    """A missing value goes with the first level, or with the lowest numbers."""
    if axis.levels:
        return [(Levels(covariate=place, levels=(j,), blank=not j),) for j in range(axis.levels)]
    typical = typical_values(axis)
    cuts = {
        axis.quantiles[j * len(axis.quantiles) // bins] for j in range(1, bins) if axis.quantiles
    }
    cuts = {cut for cut in cuts if cut < typical[-1]} or set(axis.quantiles[:1])
    steps = [Ramp(covariate=place, low=cut, high=cut) for cut in sorted(cuts)]
    return [
        (
            *filter(None, [above]),
            *([below.model_copy(update={"falling": True, "missing": 1.0})] if below else []),
        )
        for above, below in pairwise([None, *steps, None])
    ]
