"""Moments of the covariates, and of other trials' models over them."""

import numpy as np

from trialweave_numerics.regression import mean_outcome
from trialweave_protocol.operations.summarise import Evaluate, Evaluation, Summarise, Summary
from trialweave_site.operations.context import Context
from trialweave_site.release.bases import coarse_root
from trialweave_site.release.cells import participants
from trialweave_site.release.steering import singles_out


def summarise(request: Summarise, context: Context) -> Summary:
    columns = context.cohort.columns()
    fewest = 2 * context.policy.smallest_cell
    withheld = np.count_nonzero(~np.isnan(columns), axis=0) < fewest
    columns[:, withheld] = 0
    return Summary(
        participants=participants(context.cohort, context.policy),
        means=np.nanmean(columns, axis=0),
        deviations=np.nanstd(columns, axis=0),
        withheld=tuple(np.compress(withheld, request.rows.terms)),
    )


def evaluate(request: Evaluate, context: Context) -> Evaluation:
    columns, policy = context.cohort.columns(), context.policy
    n = len(columns)
    policy.require(2 * len(context.received) <= n, "more averages than people")
    treated, control = (
        np.column_stack(
            [mean_outcome(getattr(arms, arm), columns, arms.logistic) for arms in context.received]
        )
        for arm in ("treated", "control")
    )
    withheld = np.any(
        [singles_out(each, policy) for each in (treated, control, treated - control)], axis=0
    )
    treated[:, withheld] = control[:, withheld] = 0

    joint = np.hstack([columns, treated - control])
    deviations = np.where(np.ptp(joint, axis=0) > 0, joint.std(axis=0, ddof=1), 0)
    standardised = (joint - joint.mean(axis=0)) / np.where(deviations > 0, deviations, np.inf)
    root = coarse_root(standardised, policy)
    # The rows that carry most are kept, which for nearly linear models is nearly everything.
    strongest = np.argsort(-np.square(root).sum(axis=1), kind="stable")[: policy.most_columns(n)]
    return Evaluation(
        n=n,
        withheld=tuple(np.flatnonzero(withheld).tolist()),
        treated=treated.mean(axis=0),
        control=control.mean(axis=0),
        deviations=deviations,
        correlation_root=root[np.sort(strongest)].T / np.sqrt(n - 1),
    )
