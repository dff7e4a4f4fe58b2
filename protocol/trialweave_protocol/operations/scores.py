"""Steered sums of scores: the one request that a coordinator shapes."""

from typing import Annotated, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, model_validator

from trialweave_protocol.bases import MOST_TERMS, Term
from trialweave_protocol.operations.base import MOST_TRIALS, SteeredRequest
from trialweave_protocol.operations.losses import LATEST, Losses
from trialweave_protocol.wire import Wire

MOST_COLUMNS = 600
# Pairs of a term's place in the request and its coefficient.
Coefficients = Annotated[tuple[tuple[NonNegativeInt, float], ...], Field(max_length=MOST_TERMS)]
Loadings = Annotated[
    tuple[tuple[float, ...], ...],
    BeforeValidator(lambda rows: rows.tolist() if isinstance(rows, np.ndarray) else rows),
]


class Fitted(Wire):
    """What is known so far: the mean outcome is prognosis + contrast × effect.

    The contrast is a person's treatment less their chance of it. Where the mean has limits, the
    prognosis is in log odds.
    """

    prognosis: Coefficients = ()
    effect: Coefficients = ()
    allocation: Coefficients = ()  # added to the cohort's chance, which then stays within 0 and 1
    scale: PositiveFloat = 1.0  # of a measurement's residuals
    log_spread: Coefficients = ()  # of the factor on that scale, by the covariates
    losses: Losses | None = None  # a trial's own take the place of the shared ones


class Scores(SteeredRequest):
    """A person's vector is their terms × `loadings`, times their residual and any contrast."""

    operation = "scores"
    of_everyone = True
    briefly = "Differentially private totals that the coordinator chooses"
    discloses = (
        "Sums over people of terms of the covariates, times the treatment and the outcome, that "
        "the coordinator chooses. Each person's part is capped and the sums get noise, so that all "
        "of an analysis's such sums together are differentially private."
    )

    terms: tuple[Term, ...] = Field(min_length=1, max_length=MOST_TERMS)
    loadings: Loadings = Field(min_length=1)  # the leading terms × columns
    contrasted: bool
    ceiling: PositiveFloat | None = None  # of the mean of a measurement that is never negative
    relative: bool = False  # whether the effect is a multiple of the prognosis's risk scale
    shared: Fitted = Fitted()
    own: dict[str, Fitted] = Field(default={}, max_length=MOST_TRIALS)  # by trial, on top of that
    reach: PositiveFloat  # longer columns are shortened to this
    clip: PositiveFloat = 1.0  # of residuals, as Huber's estimator has it
    # If positive, the vector ends with this times whether the residual is within the clip, and
    # times its square as a share of the clip's.
    spread: float = Field(default=0.0, ge=0)

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        if len({*map(len, self.loadings)}) > 1 or len(self.loadings) > len(self.terms):
            raise ValueError("a column needs a loading on each of the leading terms")
        if not 0 < self.columns <= MOST_COLUMNS:
            raise ValueError(f"a sum has 1 to {MOST_COLUMNS} columns")
        for fit in (self.shared, *self.own.values()):
            pairs = (*fit.prognosis, *fit.effect, *fit.allocation, *fit.log_spread)
            if any(place >= len(self.terms) for place, _ in pairs):
                raise ValueError("a coefficient needs a term")
        if any(f.covariate >= len(self.rows.covariates) for term in self.terms for f in term):
            raise ValueError("a term needs a covariate")
        hazards = [fit.losses.hazard for fit in (self.shared, *self.own.values()) if fit.losses]
        factors = (factor for hazard in hazards for term in hazard.terms for factor in term)
        if any(factor.covariate > len(self.rows.covariates) + LATEST for factor in factors):
            raise ValueError("a term of the losses needs a covariate")
        return self

    @property
    def columns(self) -> int:
        return len(self.loadings[0])

    @property
    def width(self) -> int:
        return self.columns + 2 * bool(self.spread)
