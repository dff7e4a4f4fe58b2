"""Further noise on people who stand for many, because most of their kind were lost or censored.

A request's noise allows for the mean weight, which is public. Each person's own weight is not, so
the gate shifts the heavy people's weighted outcomes, as it shifts a cell's. Every fixed answer then
has that one error, and the variances that are taken from those outcomes include it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from trialweave_protocol.layout import has_pseudo_values
from trialweave_protocol.operations.base import FixedRequest, Request
from trialweave_protocol.wire import Flags, Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.blur import Blur
from trialweave_site.release.few_events import FEW

MOST_PARTS = 2  # by which a weight may exceed the noise, as a person two SDs out in a term does


def is_weighted(request: Request[Any]) -> bool:
    """A steered request is never shifted, since a weight follows from other people's rows."""
    rows = request.rows
    weighted = request.of_everyone or rows.outcome_handling or has_pseudo_values(rows)
    return bool(weighted and rows.outcome and isinstance(request, FixedRequest))


def with_heavy_people_shifted(cohort: Cohort, blur: Blur) -> Cohort:
    if not (len(cohort) and (cohort.unobserved or cohort.rows.model.horizon)):
        return cohort
    lacking = (np.square(_weights(cohort) / MOST_PARTS) - cohort.weighting**2).clip(0)
    if not lacking.any():
        return cohort
    shift, draws = np.zeros(len(cohort)), blur.of_heavy_people()
    for arm, shared in enumerate(cohort.rows.scale.sign * blur.of_heavy_totals("outcomes")):
        if (own := lacking * (cohort.arm == arm)).any():
            along = own / np.linalg.norm(own)
            draws += along * (shared - along @ draws)
            # By their leverages, so that together they have the noise of one of them. A few do not
            # share it with the other arm's, since an arm's total may leave by itself.
            together = own if np.count_nonzero(own) <= 2 * FEW else lacking
            shift += _part(cohort) * own / np.sqrt(together.sum()) * draws
    everyone = cohort.randomised()
    return replace(
        everyone, shift=np.pad(shift, (0, len(everyone) - len(shift))), memory={}
    ).split()


def errors_in_heavy_events(cohort: Cohort, blur: Blur) -> Iterator[tuple[Flags, float, float]]:
    """As for any few events, since a sum of squares would count them. With their weight."""
    if cohort.shift is None or not cohort.rows.kind.has_events:
        return
    weights = _weights(cohort)
    for arm, draw in enumerate(blur.of_heavy_totals("events").tolist()):
        own = weights * (cohort.arm == arm)
        heaviest = own > max(own.max() / MOST_PARTS, MOST_PARTS * cohort.weighting)
        events = np.count_nonzero(cohort.event[heaviest])
        if heaviest.any() and min(events, heaviest.sum() - events) <= FEW:
            weight = float(own.max())
            yield heaviest, draw * (1 / MOST_PARTS - cohort.weighting / weight), weight


def _part(cohort: Cohort) -> float:
    return cohort.rows.scale.part or cohort.part_in(cohort.rows.kind.steadied(cohort))


def _weights(cohort: Cohort) -> Floats:
    # A trial that lost nobody need not pay for this import.
    from trialweave_site.cohort.pseudo_outcomes import pseudo_outcomes

    rows, weights = cohort.rows, np.zeros(len(cohort.randomised()))
    places = cohort.places_in_everyone() if cohort.unobserved else slice(None)
    weights[places] = np.abs(cohort.everyone().remember(pseudo_outcomes).weights)
    weights = weights[: len(cohort)]
    if rows.model.horizon and not rows.scale.binary:
        # A late event costs little of a restricted mean.
        weights *= np.minimum((rows.model.horizon - cohort.outcome) / _part(cohort), 1)
    return weights
