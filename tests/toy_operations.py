"""The smallest operation of each kind, so that the gate can be tested apart from any analysis."""

import sys

import numpy as np

from trialweave.running import read_plan
from trialweave_protocol.operations import requests
from trialweave_protocol.operations.base import (
    BlurredEstimates,
    BlurredMeans,
    FixedRequest,
    SteeredRequest,
    TotalRequest,
)
from trialweave_protocol.permits import Contract, Permit, Sites, with_recipients
from trialweave_protocol.wire import Wire
from trialweave_site.unreleased import Contributions, Counts, Estimates, Fit, Means, Total


class Figures(Wire):
    men: tuple[int, ...]
    age: BlurredMeans
    arms: BlurredEstimates


class ToyFigures(FixedRequest[Figures]):
    operation = "toy-figures"
    answer = Figures
    discloses = "A count, a mean, and each arm's mean outcome."

    doubled: bool = False

    @classmethod
    def most_descriptive(cls, rows):
        return 3


def toy_figures(request, cohort):
    influence = np.eye(2)[cohort.arm] / cohort.sizes
    means = cohort.outcome @ influence
    parts = influence * (cohort.outcome - means[cohort.arm])[:, None]
    return {
        "men": Counts(["sex[M]"], [np.sum(cohort.covariates[:, 1] == 1)]),
        "age": Means(["age"], cohort.covariates[:, :1]),
        "arms": Estimates.linear(Fit(means, parts.T @ parts, influence)),
    }


class ToyTotal(TotalRequest):
    """Each arm's total of the outcome, about the trials' typical mean."""

    operation = "toy-total"
    discloses = "Two totals."
    derived = ("centre",)
    follows = ("toy-figures",)

    centre: float

    def parts(self):
        return np.ones(2)

    def about_outcome(self):
        return 2


def toy_total(request, cohort):
    return Total(np.bincount(cohort.arm, cohort.outcome - request.centre, 2))


class Derivations:
    @staticmethod
    def toy_total(record, permit, step):
        means = [each.arms.values.mean() for each in record.answers(ToyFigures).values()]
        return {"centre": float(np.median(means))}


class ToyScores(SteeredRequest):
    operation = "toy-scores"
    discloses = "The outcome's sum above each of some ages."

    ages: tuple[float, ...]

    @property
    def width(self):
        return len(self.ages)


def toy_scores(request, cohort):
    return Contributions((cohort.covariates[:, :1] > request.ages) * cohort.outcome[:, None])


def install(monkeypatch):
    for kind in (ToyFigures, ToyTotal, ToyScores):
        monkeypatch.setitem(requests(), kind.operation, kind)
    here = sys.modules[__name__]
    monkeypatch.setitem(sys.modules, f"trialweave_site.operations.{__name__}", here)
    monkeypatch.setitem(sys.modules, f"trialweave_numerics.derivations.{__name__}", Derivations)


def contract(plan, analyses=("toy",)):
    """Every toy operation, on the rows of the plan's first analysis."""
    parsed = read_plan(plan)
    where = {"rows": next(iter(parsed.analyses.values())).rows(parsed), "sites": Sites()}
    permits = [
        permit
        for name in analyses
        for permit in with_recipients(
            [
                Permit.of(ToyFigures, analysis=name, **where),
                Permit.of(ToyTotal, analysis=name, masked=True, calls=2, **where),
                Permit.of(ToyScores, analysis=name, masked=True, calls=3, **where),
                Permit.of(ToyScores, analysis=name, calls=3, **where),
            ]
        )
    ]
    fields = {"title": parsed.title, "plan_hash": parsed.digest(), "policy": parsed.policy}
    return Contract(format=2, permits=tuple(permits), **fields)
