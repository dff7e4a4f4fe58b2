"""What every fusion estimator returns."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from pydantic import model_validator

from trialweave.analyses.cate.findings import Curve
from trialweave.analyses.results import DifferenceResult, Estimate, critical_value
from trialweave_numerics.likelihoods import repeatable_root
from trialweave_protocol.bases import Basis
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.models import PortableModel
from trialweave_protocol.plan.fusion import Estimator
from trialweave_protocol.regressors import Regressors
from trialweave_protocol.wire import Array, Floats, Wire


class Pointwise(Wire):
    """An effect surface with no valid interval."""

    columns: Regressors
    coefficients: Array

    def effect_and_variance(self, covariates: Floats) -> tuple[Floats, Floats]:
        effect = self.columns.evaluate(covariates) @ self.coefficients
        return effect, np.full(len(effect), np.nan)


def portable(basis: Basis, mean: Floats, covariance: Floats, unseen: float = 0.0) -> PortableModel:
    root = repeatable_root(covariance).T
    return PortableModel(
        basis=basis,
        coefficients=mean,
        covariance_root=root if root.size else np.zeros((len(mean), 1)),
        approximation_variance=unseen,
    )


class Candidate(Wire):
    """One of the fits that the default combines."""

    weight: float
    held_out_loss: float  # the effect's mean squared error, less the trial-only learner's
    average: float


@dataclass(frozen=True)
class Fit:
    effect: PortableModel | Pointwise
    means: Floats  # of its terms or columns, among the trials' participants
    borrowed: float
    details: dict[str, float] = field(default_factory=dict)
    reads_confounders: bool = False  # so that profiles need them too
    candidates: dict[str, Candidate] = field(default_factory=dict)


class ConfoundingTest(Wire):
    """Against the two sources agreeing: on the average, on how the effect varies, and on both."""

    p: float
    average_p: float
    shape_p: float | None = None
    shape_df: int | None = None


class Overlap(Wire):
    """Each arm's shares in equal bands of the cross-fitted chance of treatment, from 0 to 1."""

    treated: tuple[float, ...]
    control: tuple[float, ...]
    effective_size: int  # of a trial with equal arms that would tell as much


class Balance(Wire):
    """Treated less control, in standard deviations, before and after overlap weighting."""

    before: float
    after: float


class ObservationalSite(Wire):
    name: str
    n: int
    treated: int | None = None
    overlap: Overlap | None = None
    balance: dict[str, Balance] = {}
    difference: PortableModel | None = None  # between its arms, adjusted for the confounders
    effect: Estimate | None = None  # the average of that among the trials' participants


class Differences(Wire):
    """Each trial's effect is the shared one, plus a normal draw along each of a few directions."""

    basis: Basis
    directions: Array  # its terms × directions
    reach: Array  # directions × the shared model's terms: how far each term goes along them
    variances: Array
    trials: dict[str, tuple[Array, Array]]  # its own estimate times its information, and the latter

    def model(self, shared: PortableModel, trial: str | None) -> PortableModel:
        """For a trial that answered alone, or else for a new setting."""
        score, information = self.trials.get(trial or "", (0, 0))
        variances = self.variances / (1 + self.variances * information)
        terms = list(dict.fromkeys([*shared.basis.terms, *self.basis.terms]))
        unit = np.eye(len(terms))
        directions = unit[:, [terms.index(term) for term in self.basis.terms]] @ self.directions
        kept = unit[:, : self.reach.shape[1]] - directions * (variances * information) @ self.reach
        return PortableModel(
            basis=Basis(terms=tuple(terms)),
            coefficients=kept @ shared.coefficients + directions @ (variances * score),
            covariance_root=np.hstack([kept @ shared.covariance_root, directions * variances**0.5]),
            approximation_variance=shared.approximation_variance,
        )


class Result(DifferenceResult):
    estimator: Estimator
    population: str = "the trials' participants"  # over whom every average is taken
    intervals: bool  # without them, `overall` is the trials' own
    fused_average: float
    trials_alone: Estimate
    observational: ObservationalSite
    bias: Estimate | None = None  # the observational difference less the trials' effect
    confounding: ConfoundingTest | None = None
    borrowed: float  # from 0 to 1
    candidates: dict[str, Candidate] = {}
    accounts: dict[str, float] = {}  # of the bias, by their weights in the Bayesian candidate
    details: dict[str, float] = {}  # what the estimator chose from the data
    between_trials_variance: float | None = None  # of the average effect
    curves: dict[str, Curve] = {}  # by moderator, where there are intervals
    profile_rows: CohortDefinition
    model: PortableModel | None = None  # of the effect that the sources share
    differences: Differences | None = None
    surface: Pointwise | None = None  # in place of both, where there are no intervals

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if (self.model if self.intervals else self.surface) is None:
            raise ValueError("a result needs a model, or without intervals a surface")
        return self

    def model_at(self, trial: str | None) -> PortableModel | None:
        if self.model and self.differences:
            return self.differences.model(self.model, trial)
        return self.model


def predict(result: Result, covariates: Floats, trial: str | None) -> tuple[Floats, Floats, float]:
    """The effect, its variance, and the multiple of its standard error that gives 95% limits."""
    model = result.model_at(trial) or result.surface
    assert model is not None
    return *model.effect_and_variance(covariates), critical_value()
