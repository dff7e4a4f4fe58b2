"""Which terms the sites are asked about: a first dictionary, a refined one, and what may vary."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, combinations, zip_longest

import numpy as np

from trialweave_numerics.terms.library import (
    HIGHEST_ORDER,
    TermLibrary,
    covariates_of,
    product,
)
from trialweave_numerics.terms.model_averaging import Posterior
from trialweave_numerics.terms.reference import reference_of
from trialweave_numerics.terms.screening import (
    dispersion,
    screened_terms,
    variation_evidence,
)
from trialweave_protocol.bases import Curve, Factor, Ramp, Term, risk_scale
from trialweave_protocol.wire import Floats

SHAPES_PER_COVARIATE = 8
MOST_CANDIDATES = 700
MOST_VARYING = 8
MOST_PROGNOSTIC = 25

Varying = dict[Term, float]  # the SD among sites of each term's coefficient, the intercept first


def interleave(lists: Sequence[Sequence[Term]], first: Sequence[Term] = ()) -> list[Term]:
    """`first`, then the lists' terms by turns, without repeats."""
    turns = (term for turn in zip_longest(*lists) for term in turn if term is not None)
    return list(dict.fromkeys(chain(first, turns)))[:MOST_CANDIDATES]


class Screened:
    """The screened terms in order of merit, and each covariate's best shapes among them."""

    def __init__(
        self, library: TermLibrary, evidence: Floats, scatters: Floats | None = None
    ) -> None:
        terms, log_weights = _screened(library)
        merits = evidence / 2 + log_weights
        if scatters is not None:
            groups = _level_groups(library, scatters)
            terms, merits = [*terms, *groups], np.append(merits, list(groups.values()))
        self.ranked = list(
            dict.fromkeys(terms[j] for j in np.argsort(-merits.round(3), kind="stable"))
        )
        self.singles: list[Term] = []
        self.corners: dict[int, Factor] = {}  # shapes that are zero somewhere
        self.cuts: dict[int, Factor] = {}  # shapes that are only zero or one
        seen = Counter[int]()
        for (shape,) in (term for term in self.ranked if len(term) == 1):
            seen[shape.covariate] += 1
            self.singles += [(shape,)] * (seen[shape.covariate] <= SHAPES_PER_COVARIATE)
            if not isinstance(shape, Curve):
                self.corners.setdefault(shape.covariate, shape)
                if not isinstance(shape, Ramp) or shape.low == shape.high:
                    self.cuts.setdefault(shape.covariate, shape)
        self.leading = [covariate for covariate in seen if covariate in self.cuts]


def _level_groups(library: TermLibrary, scatters: Floats) -> dict[Term, float]:
    """Each category split as a tree would, with its levels in order of effect, and the merits."""
    groups: dict[Term, float] = {}
    starts = np.cumsum([0, *(len(shapes.catalogue) for shapes in library.shapes)])
    for start, shapes in zip(starts, library.shapes, strict=False):
        if shapes.axis.levels > 3:
            score, information = scatters[:2, start : start + shapes.axis.levels]
            order = np.argsort(-(score / (information + 1e-100)).round(9), kind="stable")
            inside = np.cumsum(information[order])
            spread = inside * (1 - inside / (inside[-1] + 1e-100))
            squares = np.cumsum(score[order]) ** 2 / np.where(spread > 0, spread, np.inf)
            for end in range(2, len(order) - 1):
                term = (shapes.levels(order[:end].tolist()),)
                groups[term] = squares[end - 1] / 2 + library.log_weight(term)
    return groups


def evidence_of_proposals(library: TermLibrary, proposals: Sequence[Sequence[Term]]) -> Floats:
    """A stand-in for the screen, before anything is measured: earlier terms count more."""
    points = Counter[Term]()
    for terms in proposals:
        points.update({term: len(terms) - place + 20 for place, term in enumerate(terms)})
    return np.array([float(points[term]) for term in _screened(library)[0]])


@lru_cache(maxsize=2)
def _screened(library: TermLibrary) -> tuple[list[Term], Floats]:
    terms = screened_terms(library)
    return terms, np.array([library.log_weight(term) for term in terms])


