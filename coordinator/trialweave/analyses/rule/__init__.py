"""Whom to treat: a small tree from the default CATE learner, judged on people who were held out.

The learner's permits are for a secret two thirds of each trial, so it never sees the others.
"""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from trialweave.analyses.cate.allocation import ask_allocation, with_allocation
from trialweave.analyses.cate.descriptions import conditions
from trialweave.analyses.cate.hierarchical import learn_effect
from trialweave.analyses.cate.hierarchical_result import hierarchical_result
from trialweave.analyses.cate.interpretation import interpret
from trialweave.analyses.cate.ranges import within_range
from trialweave.analyses.cate.small_trials import overall_effect
from trialweave.analyses.cate.survey import take_survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import Estimate, TrialResult, scale_fields
from trialweave.analyses.rule.judging import JUDGING_SHARE, judge
from trialweave.analyses.rule.result import (
    OVER_ALL,
    OVER_NONE,
    OVER_RANDOM,
    Leaf,
    Result,
    predict,
    treats,
)
from trialweave.analyses.steps import Failure, Steps, together
from trialweave_numerics.trees.policy import best_rule
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.permits import Permit
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.rule import Rule
from trialweave_protocol.policies import LEARNING_SHARE

__all__ = ["Result", "analyse", "predict", "treats"]

FEWEST_PEOPLE = 150  # of whom 50 are held out
MOST_COVARIATES = 6  # that the tree may cut: those on which the fitted effect depends most
LEAST_GAIN = 0.1  # for a question to be worth asking, in standard errors of the overall effect


def analyse(options: Rule, plan: Plan, federation: Federation) -> Steps[Result]:
    rows, gain, roster = options.rows(plan), options.gain(plan), federation.roster
    survey, whole = (yield from take_survey(federation)), federation.permit(SumAverage, rows)
    counted = roster.answering(whole)
    if (people := roster.people(rows, counted)) < FEWEST_PEOPLE:
        raise Failure(
            f"A rule needs {FEWEST_PEOPLE} people, so that some can be held out to judge it, and "
            f'there are {people}. Use a wider cohort, or method = "subgroups".'
        )
    (_, allocation), ((findings, steering), overall) = yield from together(
        ask_allocation(federation), _learn(federation, whole)
    )
    learnt = hierarchical_result(options.learner, survey, federation, findings)
    # Its other warnings are of tests and of trials' own models, which a rule does not have.
    learnt = with_allocation(learnt.but(warnings=[]), survey, allocation)
    model, crowd, names = learnt.shared, findings.crowd, list(rows.covariates)
    assert model
    used = [*map(names.index, interpret(learnt, survey).importance)][:MOST_COVARIATES]
    rule = best_rule(
        {place: survey.axes[place] for place in used},
        crowd.heights.covariates,
        crowd.people,
        gain * model.effect(crowd.heights.covariates) - options.threshold,
        options.share,
        LEAST_GAIN * findings.opening.overall.se,
    )
    judged = yield from judge(steering, findings, model, rule, gain, options.threshold)
    gains = judged.gains(rationed=options.share < 1)
    axes = dict(zip(names, survey.axes, strict=True))
    unseen = [name for name, axis in axes.items() if not (axis.levels or axis.quantiles)]
    result = Result(
        method=options.method,
        measure=learnt.measure,
        n=people,
        sites_used=roster.sites_of(counted),
        sites_pooled=roster.sites_of(name for name, each in counted.items() if not each.large),
        sites_left_out={n: why for n, why in learnt.sites_left_out.items() if n not in counted},
        warnings=learnt.warnings + [_UNSEEN + ", ".join(unseen)] * bool(unseen),
        estimates={"overall": overall, **gains},
        trials={
            name: TrialResult.of(roster.standings[name], rows)
            for name, each in counted.items()
            if each.large
        },
        verdict=verdict(gains, gain * overall.estimate > options.threshold),
        leaves=[
            Leaf(**dict(group), box=box, conditions=conditions(box, rows), treat=treat)
            for (box, treat), group in zip(rule, judged.by_leaf(), strict=True)
        ],
        share_treated=float(np.round(judged.shares @ judged.treats, 6)),
        held_out=round(roster.everyone(rows, counted) * (1 - LEARNING_SHARE)),
        incomplete=[name for name, axis in axes.items() if axis.blanks],
        model=model,
        average_prognosis=learnt.average_prognosis,
        **judged.curves(),
        **scale_fields(federation, whole),
    )
    return within_range(result, rows.scale.bound, "leaves", "calibration")


def _learn(federation: Federation, whole: Permit) -> Steps[list[Any]]:
    """Like `ask_allocation` it starts with the survey, so that they keep in step."""
    learning = learn_effect((yield from take_survey(federation)), federation, JUDGING_SHARE)
    return (yield from together(learning, overall_effect(federation, whole)))


_UNSEEN = (
    "The rule cannot use a number that is constant, or that no trial is large enough to show: "
)


def verdict(gains: Mapping[str, Estimate], helps: bool) -> Literal["rule", "all", "none", "random"]:
    """Where not everyone can be treated, the rival is treating as many at random.

    If the rule beats neither rival, all the people say more than a third of them on whether the
    treatment `helps` on average.
    """
    rival, nobody = gains.get(OVER_RANDOM, gains[OVER_ALL]), gains[OVER_NONE]
    if not (nobody.se and rival.se):
        return "all" if nobody.se else "none"
    if min(rival.lower, nobody.lower) > 0:
        return "rule"
    if nobody.lower <= 0 and (rival.lower > 0 or not helps):
        return "none"
    return "random" if OVER_RANDOM in gains else "all"
