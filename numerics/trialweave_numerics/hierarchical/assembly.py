"""From the shared posterior and the sites' last answers to one portable model per site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trialweave_numerics.hierarchical.averaging import Posterior, average_models
from trialweave_numerics.hierarchical.deviations import Columns, fit_deviations
from trialweave_numerics.hierarchical.dictionary import reference_rows
from trialweave_numerics.hierarchical.moments import Moments
from trialweave_numerics.hierarchical.shapes import Heights, Vocabulary, covariates_of
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats

MOST_SHARED_TERMS = 90
MOST_COMPONENTS = 6
MOST_LINES = 10
MOST_ROOT_COLUMNS = 40
OWN_STEPS = 300


@dataclass(frozen=True)
class Surface:
    """The shared posterior on few terms, and the columns along which a site may deviate.

    The first column is the intercept and the second the rest of the surface, scaled.
    """

    terms: list[Term]
    mean: Floats
    covariance: Floats
    gram: Floats
    lost_variance: float
    loadings: Floats  # terms × columns
    columns: Columns
    offset: Floats  # the surface's coefficients on the columns
    described: list[tuple[int, ...]]  # each column's covariates


@dataclass(frozen=True)
class SiteAnswer:
    """A site's regression on the leading columns of the surface, then on terms of its own."""

    moments: Moments
    own_terms: Sequence[Term]


@dataclass(frozen=True)
class Models:
    sites: dict[str, PortableModel]
    shared: PortableModel
    new_setting: PortableModel
    varies: Floats
    unusual: dict[str, float]


def condense(posterior: Posterior, needed: Sequence[Term] = ()) -> tuple[Posterior, float]:
    """The posterior projected on its likeliest terms, and the variance per person that this loses."""
    second = posterior.covariance + np.outer(posterior.mean, posterior.mean)
    likeliest = np.argsort(-posterior.inclusion, kind="stable")[:MOST_SHARED_TERMS]
    wanted = [posterior.terms.index(term) for term in needed]
    kept = sorted({0, *likeliest[posterior.inclusion[likeliest] > 0].tolist(), *wanted})
    gram = posterior.gram[np.ix_(kept, kept)]
    ridge = np.diag(1e-4 * np.diag(gram) + 1e-9 * gram.max() + 1e-100)
    projection = np.linalg.solve(gram + ridge, posterior.gram[kept])
    projection[:, kept] = np.eye(len(kept))
    lost = np.sum(second * (posterior.gram - projection.T @ gram @ projection))
    return Posterior(
        [posterior.terms[j] for j in kept],
        projection @ posterior.mean,
        projection @ posterior.covariance @ projection.T,
        posterior.inclusion[kept],
        gram,
        posterior.dispersion,
    ), max(float(lost), 0.0)


def plan_surface(
    vocabulary: Vocabulary,
    posterior: Posterior,
    varying: Sequence[Term],
    spreads: Floats,
    sites: int,
    rng: np.random.Generator,
) -> Surface:
    """Choose the columns for deviations, the most needed first, as a small site sends only a few."""
    lines = [term for term in posterior.terms if term and vocabulary.kind(term) == 0][:MOST_LINES]
    shared, lost = condense(posterior, [*varying, *lines])
    unit = np.eye(len(shared.terms))
    design = Heights(reference_rows(vocabulary, rng)).design(shared.terms)
    people = np.atleast_2d(np.cov(design.T))
    level = shared.gram[0] / (shared.gram[0, 0] + 1e-100)
    centred = shared.gram - np.outer(level, shared.gram[0])
    families: dict[tuple[int, ...], Floats] = {}
    for place, term in enumerate(shared.terms[1:], 1):
        families.setdefault(covariates_of(term), np.zeros(len(unit)))[place] = shared.mean[place]

    def size(vector: Floats) -> float:
        return float(np.sqrt(max(vector @ people @ vector, 0)))

    def is_clear(vector: Floats) -> bool:
        """A feature that the sites together barely show cannot be seen to differ among them."""
        return bool(vector @ centred @ vector > 12 * shared.dispersion)

    clear = sorted((f for f in families if is_clear(families[f])), key=lambda f: -size(families[f]))
    familiar = {covariate for family in clear for covariate in family}
    whole = shared.mean - shared.mean[0] * unit[0]
    # Each entry: covariates, coefficients, odds of varying, variance of γ, size in the surface.
    entries = [((), unit[0], 1.5, shared.covariance[0, 0], 0.0)]
    strong = is_clear(whole)
    entries.append(
        (
            tuple(sorted(familiar)),
            whole,
            0.4 if strong else 1e-9,
            strong * (0.15 * size(whole)) ** 2,
            strong * size(whole),
        )
    )
    picked = [
        (term, spread**2 / sites) for term, spread in zip(varying[1:], spreads[1:], strict=True)
    ]
    plain = [(term, 0.0) for term in lines if term not in varying]
    for term, variance in [*picked, *plain]:
        known = len(familiar & set(covariates_of(term)))
        odds = np.exp(vocabulary.log_weight(term) + known * vocabulary.log_familiarity)
        vector = unit[shared.terms.index(term)]
        entries.append(
            (
                covariates_of(term),
                vector,
                (0.4 if known else 0.15) * min(odds * (3 if variance else 1), 1),
                variance * size(vector) ** 2,
                0.0,
            )
        )
    entries[2 + len(picked) : 2 + len(picked)] = [
        (family, families[family], 0.4 / len(clear), (0.1 * size(families[family])) ** 2, 0.0)
        for family in clear[: MOST_COMPONENTS * (len(clear) > 1)]
    ]
    described, vectors, odds_list, variances, sizes = zip(*entries, strict=True)
    loadings = np.array(
        [unit[0], *((v - (level @ v) * unit[0]) / (size(v) or 1) for v in vectors[1:])]
    ).T
    offset = np.zeros(len(entries))
    offset[:2] = level @ shared.mean, size(whole) or 1
    corrections = np.array(variances)
    corrections[0] = level @ shared.covariance @ level
    information = np.trace(centred) / (np.trace(people) + 1e-100)
    return Surface(
        shared.terms,
        shared.mean,
        shared.covariance,
        shared.gram,
        lost / (information or np.inf),
        loadings,
        Columns(np.array(odds_list), corrections, np.array(sizes)),
        offset,
        list(described),
    )


