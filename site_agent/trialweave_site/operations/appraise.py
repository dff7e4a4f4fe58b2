"""A trial's part in the diagnostics: two small models, then effects in groups that others rank."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from trialweave_numerics.hierarchical.vocabulary import vocabulary_of
from trialweave_numerics.regression import with_intercept
from trialweave_numerics.scoring import joint_fit, sequential_scores
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.appraise import GROUPS, Sketch, Sketches, Stratified, Stratify
from trialweave_protocol.operations.surfaces import Propose
from trialweave_protocol.wire import Floats, Integers
from trialweave_site.operations.context import Context
from trialweave_site.operations.surfaces import propose
from trialweave_site.release.bases import clamped
from trialweave_site.release.cells import event_size
from trialweave_site.release.strata import bounded, perturbed, ranked_groups, strata
from trialweave_site.release.surfaces import releasable_columns
from trialweave_site.release.whole_site import most_terms

MOST_SKETCHED = 40  # terms in each model
FINEST_SHARES = 100


def sketch(request: Sketch, context: Context) -> Sketches:
    cohort, policy = context.cohort, context.policy
    most, covariates = min(most_terms(cohort), MOST_SKETCHED), clamped(cohort, policy)
    proposed = propose(Propose(rows=request.rows, axes=request.axes, runners_up=False), context)

    def releasable(own: Sequence[Term]) -> Basis:
        terms = list(dict.fromkeys([*own, *vocabulary_of(request.axes).lines]))
        for values in (cohort.covariates, covariates):
            # Later terms are needed only in place of earlier ones.
            for count in (most, len(terms)):
                design = Basis(terms=tuple(terms[:count])).evaluate(values)
                kept = releasable_columns(design, cohort.treated, policy, most)
                if kept.all() or count >= len(terms):
                    break
            kept[1:] &= np.ptp(design[:, 1:], axis=0) > 0
            terms = list(compress(terms, kept))
        return Basis(terms=tuple(terms))

    bases = releasable(proposed.prognosis.terms), releasable(proposed.effect.terms)
    baseline, effect = (basis.evaluate(covariates) for basis in bases)
    # The treatment itself, not its contrast, so that the first model is of the controls' outcome.
    design = np.hstack([baseline, cohort.treatment[:, None] * effect])
    random = context.random(f"sketch {request.substance()}")
    outcome = perturbed(cohort.outcome, design, event_size(cohort), policy, random)
    fit = joint_fit(baseline, effect, cohort.treatment, outcome)
    models = [
        PortableModel(basis=basis, coefficients=part, covariance_root=np.zeros((len(part), 1)))
        for basis, part in zip(bases, (fit.baseline, fit.effect), strict=True)
    ]
    return Sketches(
        baseline=models[0],
        effect=models[1],
        noise=float(f"{fit.noise:.2g}"),
        shares=tuple(
            _shares(values, levels, policy.smallest_cell)
            for values, levels in zip(cohort.covariates.T, cohort.rows.levels, strict=True)
        ),
    )


def stratify(request: Stratify, context: Context) -> Stratified:
    cohort, policy = context.cohort, context.policy
    fewest = 2 * GROUPS * max(policy.smallest_cell, 2)
    part: Integers = np.zeros(len(cohort), dtype=np.intp)
    if request.scores:
        covariates = clamped(cohort, policy)
        effect, baseline = (score.evaluate(covariates) for _, score in request.scores)
    else:
        random = context.random("parts")
        part, effect, baseline = sequential_scores(cohort.sample(), cohort.cluster, random)
        scored = part > 0
        cohort, part = cohort.take(scored), part[scored]
        effect, baseline = effect[scored], baseline[scored]
    if len(cohort) < fewest:
        return Stratified()

    # Adjusting makes the groups' effects more precise. Randomisation keeps them valid regardless.
    adjusters = np.column_stack([bounded(score, policy)[0] for score in (baseline, effect)])
    adjusters -= adjusters.mean(axis=0)
    contrast = cohort.treatment - cohort.probability
    fit = joint_fit(with_intercept(adjusters), with_intercept(adjusters), contrast, cohort.outcome)
    residual = cohort.outcome - adjusters @ fit.baseline[1:]
    random = context.random(f"stratify {request.substance()}")
    by_effect, by_baseline = (
        strata(cohort, ranked_groups(score, part, random), score, residual, policy, random)
        for score in (effect, baseline)
    )
    return Stratified(by_effect=by_effect, by_baseline=by_baseline)


def _shares(values: Floats, levels: int, smallest_cell: int) -> tuple[float, ...]:
    """One step of a share is at least twice the smallest cell, so no count follows from it."""
    counts = [
        *(np.count_nonzero(values == level) for level in range(levels)),
        np.isnan(values).sum(),
    ]
    steps = min(len(values) // (2 * smallest_cell), FINEST_SHARES) or 1
    return tuple((np.round(np.array(counts) / len(values) * steps) / steps).round(3).tolist())