def first_terms(
    library: TermLibrary, screened: Screened, proposals: Sequence[Sequence[Term]]
) -> list[Term]:
    """Lines, the sites' proposals, and the terms and products that the screen favours."""
    ranked, corners, cuts, leading = (
        screened.ranked,
        screened.corners,
        screened.cuts,
        screened.leading,
    )
    lines = [term for term in ranked if library.kind(term) == 0]

    def boxes(covariates: Sequence[int], sides: dict[int, Factor]) -> list[Term]:
        return library.orientations(tuple(sides[j] for j in sorted(covariates) if j in sides))

    favoured = [term for term in ranked if len(term) > 1][:20]
    products: list[Term] = []
    for term in favoured[:10]:
        products += [term, *boxes(covariates_of(term), cuts), *boxes(covariates_of(term), corners)]
        for place, factor in enumerate(term if len(term) == 2 else ()):
            side = boxes([factor.covariate], corners)[0]
            products += library.orientations(product(side, term[1 - place]))
    gridded = [box for term in favoured[:2] for box in library.boxes(term)]
    among: list[Term] = []
    for count, newest in enumerate(leading[:7]):
        groups: list[tuple[int, ...]] = [(j, newest) for j in leading[:count]]
        groups += [(*pair, newest) for pair in combinations(leading[:count], 2)] * (count < 5)
        for group in groups:
            among += [*boxes(group, cuts), *boxes(group, corners) * (count < 3)]
    proposed = interleave(proposals)
    lists = [proposed[::2], proposed[1::2], lines[::2], lines[1::2], screened.singles, favoured]
    lists += [
        *_dealt(products, 2),
        *_dealt(among, 3),
        *_dealt(gridded, 2),
        [(cuts[j],) for j in leading[:10]],
    ]
    return interleave(lists, first=[()])


def refined_terms(
    library: TermLibrary, screened: Screened, posterior: Posterior, needed: Sequence[Term]
) -> list[Term]:
    """The terms that the first fit used, their variants, and their products with each other."""
    order = np.argsort(-posterior.inclusion, kind="stable")[1:]
    ranked = [posterior.terms[j] for j in order]
    used = [posterior.terms[j] for j in order if posterior.inclusion[j] > 0.15][:40]
    leading = list(dict.fromkeys([*_compact(library, posterior), *used[:6], *needed[:3]]))
    variants = [library.variants(term, place) for term in leading for place in range(len(term))]
    # Grow as a tree would: split each leading term by the best shape of each promising covariate.
    splits = {
        factor.covariate: factor for term in reversed(leading) for factor in term if len(term) > 1
    }
    promising = dict.fromkeys(
        [*(j for term in used for j in covariates_of(term)), *screened.leading[:6]]
    )
    parents = {
        covariates_of(term): term for term in reversed(leading) if 0 < len(term) < HIGHEST_ORDER
    }
    grown: list[list[Term]] = []
    for parent in dict.fromkeys(parents.get(covariates_of(term), ()) for term in leading):
        grown.append([])
        for covariate in [j for j in promising if parent and j not in covariates_of(parent)][:6]:
            for sides in (screened.cuts, splits):
                if covariate in sides:
                    cornered = tuple(
                        screened.cuts.get(f.covariate, f)
                        if isinstance(f, Curve) and sides is screened.cuts
                        else f
                        for f in parent
                    )
                    grown[-1] += library.orientations(product(cornered, sides[covariate]))
    lines = [term for term in ranked if library.kind(term) == 0][:60]
    smooth = [t for t in leading if len(t) > 1 and any(isinstance(f, Curve) for f in t)]
    gridded = [box for term in smooth[:3] for box in library.boxes(term)]
    # Where a covariate acts alone, a fine comb of steps can show any shape that it may have.
    alone = dict.fromkeys(term[0].covariate for term in used if len(term) == 1)
    combs = [library.shapes[covariate].comb() for covariate in list(alone)[:4]]
    humps: list[Term] = [(hump,) for j in list(alone)[:4] for hump in library.shapes[j].humps]
    lists = [
        humps,
        *_dealt(interleave(variants), 3),
        *_dealt(interleave(grown[:6]), 4),
        *_dealt(interleave(combs), 2),
        *_dealt(gridded, 2),
        ranked[:60],
        lines,
    ]
    return interleave(lists, first=[(), *leading, *used, *needed, *lines[:12]])


def _dealt(terms: list[Term], hands: int) -> list[list[Term]]:
    """Interleaved with other lists, these give `terms` so many places in each turn."""
    return [terms[start::hands] for start in range(hands)]


