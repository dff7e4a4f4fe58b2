"""Which terms the sites are asked about: a first dictionary, a refined one, and what may vary."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from trialweave_numerics.hierarchical.averaging import Posterior
from trialweave_numerics.hierarchical.axes import typical_values
from trialweave_numerics.hierarchical.moments import interleave
from trialweave_numerics.hierarchical.screening import (
    dispersion,
    screened_products,
    variation_evidence,
)
from trialweave_numerics.hierarchical.search import Search
from trialweave_numerics.hierarchical.shapes import (
    HIGHEST_ORDER,
    Heights,
    Vocabulary,
    covariates_of,
    product,
)
from trialweave_protocol.bases import Curve, Factor, Term
from trialweave_protocol.wire import Floats

SHAPES_PER_COVARIATE = 7
LEADING_COVARIATES = 4
REFERENCE_ROWS = 1500
MOST_VARYING = 8


def first_dictionary(
    vocabulary: Vocabulary, evidence: Floats, proposals: Sequence[Sequence[Term]], most: int
) -> list[Term]:
    """Lines, the sites' proposals, and the terms and products that the screen favours."""
    screened = [*vocabulary.singles, *screened_products(vocabulary)]
    merit = evidence / 2 + np.array([vocabulary.log_weight(term) for term in screened])
    ranked = [screened[j] for j in np.argsort(-merit, kind="stable")]
    lines = [term for term in ranked if vocabulary.kind(term) == 0]
    singles, seen = [], Counter[int]()
    corners: dict[int, Factor] = {}  # each covariate's best shape that is zero somewhere
    for term in (term for term in ranked if len(term) == 1):
        covariate = term[0].covariate
        seen[covariate] += 1
        singles += [term] * (seen[covariate] <= SHAPES_PER_COVARIATE)
        if not isinstance(term[0], Curve):
            corners.setdefault(covariate, term[0])

    def cornered(covariates: Sequence[int]) -> list[Term]:
        return vocabulary.orientations(
            tuple(corners[j] for j in sorted(covariates) if j in corners)
        )

    products: list[Term] = []
    favoured = [term for term in ranked if len(term) > 1]
    for term in favoured[:12]:
        products += [term, *cornered(covariates_of(term))]
        for place, factor in enumerate(term if len(term) == 2 else ()):
            ways = cornered([factor.covariate])[0]
            products += vocabulary.orientations(product(ways, term[1 - place]))
    leading = list(corners)[:LEADING_COVARIATES]
    groups = [*combinations(leading, 2), *combinations(leading[:3], 3)]
    among_leading = [term for group in groups for term in cornered(group)]
    proposed = interleave(proposals, most)
    lists = [proposed[::2], proposed[1::2], lines[::2], lines[1::2], singles, products]
    return interleave([*lists, favoured[:20], among_leading], most, first=[()])


