"""Whether small trials show other effects than large ones, as a funnel plot would suggest."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from trialweave.analyses.results import Estimate
from trialweave_protocol.wire import Floats, Wire

FEWEST_TRIALS = 10  # with fewer, the test has next to no power
# Their standard errors depend on the estimates, which by itself would tilt the funnel.
_BY_SIZE = ("log-odds-ratio", "log-risk-ratio", "risk-difference", "standardised-mean-difference")

Predictor = Literal["se", "size"]


class Funnel(Wire):
    points: dict[str, tuple[float, float]]  # each trial's own estimate and standard error
    centre: float  # the common effect
    predictor: Predictor  # the standard error, or 1/√n
    slope: Estimate | None = None  # none where the trials are all of one size


def predictor_for(measure: str, sizes: list[int]) -> Predictor:
    return "size" if measure in _BY_SIZE and min(sizes) > 0 else "se"


def last_slope(values: Floats, variances: Floats, design: Floats) -> Estimate | None:
    """By weighted least squares, with a dispersion of its own, as in Egger's test."""
    weights = variances**-0.5
    design = design * weights[:, None]
    scales, df = np.linalg.norm(design, axis=0), len(values) - design.shape[1]
    slopes, squares, rank, _ = np.linalg.lstsq(design / scales, values * weights, rcond=1e-7)
    if rank < len(scales) or df < 1 or not squares.item():
        return None
    variance = np.linalg.inv(design.T @ design)[-1, -1] * squares.item() / df
    return Estimate.of(slopes[-1] / scales[-1], variance, df)


def funnel_of(trials: Mapping[str, tuple[float, float, int]], measure: str) -> Funnel | None:
    """From each trial's estimate, variance and size, which is 0 where it is not known."""
    trials = {name: each for name, each in trials.items() if each[1] > 0}
    if len(trials) < FEWEST_TRIALS:
        return None
    values, variances, sizes = np.array(list(trials.values())).T
    predictor, errors = predictor_for(measure, sizes.tolist()), np.sqrt(variances)
    smallness = sizes**-0.5 if predictor == "size" else errors
    return Funnel(
        points=dict(zip(trials, zip(values.tolist(), errors.tolist(), strict=True), strict=True)),
        centre=np.average(values, weights=1 / variances),
        predictor=predictor,
        slope=last_slope(values, variances, np.column_stack([np.ones(len(values)), smallness])),
    )