def _compact(library: TermLibrary, posterior: Posterior) -> list[Term]:
    """A few terms that say what the fit says with many, such as one box for its several edges."""
    reference = reference_of(library)
    used = np.flatnonzero(posterior.inclusion > 0.002)[1:]
    design = reference.design([posterior.terms[j] for j in used])
    information = np.diag(posterior.gram)[used].sum() / (design.var(axis=0).sum() + 1e-100)
    # Pretend to a quarter of the real noise, as the fit is shrunken already.
    noise = 0.25 * posterior.dispersion / max(information, 1e-100)
    return reference.imitate(_likeliest(posterior), design @ posterior.mean[used], noise)


def _likeliest(posterior: Posterior) -> list[Term]:
    return [posterior.terms[j] for j in np.argsort(-posterior.inclusion, kind="stable")]


def prognostic_terms(prognosis: Posterior) -> dict[Term, float]:
    """The likeliest, with their coefficients."""
    likeliest = np.argsort(-prognosis.inclusion, kind="stable")[1:MOST_PROGNOSTIC]
    return {
        prognosis.terms[j]: prognosis.mean[j] for j in likeliest if prognosis.inclusion[j] > 0.2
    }


def rival_patterns(
    library: TermLibrary, prognosis: Posterior, binary: bool
) -> list[dict[Term, float]]:
    """Shapes that the prognosis suggests for the effect, as terms and coefficients.

    One is the prognosis itself: people at higher risk may gain more. A binary outcome's effect is
    fitted relative to the risk scale, so another is that of a constant risk difference.
    """
    patterns = [
        prognostic_terms(prognosis),
        _constant_difference(library, prognosis) if binary else {},
    ]
    return list(filter(None, patterns))


def _constant_difference(library: TermLibrary, prognosis: Posterior) -> dict[Term, float]:
    reference = reference_of(library)
    scale = risk_scale(reference.design(prognosis.terms) @ prognosis.mean)
    values = 1 / (scale + 0.2 * scale.mean())
    terms = reference.imitate(_likeliest(prognosis), values, 2e-4 * float(values.var()))
    coefficients = np.linalg.lstsq(reference.design([(), *terms]), values)[0]
    return dict(zip(terms, coefficients[1:].tolist(), strict=True))


def varying_terms(
    library: TermLibrary, posterior: Posterior, scatters: Floats, usual: float
) -> Varying:
    """The intercept and the terms whose coefficients differ most among sites.

    Without evidence for more, the intercept's variance is at most the `usual` one.
    """
    # The scatters are about the shared effect, so a term counts even if one site alone measured it.
    _, information, _, squared, count = scatters
    share = count / max(count[0], 1)
    statistic, freedom = dispersion(scatters, share)
    information = np.maximum(information, 1e-100)
    # DerSimonian–Laird
    weight = np.maximum(information - share * squared / information, 1e-6 * information)
    excess, asked = statistic - freedom, len(statistic)
    terms: list[Term] = [()]
    variances = [
        max(
            excess[0] / weight[0] * (freedom[0] > 0),
            min(max(0.5 * freedom[0], 1) / weight[0], usual),
        )
    ]
    log_weights = np.array([library.log_weight(term) for term in posterior.terms[:asked]])
    gram = posterior.gram[:asked, :asked]
    gram = gram - np.outer(gram[0], gram[0]) / (gram[0, 0] + 1e-100)
    original = np.diag(gram).copy()
    while len(terms) <= MOST_VARYING:
        left = np.diag(gram) / np.maximum(original, 1e-100)
        strength = variation_evidence(freedom + excess / np.maximum(left, 0.3), freedom)
        merit = np.where((left > 0.3) & (strength > 4), strength / 2 + log_weights, -np.inf)
        merit[0] = -np.inf
        best = int(merit.round(3).argmax())
        if merit[best] == -np.inf:
            break
        terms.append(posterior.terms[best])
        variances.append(excess[best] / left[best] / weight[best])
        # What this term explains of the others' variation is no longer theirs to explain.
        overlap = gram[best] ** 2 / gram[best, best] / np.maximum(original, 1e-100)
        excess = excess - overlap * excess[best] / left[best]
        gram = gram - np.outer(gram[best], gram[best]) / gram[best, best]
    return dict(zip(terms, np.sqrt(variances).tolist(), strict=True))
