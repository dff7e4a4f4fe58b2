"""One step of Newton's method from a blurred total of scores, for any model of all trials."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_numerics.meta.sums import Sums
from trialweave_numerics.meta.whole_numbers import ArmMoments
from trialweave_protocol.operations.products import Point
from trialweave_protocol.wire import Flags, Floats

# A column's own information, or a further variance, in its noise's standard deviations.
EVIDENT = 3.5
LONG_STRIDE = 0.5  # it leaves standard errors about 5% off, so another step is taken
LONGEST_STEP = 2.0  # in a log ratio, from a blurred total


class Newton(NamedTuple):
    """In the point's basis."""

    information: Floats
    kept: Flags  # the columns that are estimated
    inverse: Floats
    step: Floats
    noise: Floats  # the variance that it adds to each score
    further: Floats  # the part of that which is for people who stand out
    dispersion: float  # after the step, beside the point's
    spare: float  # a linear model's degrees of freedom for it
    overdispersion: float | None


def newton(
    point: Point,
    sums: Sums,
    noise: Sums,
    firm: int,
    order: Sequence[int],
    moments: ArmMoments | None,
) -> Newton:
    """The first `firm` columns are estimated whatever the noise, and the others in `order` as far
    as they show through it. Counts need their `moments`."""
    information, blur = sums.information.copy(), noise.information[:firm, :firm]
    if blur.any():
        scales = np.sqrt(np.outer(*[np.linalg.norm(blur, axis=1)] * 2))
        values, vectors = np.linalg.eigh(information[:firm, :firm] / scales)
        information[:firm, :firm] = scales * (vectors * values.clip(1) @ vectors.T)
    kept = _informed(information, noise.information, firm, order)
    inverse = np.zeros_like(information)
    inverse[np.ix_(kept, kept)] = pseudo_inverse(information[np.ix_(kept, kept)])
    step = inverse @ sums.score
    further = sums.further * (sums.further > EVIDENT * noise.further)
    variances = noise.score**2 + further + noise.information**2 @ step**2

    dispersion, spare, alpha = 1.0, 0.0, None
    if point.has_squares:
        spare = max(sums.squares[1] - kept.sum(), 1)
        dispersion = max(sums.squares[0] - step @ sums.score, noise.squares[0], 1e-12) / spare
    if point.overdispersion_parts:
        assert moments
        figures = sums.overdispersion, noise.overdispersion
        alpha, dispersion = moments.stepped(point.overdispersion, *figures)
    return Newton(information, kept, inverse, step, variances, further, dispersion, spare, alpha)


def stride(old: Floats, new: Floats, linear: bool) -> float:
    """How far a step in standardised slopes changes the variance of their part of the predictor.

    Residuals, and any weights, are those from before the step.
    """
    step = np.linalg.norm(new - old)
    return float(step * (step if linear else np.linalg.norm(new + old)))


def _informed(information: Floats, noise: Floats, firm: int, order: Sequence[int]) -> Flags:
    """The columns that say something beyond the earlier ones, and beyond the noise."""
    kept = np.zeros(len(information), dtype=bool)
    for place in order:
        column, contrast = information[place], np.eye(len(kept))[place]
        if kept.any():
            contrast[kept] = -pseudo_inverse(information[np.ix_(kept, kept)]) @ column[kept]
        blur = np.sqrt(2 * contrast**2 @ noise**2 @ contrast**2 - noise[place, place] ** 2)
        least = max(EVIDENT * blur * (place >= firm), 1e-9 * max(column[place], 1))
        kept[place] = contrast @ column > least
    return kept
