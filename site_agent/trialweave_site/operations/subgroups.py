"""A trial's part in the subgroups' total: the likelihood of its regression, level by level."""

from dataclasses import replace

import numpy as np

from trialweave_numerics.likelihoods import Outcomes, expand, penalised_mode
from trialweave_protocol.layout import has_pseudo_values
from trialweave_protocol.operations.subgroups import Grouping, LevelSums, SubgroupScores
from trialweave_protocol.wire import Floats, Integers
from trialweave_site.cohort.at_the_horizon import at_the_horizon
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.design import Design
from trialweave_site.cohort.mixed_model import mixed_model, modelled
from trialweave_site.unreleased import Total


def subgroup_scores(request: SubgroupScores, cohort: Cohort) -> Total:
    sums = [_sums(request, grouping, cohort) for grouping in request.groupings]
    return Total(np.concatenate([figures for each in sums for figures in each]))


def _sums(request: SubgroupScores, grouping: Grouping, cohort: Cohort) -> LevelSums:
    # The test does not change from one round to the next.
    common = (request.overall,) * len(grouping.effects)
    fixed = grouping.model_copy(update={"effects": common, "information": ()})
    level, count = _levels(cohort, grouping), len(grouping.effects)
    members, arms = np.eye(count + 1)[level, :count], np.eye(2)[cohort.arm].T
    at = expand(*_regression(cohort, grouping, request.overdispersion), np.array(grouping.effects))
    meat = clusters = events = np.zeros(0)
    if request.robust:
        bread = np.diag([1 / each if each else 0.0 for each in grouping.information])
        meat = np.diag(at.meat(bread, halved=grouping.sparse))
    counted = float(cohort.trial not in request.one_armed)
    if request.counts_events:
        events = counted * (arms * cohort.summands @ members).ravel()
    if request.rows.cluster:
        clusters = counted * np.array([len(set(cohort.cluster[level == n])) for n in range(count)])
    everyone = cohort.remember(modelled)
    people = np.eye(2)[everyone.arm].T @ np.eye(count + 1)[_levels(everyone, grouping), :count]
    return LevelSums(
        counted * people.ravel(),
        events,
        clusters,
        at.score,
        np.diag(at.information),
        meat,
        *cohort.remember(_interaction, fixed, request.overdispersion, request.robust),
    )


def _levels(cohort: Cohort, grouping: Grouping) -> Integers:
    """Whoever lacks the moderator is at one level more."""
    values = cohort.covariates[:, list(cohort.rows.covariates).index(grouping.moderator)]
    level = np.searchsorted(grouping.cuts, values, "right") if grouping.cuts else values
    return np.where(np.isnan(values), len(grouping.effects), level).astype(np.intp)


def _unadjusted(cohort: Cohort) -> Design:
    rows = cohort.rows.model_copy(update={"covariates": {}, "auxiliary": ()})
    people = replace(cohort.randomised(), rows=rows, memory={})
    design = Design.of(replace(people, covariates=people.covariates[:, :0]).split())
    if not has_pseudo_values(rows):
        return design
    # Censoring may differ between levels, so the pseudo-values are not unadjusted.
    values = cohort.remember(at_the_horizon)
    return replace(design, outcomes=replace(design.outcomes, values=values))


def _regression(
    cohort: Cohort, grouping: Grouping, overdispersion: float
) -> tuple[Floats, Outcomes]:
    """Each level is a stratum with its own effect, as if it were analysed by itself."""
    design, level = cohort.remember(_unadjusted), _levels(cohort, grouping)
    count = len(grouping.effects)
    outcomes = replace(
        design.outcomes,
        stratum=cohort.stratum * (count + 1) + level,
        conditional=grouping.sparse or bool(cohort.rows.strata),
        overdispersion=overdispersion,
    )
    if not cohort.rows.visits:
        return np.eye(count + 1)[level, :count] * design.columns[:, :1], outcomes
    everyone = cohort.randomised()
    level = _levels(everyone, grouping)
    model = mixed_model(everyone, outcomes, everyone.stratum * (count + 1) + level)
    columns = np.eye(count + 1)[level, :count] * everyone.treatment[:, None]
    return model.regression(columns, count, model.chosen)


def _interaction(
    cohort: Cohort, grouping: Grouping, overdispersion: float, robust: bool
) -> tuple[Floats, Floats]:
    """Rao's scores for the levels' effects where the trial has one of its own, and their
    covariances. A sparse trial cannot fit its own, so that is only projected out."""
    start, ones = np.array(grouping.effects), np.ones((len(grouping.effects), 1))
    own = ones[:, : 0 if grouping.sparse else 1]
    columns, outcomes = _regression(cohort, grouping, overdispersion)
    at, _ = penalised_mode(columns, outcomes, start, own, np.zeros(own.shape[1]))
    whole = max(float(at.information.sum()), 1e-12)
    beyond = np.eye(len(start)) - at.information @ ones @ ones.T / whole
    covariance = at.meat(own @ own.T / whole, halved=True) if robust else at.information
    return beyond @ at.score, (beyond @ covariance @ beyond.T)[np.tril_indices(len(start), -1)]
