"""Each arm's own risk for a profile, beside the effect. templates/calculator.js does the same."""

import numpy as np
from scipy.special import expit, logit

from trialweave_protocol.bases import Combination
from trialweave_protocol.wire import Floats, Wire

# By the measures that compare two chances, what each of those is.
CHANCES = {
    "risk-difference": "risk",
    "log-odds-ratio": "risk",
    "log-risk-ratio": "risk",
    "cumulative-incidence-difference": "risk",
    "survival-difference": "survival",
}


class Prognosis(Wire):
    """The chance in the two arms together, given the covariates."""

    mean: Combination
    logistic: bool = False  # whether `mean` is in log odds
    treated_share: float

    def control(self, covariates: Floats, difference: Floats) -> Floats:
        """Moved no further than it takes for both arms' chances to lie from 0 to 1."""
        mean = self.mean.evaluate(covariates)
        chance = (expit(mean) if self.logistic else mean) - self.treated_share * difference
        return chance.clip(np.maximum(-difference, 0), np.minimum(1 - difference, 1))


def with_treatment(measure: str, control: Floats, effect: Floats) -> Floats:
    """NaN where the effect cannot hold at such a chance."""
    if measure == "log-odds-ratio":
        return expit(logit(control) + effect)
    treated = control * np.exp(effect) if measure == "log-risk-ratio" else control + effect
    held = treated.clip(0, 1)
    return np.where(np.abs(treated - held) < 1e-9, held, np.nan)
