"""An observational site's models and how well its arms compare, and a trial's likeliest modifiers.

Why this is safe. Propensities and residuals stay here. Every search sees only shifted outcomes or
treatments, and may name only terms on the public axes that released figures show to be common
enough. The gate then blurs each model's coefficients. Whether the arms overlap is decided on a
blurred count.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from trialweave_numerics.fusion.difference import Usable, fit_difference, likeliest_modifiers
from trialweave_numerics.fusion.nuisances import (
    FOLDS,
    SEARCHED,
    Residuals,
    cross_fit,
    cross_fitted_chance,
    log_odds,
    outcome_terms,
    plain_terms,
    propensity_terms,
)
from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_numerics.regression import expit
from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary, library_of
from trialweave_numerics.terms.reference import reference_of
from trialweave_numerics.terms.search import orthonormal
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.operations.observational import (
    BANDS,
    MOST_PROPOSED,
    MOST_TERMS,
    FitObservational,
    ProposeModifiers,
)
from trialweave_protocol.policies import PEOPLE_PER_FIGURE
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.common_terms import common_terms
from trialweave_site.unreleased import (
    Counts,
    Deciding,
    Estimates,
    Fit,
    Means,
    Shifted,
    SmallModel,
    Unreleased,
)

# As an effective size, and as a share of what arms of these sizes could give. With less, the arms
# are as good as separate.
FEWEST_COMPARABLE, LEAST_OVERLAP = 20, 0.03
FEWEST_IN_A_TERM = 10
FEWEST_TO_PROPOSE = 100


def fit_observational(request: FitObservational, cohort: Cohort) -> Deciding:
    library, people = library_of(request.axes), sum(request.sizes)
    heights, folds, treatment = (
        BasisEvaluator(cohort.covariates),
        cohort.folds(FOLDS),
        cohort.treatment,
    )
    room = min(cohort.room, people // PEOPLE_PER_FIGURE) + 2
    most, part = min(room // 2, MOST_TERMS), _residual_part(library, cohort)
    usable = partial(_usable, library=library, people=people, most=most)
    outcome = cohort.outcome + (yield Shifted(min(room, MOST_TERMS), part))
    confounding, (centred, contrast) = plain_terms(library), np.zeros((2, len(cohort)))
    if request.two_arms:
        shift = yield Shifted(most, of_outcome=False)
        found = propensity_terms(library, cohort.covariates, treatment, shift)
        confounding = list(dict.fromkeys([*found, *confounding]))
        chance = cross_fitted_chance(heights.design([(), *confounding]), treatment, folds)
        centred, contrast = treatment - treatment.mean(), treatment - chance
    prognostic, modifiers = outcome_terms(
        library,
        cohort.covariates,
        centred,
        outcome,
        heights.design(confounding),
        cohort.rows.scale.bounded,
    )
    terms = list(dict.fromkeys([(), *prognostic, *confounding]))
    modifying = heights.design([(), *modifiers])
    residuals = cross_fit(heights.design(terms), modifying, centred, contrast, outcome, folds)
    terms = usable(_by_strength(terms, heights, outcome - centred * residuals.effect))
    untreated = cohort.outcome - centred * residuals.effect
    answer: dict[str, Unreleased] = {
        "prognosis": _least_squares(terms, heights.design(terms), untreated, part),
        "residuals": Means(["residual"], residuals.errors[:, None], of_outcome=True),
    }
    if not request.two_arms:
        return answer

    information = Counts(["squared overlap weights"], [round(float(contrast @ contrast))])
    answer |= {"information": information, "arms": _arms(library, cohort, contrast)}
    best = 4 * request.sizes[0] * request.sizes[1] / people
    if 4 * (yield information)[0] < max(FEWEST_COMPARABLE, LEAST_OVERLAP * best):
        return answer
    difference = _difference(request, cohort, residuals, modifiers, usable, part)
    named = _usable(confounding, library, people, MOST_TERMS)
    answer |= {"difference": difference, "propensity": _propensity(named, heights, treatment)}
    # Each unit has a weight on every input and one in each head, and the heads have intercepts.
    inputs = _usable(plain_terms(library), library, people, room)
    left = room - len(terms) - len(difference.basis.terms) - 2
    if (units := min(left // (len(inputs) + 2), request.hidden_units)) > 0:
        answer["network"] = _network(inputs, heights, cohort, outcome, units, part)
    return answer


def propose_modifiers(request: ProposeModifiers, cohort: Cohort) -> Deciding:
    # Where anything is blurred the room decides, and it follows from released sizes.
    if not cohort.room or len(cohort) < FEWEST_TO_PROPOSE / 2:
        return {}
    library, heights = library_of(request.axes), BasisEvaluator(cohort.covariates)
    most, part = min(cohort.room + 4, MOST_PROPOSED), _residual_part(library, cohort)
    outcome = cohort.outcome + (yield Shifted(most, part))
    contrast, chance = cohort.treatment - cohort.chance, cohort.chance[:, None]
    prognostic, found = outcome_terms(
        library, cohort.covariates, contrast, outcome, chance, cohort.rows.scale.bounded
    )
    span = orthonormal(np.hstack([chance, heights.design([(), *prognostic])]))
    outcome = outcome - span @ (outcome @ span)
    moderating = library_of(request.axes[: request.moderators])
    ranked = likeliest_modifiers(moderating, cohort.covariates, contrast, outcome, found)
    terms = [(), *(yield from common_terms(ranked[: 4 * most], cohort, heights))][:most]
    design = heights.design(terms) * contrast[:, None]
    return {
        "effect": _least_squares(terms, design - span @ (span.T @ design), cohort.outcome, part)
    }


def _residual_part(library: TermLibrary, cohort: Cohort) -> float:
    """Whoever knows the covariates can be kept only from what they leave unexplained."""
    outcome = cohort.outcome[SEARCHED]
    lines = BasisEvaluator(cohort.covariates[SEARCHED]).design([(), *library.lines])
    span = orthonormal(np.column_stack([lines, cohort.treatment[SEARCHED]]))
    return max(
        cohort.part_in(outcome - span @ (outcome @ span)), cohort.part_in(cohort.outcome) / 2
    )


def _usable(terms: Sequence[Term], library: TermLibrary, people: int, most: int) -> list[Term]:
    """The intercept, and the first terms that enough people have, going by the public axes."""
    terms = list(dict.fromkeys([(), *terms]))
    design = reference_of(library).design(terms)
    shares = np.mean(design != np.median(design, axis=0), axis=0)
    common = [
        t for t, share in zip(terms, shares, strict=True) if share * people >= FEWEST_IN_A_TERM
    ]
    return [(), *common][:most]


def _by_strength(terms: list[Term], heights: BasisEvaluator, outcome: Floats) -> list[Term]:
    design = heights.design(terms)[SEARCHED]
    inverse = _inverse(design)
    strength = (inverse @ (outcome[SEARCHED] @ design)) ** 2 / np.diag(inverse)
    return [terms[place] for place in np.argsort(-strength, kind="stable")]


def _inverse(design: Floats) -> Floats:
    """With a ridge of a hundredth of a person, since no term is larger than 1."""
    return pseudo_inverse(
        design.T @ design + np.diag(np.arange(design.shape[1]).clip(1e-7, 1) / 100)
    )


def _least_squares(terms: list[Term], design: Floats, outcome: Floats, part: float) -> SmallModel:
    """It carries no sampling error, since it only adjusts or names terms."""
    influence = design @ _inverse(design)
    return _model(terms, outcome @ influence, influence, part)


def _model(terms: list[Term], values: Floats, influence: Floats, part: float) -> SmallModel:
    return SmallModel(Basis(terms=tuple(terms)), _blurred(values, influence, part))


def _blurred(values: Floats, influence: Floats, part: float) -> Estimates:
    return Estimates.linear(Fit(values, np.zeros((len(values),) * 2), influence), part)


def _propensity(terms: list[Term], heights: BasisEvaluator, treatment: Floats) -> SmallModel:
    design = heights.design(terms)
    coefficients = log_odds(design, treatment)
    chance = expit(design @ coefficients)
    influence = design @ _inverse(design * np.sqrt(chance * (1 - chance))[:, None])
    fit = Fit(coefficients, np.zeros((len(terms),) * 2), influence * (treatment - chance)[:, None])
    return SmallModel(Basis(terms=tuple(terms)), Estimates.linear(fit, of_outcome=False))


def _difference(
    request: FitObservational,
    cohort: Cohort,
    residuals: Residuals,
    modifiers: list[Term],
    usable: Usable,
    part: float,
) -> SmallModel:
    count = len(request.rows.moderators)
    moderators, random = cohort.covariates[:, :count], np.random.default_rng(cohort.seed)
    library, binary = library_of(request.axes[:count]), cohort.rows.scale.binary
    model = fit_difference(library, moderators, residuals, modifiers, binary, usable, random)
    covariance = model.covariance_root @ model.covariance_root.T
    design = model.basis.evaluate(moderators) * residuals.contrast[:, None]
    # A posterior mean moves with the data as its covariance says.
    fit = Fit(model.coefficients, covariance, design @ covariance / max(residuals.noise, 1e-100))
    estimates = Estimates(design, Estimates.linear(fit).refit, part, covariance_shifts=True)
    return SmallModel(model.basis, estimates, model.approximation_variance)


def _network(
    inputs: list[Term],
    heights: BasisEvaluator,
    cohort: Cohort,
    outcome: Floats,
    units: int,
    part: float,
) -> Unreleased:
    """It learns from the shifted outcomes, and each unit is then blurred given the others."""
    from trialweave_numerics.fusion.network import fit_network, influences

    design, random = heights.design(inputs), np.random.default_rng(cohort.seed)
    rows = design[SEARCHED], cohort.treatment[SEARCHED], outcome[SEARCHED]
    loadings, heads = fit_network(*rows, units, random)
    unfitted = ((0, len(cohort) - len(rows[0])), (0, 0))
    *of_units, of_heads = (np.pad(each, unfitted) for each in influences(*rows, loadings, heads))
    return {
        "hidden": [_model(inputs, *pair, part) for pair in zip(loadings.T, of_units, strict=True)],
        "heads": _blurred(heads.ravel(), of_heads, part),
    }


def _arms(library: TermLibrary, cohort: Cohort, contrast: Floats) -> list[Unreleased]:
    """Numbers are taken about their public medians, and a missing level is no level."""
    rows, weight = cohort.rows, np.abs(contrast)[:, None]
    numbers = np.array(
        [not each.levels for name, each in rows.covariates.items() for _ in each.terms(name)]
    )
    typical = np.array([[np.median(shapes.typical) for shapes in library.shapes]])
    columns = cohort.columns()
    columns = np.where(numbers, columns - rows.expand(typical), np.nan_to_num(columns))
    bands = np.minimum((cohort.treatment - contrast) * BANDS, BANDS - 1).astype(np.intp).clip(0)
    return [
        {
            "bands": Counts(
                [f"band {band} of the chance of treatment in arm {arm}" for band in range(BANDS)],
                np.bincount(bands[among], minlength=BANDS),
            ),
            "plain": Means([f"{term} arm {arm}" for term in rows.terms], columns, among),
            "weighted": Means(
                [f"weighted {term} arm {arm}" for term in ["", *rows.terms]],
                np.hstack([weight, weight * columns]),
                among,
            ),
        }
        for arm in range(rows.arms)
        for among in [cohort.arm == arm]
    ]
