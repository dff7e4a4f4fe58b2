"""An observational site's models, and how well its arms can be compared.

Why this is safe. The fitted rows' propensities and residuals stay here. Each model that leaves is
on the public axes, has at most one term per 10 people, none of them thin or with high leverage, is
the average of the folds' models, and has secret noise, which is a whole event in a cell with few.
The gate checks each basis again. Shares are in steps of at least 2k people of an arm. A balance is
withheld where its term is thin, is taken on clamped numbers with weights of at most 1, and has
noise of more than one person's part.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from trialweave_numerics.fusion.difference import fit_difference
from trialweave_numerics.fusion.nuisances import Fitted, Nuisances, fit_nuisances, plain_terms
from trialweave_numerics.hierarchical.axes import recentre_tails
from trialweave_numerics.hierarchical.vocabulary import Heights, vocabulary_of
from trialweave_numerics.likelihoods import pseudo_inverse, square_root
from trialweave_numerics.samples import Sample
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.observational import (
    BANDS,
    Balance,
    FitObservational,
    Network,
    ObservationalModels,
    Overlap,
)
from trialweave_protocol.wire import Floats
from trialweave_site.operations.context import Context
from trialweave_site.release.bases import clamped, thin_terms
from trialweave_site.release.blurring import noisy_cells
from trialweave_site.release.cells import event_size
from trialweave_site.release.coarsening import coarse_values, hiding_noise
from trialweave_site.release.policy import ROWS_PER_MODEL_TERM
from trialweave_site.release.steering import are_spread
from trialweave_site.release.strata import perturbed
from trialweave_site.release.surfaces import releasable_columns
from trialweave_site.release.whole_site import most_terms

FEWEST_COMPARABLE = 20  # as an effective size; with fewer, the arms are as good as separate
FINEST_SHARES = 200


def fit_observational(request: FitObservational, context: Context) -> ObservationalModels:
    cohort, policy = context.cohort, context.policy
    if not request.rows.observational:
        raise Refusal(Code.NOT_PERMITTED, "these rows are a trial's")
    most_terms(cohort)
    fit = context.remember(nuisances, request.axes)
    if not fit.noise > 1e-20 * cohort.outcome.var():
        raise Refusal(Code.NOT_ESTIMABLE, "the outcome has no noise")
    covariates = context.remember(clamped_sample, request.axes).covariates
    prognosis = _model(fit.prognosis, fit.noise, covariates[fit.searched], context, "prognosis")
    answer = ObservationalModels(
        prognosis=_with_cell_noise(prognosis, np.ones(len(cohort)), covariates, context),
        noise=float(f"{fit.noise:.2g}"),
    )
    if fit.log_odds is None:
        return answer
    overlap = _overlap(fit, context)
    answer = answer.model_copy(
        update={"overlap": overlap, "balance": _balance(fit, covariates, context)}
    )
    comparable = are_spread(np.abs(fit.contrast), cohort, policy)
    if not comparable or overlap.effective_size < FEWEST_COMPARABLE:
        return answer

    update: dict[str, object] = {"difference": _difference(request, fit, context)}
    if request.propensity:
        noise = 1 / np.mean(fit.contrast**2)
        update["propensity"] = _model(
            fit.log_odds, noise, covariates[fit.searched], context, "propensity"
        )
    if request.hidden_units and (network := _network(request, fit, context)):
        update["inputs"], update["network"] = network
    return answer.model_copy(update=update)


def nuisances(context: Context, axes: tuple[Axis, ...]) -> Nuisances:
    """Of a trial too, whose chance of treatment is known."""
    return fit_nuisances(
        vocabulary_of(axes),
        context.remember(clamped_sample, axes),
        context.cohort.cluster,
        not context.cohort.rows.observational,
        partial(_usable, context=context),
        context.seed("nuisances"),
    )


def clamped_sample(context: Context, axes: tuple[Axis, ...]) -> Sample:
    cohort = context.cohort
    covariates = np.array(clamped(cohort, context.policy), order="F")
    for held, values, axis in zip(covariates.T, cohort.covariates.T, axes, strict=True):
        held[:] = recentre_tails(values, held, axis)
    return replace(cohort.sample(), covariates=covariates)


def _usable(terms: Sequence[Term], context: Context) -> list[Term]:
    cohort = context.cohort
    design = Heights(cohort.covariates).design(terms)
    most = max(len(cohort) // ROWS_PER_MODEL_TERM, 1)
    kept = releasable_columns(design, cohort.treated, context.policy, most)
    return [(), *(term for term, keep in zip(terms, kept, strict=True) if keep and term)]


def _difference(request: FitObservational, fit: Nuisances, context: Context) -> PortableModel:
    count, treated = len(request.rows.moderators), context.cohort.treated
    moderators = context.remember(clamped_sample, request.axes).covariates[:, :count]
    model = fit_difference(
        vocabulary_of(request.axes[:count]),
        moderators,
        fit,
        partial(thin_terms, treated=treated[fit.searched], policy=context.policy),
        partial(_usable, context=context),
        context.random("difference"),
    )
    model = _with_cell_noise(model, fit.contrast, moderators, context)
    return _with_noise(model, model.covariance_root @ model.covariance_root.T, context, "effect")


def _model(
    fitted: Fitted, noise: float, covariates: Floats, context: Context, purpose: str
) -> PortableModel:
    """It carries no covariance, since it only adjusts or ranks other sites' people."""
    basis, root = Basis(terms=tuple(fitted.terms)), np.zeros((len(fitted.terms), 1))
    design = basis.evaluate(covariates)
    covariance = noise * pseudo_inverse(design.T @ design) * len(design) / len(context.cohort)
    model = PortableModel(basis=basis, coefficients=fitted.coefficients, covariance_root=root)
    return _with_noise(model, covariance, context, purpose)