def assemble(
    vocabulary: Vocabulary,
    surface: Surface,
    answers: Mapping[str, SiteAnswer],
    silent_share: float,
    silent_spread: float,
    rng: np.random.Generator,
) -> Models:
    """`silent_share` of the people are at sites that gave no answer of their own.

    If no site answered, `silent_spread` stands in for the SD of the average effect among sites.
    """
    loadings, width = surface.loadings, len(surface.offset)
    if not answers:
        spread = surface.covariance.copy()
        spread[0, 0] += silent_spread**2
        shared, new = (
            _model(surface.terms, surface.mean, c, surface) for c in (surface.covariance, spread)
        )
        return Models({}, shared, new, np.zeros(width), {})
    information, scores = np.zeros((len(answers), width, width)), np.zeros((len(answers), width))
    own_fits = []
    for site, answer in enumerate(answers.values()):
        moments, count = answer.moments, len(answer.moments.cross) - len(answer.own_terms)
        own = average_models(
            vocabulary,
            [*[()] * count, *answer.own_terms],
            moments,
            count,
            OWN_STEPS if answer.own_terms else 4,
            rng,
        )
        known = np.concatenate([surface.offset[:count], own.mean[count:]])
        information[site, :count, :count] = moments.gram[:count, :count] / own.dispersion
        scores[site, :count] = (moments.cross - moments.gram @ known)[:count] / own.dispersion
        overlap = np.zeros((width, len(answer.own_terms)))
        overlap[:count] = moments.gram[:count, count:] / own.dispersion
        own_fits.append((own.mean[count:], own.covariance[count:, count:], overlap))
    # The shared intercept adds to the sites' answers only what the silent sites told it.
    corrections = surface.columns.correction_variances.copy()
    corrections[0] /= max(silent_share, 1e-3)
    odds = surface.columns.odds if len(answers) > 1 or silent_share else np.full(width, 1e-9)
    fit = fit_deviations(
        information, scores, Columns(odds, corrections, surface.columns.sizes), rng
    )

    # An error in the shared surface looks, to a site, like this combination of the columns.
    narrow = loadings.T @ surface.gram @ loadings
    echo = np.linalg.solve(
        narrow + np.diag(1e-4 * np.diag(narrow) + 1e-100), loadings.T @ surface.gram
    )

    def combined(mean: Floats, covariance: Floats, response: Floats) -> tuple[Floats, Floats]:
        left = np.eye(len(surface.terms)) - loadings @ response @ echo
        return (
            surface.mean + loadings @ mean,
            left @ surface.covariance @ left.T + loadings @ covariance @ loadings.T,
        )

    sites = {}
    for site, (name, answer) in enumerate(answers.items()):
        mean, covariance = combined(fit.means[site], fit.covariances[site], fit.responses[site])
        own_mean, own_covariance, overlap = own_fits[site]
        moves = np.vstack([-loadings @ fit.covariances[site] @ overlap, np.eye(len(own_mean))])
        covariance = np.pad(covariance, (0, len(own_mean))) + moves @ own_covariance @ moves.T
        sites[name] = _model(
            [*surface.terms, *answer.own_terms],
            np.concatenate([mean, own_mean]),
            covariance,
            surface,
        )
    mean, covariance = combined(fit.common, fit.common_covariance, fit.common_response)
    between = loadings @ fit.between @ loadings.T
    return Models(
        sites,
        _model(surface.terms, mean, covariance, surface),
        _model(surface.terms, mean, covariance + between, surface),
        fit.varies,
        dict(zip(answers, fit.unusual.tolist(), strict=True)),
    )


def _model(
    terms: Sequence[Term], mean: Floats, covariance: Floats, surface: Surface
) -> PortableModel:
    values, vectors = np.linalg.eigh((covariance + covariance.T) / 2)
    kept = values > 1e-5 * values[-1]
    return PortableModel(
        basis=Basis(terms=tuple(terms)),
        coefficients=mean,
        covariance_root=vectors[:, kept] * np.sqrt(values[kept]),
        approximation_variance=surface.lost_variance,
    )