def refined_dictionary(
    vocabulary: Vocabulary,
    posterior: Posterior,
    varying: Sequence[Term],
    needed: Sequence[Term],
    most: int,
    rng: np.random.Generator,
) -> list[Term]:
    """The terms that the first fit used, their variants, and their products with each other."""
    order = np.argsort(-posterior.inclusion, kind="stable")[1:]
    ranked = [posterior.terms[j] for j in order]
    used = [posterior.terms[j] for j in order if posterior.inclusion[j] > 0.1][: most // 4]
    leading = list(dict.fromkeys([*_compact(vocabulary, posterior, rng), *used[:6], *varying[1:4]]))
    variants = [vocabulary.variants(t, place) for t in leading for place in range(len(t))]
    factors = list(dict.fromkeys(factor for term in leading for factor in term))
    grown = [
        [
            product(term, way)
            for factor in factors
            if factor.covariate not in covariates_of(term)
            for way in (factor, vocabulary.shapes[factor.covariate].complement(factor))
        ]
        for term in leading
        if len(term) < HIGHEST_ORDER
    ]
    lines = [term for term in ranked if vocabulary.kind(term) == 0][: most // 4]
    first = [(), *leading, *used, *varying, *lines, *needed]
    moved = interleave(variants, most)
    lists = [moved[::3], moved[1::3], moved[2::3], interleave(grown, most), ranked]
    return interleave(lists, most, first=first)


def reference_rows(vocabulary: Vocabulary, rng: np.random.Generator) -> Floats:
    """Made-up people, with independent covariates that follow the public axes."""
    rows = np.empty((REFERENCE_ROWS, len(vocabulary.axes)), order="F")
    for column, axis in zip(rows.T, vocabulary.axes, strict=True):
        column[:] = rng.permutation(typical_values(axis, REFERENCE_ROWS))
        column[rng.random(REFERENCE_ROWS) < 0.15 * axis.blanks] = np.nan
    return rows


def _compact(vocabulary: Vocabulary, posterior: Posterior, rng: np.random.Generator) -> list[Term]:
    """A few terms that say what the fit says with many, such as one box for its several edges."""
    rows = reference_rows(vocabulary, rng)
    design = Heights(rows).design(posterior.terms)
    information = np.diag(posterior.gram)[1:].sum() / (design.var(axis=0).sum() + 1e-100)
    # Pretend to a quarter of the real noise, as the fit is shrunken already.
    noise = 0.25 * posterior.dispersion * len(rows) / max(information, 1e-100)
    return _imitate(vocabulary, rows, design @ posterior.mean, noise)


def _imitate(vocabulary: Vocabulary, rows: Floats, values: Floats, noise: float) -> list[Term]:
    ones = np.ones(len(rows))
    found = Search(vocabulary, rows, ones, most_terms=14).run(
        values, ones[:, None], (False,), noise=noise
    )
    return [choice.term for choice in found]


def risk_pattern(
    vocabulary: Vocabulary, prognosis: Posterior, event_rate: float | None, rng: np.random.Generator
) -> dict[Term, float]:
    """The effect's shape if it were constant on a relative scale, as terms and coefficients.

    That is the prognosis itself, or for a binary outcome p(1 − p), as under one odds ratio.
    """
    if event_rate is None:
        likeliest = np.argsort(-prognosis.inclusion, kind="stable")[1:21]
        return {
            prognosis.terms[j]: prognosis.mean[j] for j in likeliest if prognosis.inclusion[j] > 0.3
        }
    rows = reference_rows(vocabulary, rng)
    heights = Heights(rows)
    rate = float(np.clip(event_rate, 0.005, 0.995))
    linear = heights.design(prognosis.terms) @ prognosis.mean
    # Near its mean the risk is linear in the log odds; the clip tames a convex fit's far end.
    risk = rate + linear - linear.mean()
    margin = 0.3 * min(rate, 1 - rate)
    risk = margin * (np.logaddexp(0, risk / margin) - np.logaddexp(0, (risk - 1) / margin))
    values = risk * (1 - risk)
    terms = _imitate(vocabulary, rows, values, 0.2 * float(values.var()))
    coefficients = np.linalg.lstsq(heights.design([(), *terms]), values)[0]
    return dict(zip(terms, coefficients[1:].tolist(), strict=True))


def varying_terms(
    vocabulary: Vocabulary, posterior: Posterior, scatters: Floats
) -> tuple[list[Term], Floats]:
    """The intercept and the terms whose coefficients differ most among sites, with their SDs."""
    statistic, freedom = dispersion(scatters)
    _, information, _, squared, _ = scatters
    information = np.maximum(information, 1e-100)
    weight = np.maximum(
        information - squared / information, 1e-6 * information
    )  # DerSimonian–Laird
    excess = statistic - freedom
    terms, variances = [()], [max(excess[0], 0.5 * freedom[0], 1) / weight[0]]
    log_weights = np.array([vocabulary.log_weight(term) for term in posterior.terms])
    gram = posterior.gram - np.outer(posterior.gram[0], posterior.gram[0]) / (
        posterior.gram[0, 0] + 1e-100
    )
    original = np.diag(gram).copy()
    while len(terms) <= MOST_VARYING:
        left = np.diag(gram) / np.maximum(original, 1e-100)
        strength = variation_evidence(freedom + excess / np.maximum(left, 0.3), freedom)
        merit = np.where(left > 0.3, strength + log_weights, -np.inf)
        merit[0] = -np.inf
        best = int(merit.argmax())
        if merit[best] < 1:
            break
        terms.append(posterior.terms[best])
        variances.append(excess[best] / left[best] / weight[best])
        # What this term explains of the others' variation is no longer theirs to explain.
        overlap = gram[best] ** 2 / gram[best, best] / np.maximum(original, 1e-100)
        excess = excess - overlap * excess[best] / left[best]
        gram = gram - np.outer(gram[best], gram[best]) / gram[best, best]
    return terms, np.sqrt(variances)
