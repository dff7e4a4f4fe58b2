"""A treatment rule, what it gained among the people held out, and what it predicts."""

from typing import Literal

import numpy as np

from trialweave.analyses.results import DifferenceResult, Estimate, critical_value
from trialweave.analyses.risks import Prognosis
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Flags, Floats, Wire

OVER_ALL, OVER_NONE = "gain_over_treating_all", "gain_over_treating_none"
OVER_RANDOM = "gain_over_treating_at_random"


class Group(Wire):
    share: float  # of the people
    predicted: float  # the model's mean effect
    effect: Estimate | None = None  # observed in the people held out, unless they are too few


class Leaf(Group):
    box: Term  # its answers, from the root down
    conditions: list[str]
    treat: bool


class QiniPoint(Wire):
    share: float  # that is treated, in order of predicted benefit
    gain: Estimate  # over treating none


class Result(DifferenceResult):
    """Effects are of treated less control. Gains are benefits for each person in the population,
    less `threshold` for each one treated."""

    # The simplest course that the rule did not clearly beat, or the rule if it beat them all.
    verdict: Literal["rule", "all", "none", "random"]
    leaves: list[Leaf]
    share_treated: float
    held_out: int  # people, roughly
    incomplete: list[str]  # the covariates that some people lack
    model: PortableModel
    calibration: list[Group]  # by predicted effect, the lowest first
    calibration_slope: Estimate | None = None
    qini: list[QiniPoint]
    qini_area: Estimate | None = None  # between that curve and the line of treating at random
    average_prognosis: Prognosis | None = None  # where the effect is a difference in chances

    def prognosis(self, trial: str | None) -> Prognosis | None:
        return self.average_prognosis


def predict(result: Result, covariates: Floats, trial: str | None) -> tuple[Floats, Floats, float]:
    """By the model that was judged, which is the same at every site."""
    return *result.model.effect_and_variance(covariates), critical_value()


def treats(result: Result, covariates: Floats) -> Flags:
    inside = Basis(terms=tuple(leaf.box for leaf in result.leaves)).evaluate(covariates)
    return inside @ np.array([leaf.treat for leaf in result.leaves]) > 0
