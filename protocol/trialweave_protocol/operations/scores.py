"""Steered sums of scores and cross-products of terms: the one request that a coordinator shapes."""

from typing import Annotated, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, model_validator

from trialweave_protocol.bases import MOST_TERMS, Term
from trialweave_protocol.operations.base import MOST_TRIALS, SteeredRequest
from trialweave_protocol.wire import Wire

MOST_COLUMNS = 600
# Pairs of a term's place in the request and its coefficient.
Coefficients = Annotated[tuple[tuple[NonNegativeInt, float], ...], Field(max_length=MOST_TERMS)]
Loadings = Annotated[
    tuple[tuple[float, ...], ...],
    BeforeValidator(lambda rows: rows.tolist() if isinstance(rows, np.ndarray) else rows),
]


class Fitted(Wire):
    """What is known of a trial so far: its mean outcome is prognosis + contrast × effect.

    The contrast is a person's treatment less their chance of it.
    """

    prognosis: Coefficients = ()
    effect: Coefficients = ()
    allocation: Coefficients = ()  # added to the cohort's chance, which then stays within 0 and 1
    propensity: Coefficients = ()  # or, if given, the log odds of treatment
    scale: PositiveFloat = 1.0  # residuals are in this unit


class Scores(SteeredRequest):
    """A person's columns are terms × `plain`, then contrast × terms × `contrasted`.

    Their vector is the columns times their residual. With `products`, it is the lower triangle of
    the cross-products of the columns and the residual.
    """

    operation = "scores"
    discloses = (
        "Sums over people of terms of the covariates, times the treatment and the outcome, that "
        "the coordinator chooses. Each person's part is capped and the sums get noise, so that all "
        "of an analysis's such sums together are differentially private."
    )

    terms: tuple[Term, ...] = Field(min_length=1, max_length=MOST_TERMS)
    # The leading terms × any number of columns.
    plain: Loadings = ()
    contrasted: Loadings = ()
    fits: dict[str, Fitted] = Field(default={}, max_length=MOST_TRIALS)  # by trial; "" for the rest
    # Whether the prognosis is in log odds. Effects are then relative to its risk scale.
    logistic: bool = False
    # Longer columns, with a contrast of 1, are shortened to this. Unlike the gate's clipping that
    # is a weight which depends on covariates alone, and so it biases no regression.
    reach: PositiveFloat | None = None
    clip: PositiveFloat | None = None  # of residuals, as Huber's estimator has it
    # If positive, the vector ends with this times whether the residual is within the clip, and
    # times its square as a share of the clip's.
    spread: float = Field(default=0.0, ge=0)
    products: bool = False

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        loadings = [each for each in (self.plain, self.contrasted) if each]
        if any(len({*map(len, each)}) > 1 or len(each) > len(self.terms) for each in loadings):
            raise ValueError("a column needs a loading on each of the leading terms")
        if not 0 < self.columns <= MOST_COLUMNS:
            raise ValueError(f"a sum has 1 to {MOST_COLUMNS} columns")
        if self.spread and (self.products or not self.clip):
            raise ValueError("the spread of residuals needs a clip, and goes with scores only")
        for fit in self.fits.values():
            pairs = (*fit.prognosis, *fit.effect, *fit.allocation, *fit.propensity)
            if any(place >= len(self.terms) for place, _ in pairs):
                raise ValueError("a coefficient needs a term")
        if any(f.covariate >= len(self.rows.covariates) for term in self.terms for f in term):
            raise ValueError("a term needs a covariate")
        return self

    @property
    def columns(self) -> int:
        return sum(len(each[0]) for each in (self.plain, self.contrasted) if each)

    @property
    def width(self) -> int:
        if self.products:
            return (self.columns + 1) * (self.columns + 2) // 2
        return self.columns + 2 * bool(self.spread)
