"""The shared effect surface, and the few columns along which a site may deviate from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialweave_numerics.hierarchical.deviations import Priors
from trialweave_numerics.terms.dictionary import Varying
from trialweave_numerics.terms.library import TermLibrary, covariates_of
from trialweave_numerics.terms.model_averaging import Posterior
from trialweave_numerics.terms.reference import reference_of
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats

MOST_TERMS = 90
LEAST_INCLUSION = 0.008
MOST_COMPONENTS = 6
MOST_LINES = 10
# The chi-squared below which the sites together barely show a feature, so cannot differ in it.
FAINT = 12.0
# Where the sites together show no moderator, a site with one of its own is the more surprising.
USUAL_SITES, USUAL_SITES_IF_FLAT = 20.0, 120.0
INTRICATE = 0.25  # times the odds that a term varies, for its second and third new covariates


class Column(NamedTuple):
    vector: Floats  # its coefficients on the surface's terms
    covariates: tuple[int, ...]
    odds: float  # that its coefficient varies among sites
    correction: float = 0.0  # the SD of the sites' common correction, as a multiple of the column
    term: Term = ()  # where the column is one term


@dataclass(frozen=True)
class Surface:
    """The first column is the intercept, and the second all the rest of the surface."""

    posterior: Posterior
    lost_variance: float  # per person, with the terms that were left out
    columns: list[Column]
    loadings: Floats  # terms × columns, centred and scaled
    offset: Floats  # the surface itself, in those columns
    priors: Priors


def condense(posterior: Posterior, needed: Sequence[Term] = ()) -> Posterior:
    """The posterior projected on its likeliest terms."""
    likeliest = np.argsort(-posterior.inclusion, kind="stable")[:MOST_TERMS]
    likely = likeliest[posterior.inclusion[likeliest] > LEAST_INCLUSION].tolist()
    kept = sorted({0, *likely, *map(posterior.terms.index, needed)})
    gram = posterior.gram[np.ix_(kept, kept)]
    ridge = np.diag(1e-4 * np.diag(gram) + 1e-6 * gram.max())
    ridge[0, 0] = 0
    projection = np.linalg.solve(gram + ridge, posterior.gram[kept])
    projection[:, kept] = np.eye(len(kept))
    return Posterior(
        [posterior.terms[j] for j in kept],
        projection @ posterior.mean,
        projection @ posterior.covariance @ projection.T,
        posterior.inclusion[kept],
        gram,
        posterior.dispersion,
    )


def shared_surface(library: TermLibrary, full: Posterior, varying: Varying) -> Surface:
    """The most needed columns come first, since a small site reports on only a few."""
    seen = [term for term, inclusion in zip(full.terms, full.inclusion, strict=True) if inclusion]
    lines = [term for term in seen if library.kind(term) == 0][:MOST_LINES]
    posterior = condense(full, [*varying, *lines])
    unit = np.eye(len(posterior.terms))
    level = posterior.gram[0] / (posterior.gram[0, 0] + 1e-100)
    centred = posterior.gram - np.outer(level, posterior.gram[0])
    moments = reference_of(library).gram(posterior.terms)
    people = moments - np.outer(moments[0], moments[0])

    def strength(vector: Floats) -> float:
        return float(vector @ centred @ vector) / posterior.dispersion

    families: dict[tuple[int, ...], Floats] = {}
    for place, term in enumerate(posterior.terms[1:], 1):
        families.setdefault(covariates_of(term), np.zeros(len(unit)))[place] = posterior.mean[place]
    evident = [family for family, vector in families.items() if strength(vector) > FAINT]
    evident.sort(key=lambda family: -strength(families[family]))
    familiar = {covariate for family in evident for covariate in family}

    def single(term: Term) -> Column:
        known = len(familiar.intersection(covariates_of(term)))
        weight = np.exp(library.log_weight(term) + known * library.log_familiarity)
        odds = (0.3 if known else 0.1) * min(weight * (3 if term in varying else 1), 1)
        odds *= INTRICATE ** max(len(term) - known - 1, 0)
        place = posterior.terms.index(term)
        # A term that only varies has had no say in the surface, so γ must not bring it in.
        correction = (
            0.1 * abs(posterior.mean[place]) + 1e-3 * varying[term] if term in varying else 0
        )
        return Column(unit[place], covariates_of(term), odds, correction, term)

    whole = posterior.mean * (1 - unit[0])
    strong = strength(whole) > FAINT
    columns = [
        Column(unit[0], (), 1.5, float(np.sqrt(level @ posterior.covariance @ level))),
        Column(whole, tuple(sorted(familiar)), 0.4 if strong else 1e-9, 0.15 * strong),
        *(single(term) for term in varying if term),
        *(
            Column(families[family], family, 0.4 / len(evident), 0.1)
            for family in evident[: MOST_COMPONENTS * (len(evident) > 1)]
        ),
        *(single(term) for term in lines if term not in varying),
    ]
    loadings = np.array([column.vector for column in columns]).T
    sizes = np.sqrt(np.maximum(np.einsum("ij,ij->j", loadings, people @ loadings), 0))
    sizes[(sizes == 0) | (np.arange(len(sizes)) == 0)] = 1
    loadings[0, 1:] -= level @ loadings[:, 1:]
    offset = np.zeros(len(columns))
    offset[:2] = level @ posterior.mean, sizes[1]
    priors = Priors(
        np.array([column.odds for column in columns]),
        np.square(sizes * [column.correction for column in columns]),
        USUAL_SITES if strong else USUAL_SITES_IF_FLAT,
    )
    lost = np.sum(full.covariance * full.gram) - np.sum(posterior.covariance * posterior.gram)
    lost_variance = max(lost, 0) * np.trace(people) / (np.trace(centred) + 1e-100)
    return Surface(posterior, lost_variance, columns, loadings / sizes, offset, priors)