def _with_cell_noise(
    model: PortableModel, multiplier: Floats, covariates: Floats, context: Context
) -> PortableModel:
    """Moved as least squares would be, since the terms are known only after the fit."""
    terms, root = model.basis.terms, model.covariance_root
    cells = [*noisy_cells(terms, covariates, context.cohort, context.policy, context.random)]
    if not cells:
        return model
    design = model.basis.evaluate(covariates) * multiplier[:, None]
    shifts = np.array([cell.direction @ design for cell in cells])
    shifts = shifts @ pseudo_inverse(design.T @ design)
    values = model.coefficients + np.array([cell.draw for cell in cells]) @ shifts
    if root.any():
        root = square_root(root @ root.T + shifts.T @ shifts).T
    return model.model_copy(update={"coefficients": values, "covariance_root": root})


def _with_noise(
    model: PortableModel, covariance: Floats, context: Context, purpose: str
) -> PortableModel:
    if not context.policy.guarded:
        return model
    random = context.random(f"coarsen {purpose} {model.basis.digest()}")
    values = coarse_values(model.coefficients, covariance, len(context.cohort), random)
    return model.model_copy(update={"coefficients": values})


def _network(
    request: FitObservational, fit: Nuisances, context: Context
) -> tuple[Basis, Network] | None:
    """It learns from perturbed outcomes, and loses any unit that is mostly about one person."""
    from trialweave_numerics.fusion.network import fit_network

    sample, policy, rows = (
        context.remember(clamped_sample, request.axes),
        context.policy,
        fit.searched,
    )
    inputs = Basis(terms=tuple(_usable([(), *plain_terms(vocabulary_of(request.axes))], context)))
    # Each unit has a weight on every term and one in each head, and the heads have intercepts.
    units = min(
        request.hidden_units, (len(rows) // ROWS_PER_MODEL_TERM - 2) // (len(inputs.terms) + 2)
    )
    if units < 1:
        context.withheld.append("a network would have over one weight per 10 people")
        return None
    design, treatment = inputs.evaluate(sample.covariates[rows]), sample.treatment[rows]
    by_arm = np.hstack([design, treatment[:, None] * design])
    random = context.random(f"network {request.substance()}")
    outcome = perturbed(sample.outcome[rows], by_arm, event_size(context.cohort), policy, random)
    network = fit_network(design, treatment, outcome, units, random)
    hidden = np.column_stack([design[:, 0], np.tanh(design @ network.loadings)])
    kept = releasable_columns(hidden, treatment == 1, policy, units + 1)
    return inputs, Network(
        loadings=network.loadings * kept[1:],
        control=network.control * kept,
        treated=network.treated * kept,
    )


def _overlap(fit: Nuisances, context: Context) -> Overlap:
    treated, k = context.cohort.treated, context.policy.smallest_cell

    def shares(propensity: Floats) -> tuple[float, ...]:
        steps = min(len(propensity) // (2 * k), FINEST_SHARES) or 1
        below = np.histogram(propensity, BANDS, (0, 1))[0].cumsum() / len(propensity)
        return tuple((np.diff(np.round(below * steps), prepend=0) / steps).round(3).tolist())

    size = float(f"{4 * fit.contrast @ fit.contrast:.2g}")
    return Overlap(
        treated=shares(fit.propensity[treated]),
        control=shares(fit.propensity[~treated]),
        effective_size=2 * k * int(size // (2 * k)),
    )


def _balance(fit: Nuisances, covariates: Floats, context: Context) -> dict[str, Balance]:
    cohort, policy, found = context.cohort, context.policy, {}
    columns = cohort.rows.expand(covariates)
    arms = np.array([cohort.treated, ~cohort.treated], dtype=np.float64)
    weights = np.array([arms, arms * np.abs(fit.contrast)])  # before and after × arm × people
    squared = np.square(weights)
    for term, column in zip(cohort.rows.terms, columns.T, strict=True):
        known = ~np.isnan(column)
        values, totals = column[known], weights @ known
        # Weights are at most 1, so an arm's total counts people.
        if totals.min() < policy.smallest_cell or not np.ptp(values):
            continue
        if thin_terms(values[:, None], cohort.treated[known], policy)[0]:
            continue
        centred = np.where(known, column - values.mean(), 0)
        means = weights @ centred / totals
        within = np.mean(arms @ centred**2 / totals[0] - means[0] ** 2)
        gaps = means @ [1, -1] / np.sqrt(max(within, 1e-4 * values.var()))
        if policy.guarded:
            random = context.random(f"balance {term}")
            gaps += [hiding_noise(part, random) for part in (squared @ known / totals**2).max(1)]
        found[term] = Balance(before=round(gaps[0], 3), after=round(gaps[1], 3))
    return found
