"""Carrying the trials to one population: the whole target, or a subgroup of it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Answers, Steps, ask, together
from trialweave.analyses.transport.estimators import (
    DIFFERENCE,
    LEVEL,
    Bridge,
    Estimator,
    estimators,
)
from trialweave.analyses.transport.overlap import MOST_GAP, least_gaps, poor_overlap
from trialweave.analyses.transport.pooling import PlainArms, SmallTrials
from trialweave.analyses.transport.populations import Comparison
from trialweave.analyses.transport.result import ArmsEstimate
from trialweave.analyses.transport.target import (
    Description,
    assumed_covariance,
    evaluate,
    published,
)
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.summarise import Evaluate, Summary
from trialweave_protocol.operations.weigh import ArmModels, Level, Numbers, Weigh, Weighing
from trialweave_protocol.plan.transport import Transport
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

LEAST_EFFECTIVE_SIZE = 10
NOTABLE_LOSS = 0.05  # of the people randomised, or of those in all the trials
_PEOPLE_PER_MODEL = 20  # at a target's site, which releases one average per 10 people


@dataclass(frozen=True)
class Setting:
    """What the first round has told."""

    options: Transport
    comparison: Comparison
    trials: Mapping[str, Summary]
    models: Answers[ArmModels]
    target_rows: Rows
    parts: Mapping[str, Summary]
    guarded: bool  # whether the target's sites apply the size rules
    small: SmallTrials | None = None
    membership: Numbers = ()

    def by_arm(self, trial: str) -> bool:
        options = self.options
        if options.missing_outcomes != "auto":
            return options.missing_outcomes == "weight"
        return options.curved and loses_many(self.trials[trial])


def loses_many(summary: Summary) -> bool:
    people = summary.participants
    lost = sum(band[0] for band in (people.lost_treated, people.lost_control) if band)
    return lost >= NOTABLE_LOSS * (people.n + lost)


@dataclass(frozen=True)
class Carried:
    target: Description
    weighings: dict[str, Weighing]
    left_out: dict[str, str]
    estimators: dict[str, Estimator]
    weights: Floats
    estimates: dict[str, ArmsEstimate]
    effective_size: int
    small: SmallTrials | None  # the pool that its anchor's weighing stands for

    @property
    def n(self) -> int:
        return sum(each.participants.n for each in self.weighings.values())


def carry(setting: Setting, within: Level | None = None) -> Steps[Carried]:
    options, comparison = setting.options, setting.comparison
    (target, answers), plain_arms = yield from together(
        _weighings(setting, within), _pool_arms(setting, within)
    )
    weighings, left_out = dict(answers.given), answers.reasons
    for name in [n for n, each in weighings.items() if each.relayed and n not in target.models]:
        left_out[name] = "its model singles out a person in the target"
        del weighings[name]
    small = setting.small
    if small and plain_arms and (anchor := small.pool.anchor) in weighings:
        weighings[anchor] = small.widened(weighings[anchor], plain_arms, target.means)
    else:
        small = None
    if not weighings:
        # Poor overlap is refused under the size rules too, as weights that single people out.
        if within is None and {Code.NO_OVERLAP, Code.TOO_SMALL} & {*answers.refused.values()}:
            raise poor_overlap(comparison, "no safe weights make them match its means", left_out)
        raise nobody_left(left_out)

    listed, terms = list(weighings.values()), len(comparison.rows.terms)
    bridge = Bridge.of(listed, target.means, comparison.spreads)
    if not any(each.reaches for each in listed):
        gaps = np.abs(least_gaps(bridge.gaps[:, :terms] / comparison.spreads))
        # A trial with no others was let stop short only so that it would tell its trend.
        if gaps.max() > MOST_GAP or len(setting.trials) == 1:
            furthest = comparison.rows.terms[int(gaps.argmax())]
            raise poor_overlap(comparison, f"no mixture of them reaches it in {furthest}", left_out)
    covariance = target.covariance
    if covariance is None:
        covariance = assumed_covariance(target, comparison, [w.trend for w in listed if w.trend])
    by_trial = estimators(weighings, target, covariance, bridge)

    # One set of weights, so that the adjusted estimators differ only in how they adjust.
    # The best estimator also decides for all of them how much the trials differ.
    best = by_trial["doubly_robust"]
    tau2, level = (best.heterogeneity(options.pooling, each) for each in (DIFFERENCE, LEVEL))
    masses = np.array([each.mass for each in listed])
    weights = masses / masses.sum() if masses.any() else best.weights(tau2)
    own = np.diag([1 / each.effective_size for each in listed])
    bridged = max(float(weights @ bridge.covariance @ weights), 0)
    size = round(1 / (float(weights @ own @ weights) + bridged))
    if size < LEAST_EFFECTIVE_SIZE:
        people = sum(each.participants.n for each in listed)
        symptom = f"weighted to it, their {people:,} people count as {size}"
        raise poor_overlap(comparison, symptom, left_out)
    plain, ratio = by_trial["unadjusted"], has_ratio(comparison.rows)
    estimates = {
        # It is about these trials' own people, so differences between the trials add no doubt.
        key: plain.combined(plain.sizes / plain.sizes.sum(), ratio)
        if each is plain
        else each.combined(weights, ratio, tau2, level)
        for key, each in by_trial.items()
    }
    return Carried(target, weighings, left_out, by_trial, weights, estimates, size, small)


def has_ratio(rows: Rows) -> bool:
    return rows.binary or rows.survival


def _weighings(
    setting: Setting, within: Level | None
) -> Steps[tuple[Description, Answers[Weighing]]]:
    options, comparison = setting.options, setting.comparison
    logistic, several = bool(setting.membership), len(setting.trials) > 1

    def weigh(target: Description, relayed: Mapping[str, object]) -> Steps[Answers[Weighing]]:
        request = Weigh(
            rows=comparison.rows,
            folds=options.folds,
            learners=options.candidates,
            restricted_mean=options.restricted_mean,
            target_means=target.means,
            target_size=target.n,
            features=target.features,
            tuned=options.weights == "flexible",
            membership=setting.membership,
            partial=several or bool(options.table or setting.small),
            within=within,
        )
        requests = {
            name: request.model_copy(
                update={"relayed": name in relayed, "by_arm": setting.by_arm(name)}
            )
            for name in setting.trials
        }
        return ask(requests)

    if options.table:
        target = published(comparison, options.curved)
        return target, (yield from weigh(target, {}))
    features = comparison.features() if options.curved else comparison.scaling()
    sizes = _sizes(setting, within)
    # Pooled logistic weights take no trial to the target by itself, so no model of one is averaged.
    chosen = [] if logistic and several else _relayed(setting, min(sizes.values(), default=0))
    models = {name: setting.models.signed[name] for name in chosen}
    request = Evaluate(
        rows=setting.target_rows,
        models=(),
        features=features,
        membership=() if several else setting.membership,
        within=within,
    )
    describing = evaluate(request, list(sizes), models)
    if options.curved or within:
        target = yield from describing
        return target, (yield from weigh(target, target.models))
    # The means are known from the first round, so both sides can work at once.
    known = Description(comparison.target.n, comparison.target.means, features)
    target, answers = yield from together(describing, weigh(known, models))
    return target, answers


def _pool_arms(setting: Setting, within: Level | None) -> Steps[PlainArms | None]:
    """A pool takes no part in subgroups."""
    if setting.small is None or within:
        return None
    return (yield from setting.small.arms(setting.comparison.rows, setting.options.restricted_mean))


def _sizes(setting: Setting, within: Level | None) -> dict[str, int]:
    """The number of people at each of the target's sites that has any, as their means tell."""
    rows, sizes = setting.target_rows, {}
    for name, summary in setting.parts.items():
        share = 1.0
        if within:
            shares = summary.means[np.isin(rows.terms, rows.terms_of([within.covariate]))]
            share = [1 - shares.sum(), *shares][within.level]
        sizes[name] = round(share * summary.participants.n)
    return {name: size for name, size in sizes.items() if size}


def _relayed(setting: Setting, people: int) -> list[str]:
    """The largest trials' models, as many as the target may average. The others need no relay."""
    names = [name for name in setting.trials if name in setting.models.given]
    if not setting.guarded:
        return names
    linear = not (setting.options.candidates or setting.comparison.rows.binary)
    names.sort(key=lambda name: -setting.trials[name].participants.n)
    return names[: people // (2 if linear else _PEOPLE_PER_MODEL)]
