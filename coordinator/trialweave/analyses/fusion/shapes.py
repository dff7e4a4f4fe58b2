"""The shapes that an effect may have, for estimators to choose their columns from."""

import numpy as np

from trialweave.analyses.fusion.sources import Sources
from trialweave_numerics.fusion.frames import Shape, shape_of
from trialweave_numerics.hierarchical.axes import typical_values
from trialweave_numerics.hierarchical.dictionary import interleave
from trialweave_numerics.hierarchical.vocabulary import covariates_of, vocabulary_of
from trialweave_protocol.bases import Ramp, Term

MOST_PARTS = 10
_CLEAR = 6.0  # the chi-squared beyond which the observational site is taken to show a part


def lines(sources: Sources, covariates: range | list[int] | None = None) -> list[Term]:
    """By default the moderators', those that the observational difference varies by coming first.

    A number's line runs over both sources' ranges, so that it carries a slope beyond the trials.
    """
    trials, found = vocabulary_of(sources.trials.axes), list[Term]()
    active = [at for part in parts(sources) for term in part for at in covariates_of(term)]
    wanted = range(sources.moderators) if covariates is None else covariates
    for at in dict.fromkeys([*(each for each in active if each in wanted), *wanted]):
        axis = trials.axes[at]
        if axis.quantiles:
            ends = [*axis.quantiles, *sources.observational.axes[at].quantiles]
            low, high = min(ends), max(ends)
            middle = round(float(typical_values(axis).mean() - low) / (high - low), 4)
            found.append((Ramp(covariate=at, low=low, high=high, missing=middle),))
        else:
            found += [(line,) for line in trials.shapes[at].lines]
    return found


def parts(sources: Sources) -> list[Shape]:
    """The observational difference's clear parts, one per set of covariates, the largest first."""
    model = sources.observational.models.difference
    if model is None:
        return []
    families: dict[tuple[int, ...], dict[Term, float]] = {}
    for term, coefficient in shape_of(model).items():
        if term:
            families.setdefault(covariates_of(term), {})[term] = coefficient
    sized = [(*size_and_doubt(sources, model_part), model_part) for model_part in families.values()]
    sized.sort(key=lambda each: -each[0])
    return [part for size, doubt, part in sized if doubt < 1 / _CLEAR][:MOST_PARTS]


def size_and_doubt(sources: Sources, part: Shape) -> tuple[float, float]:
    """Its variance among people like the trials', and its error's as a multiple of that."""
    model = sources.difference
    places = [model.basis.terms.index(term) for term in part]
    design = sources.trials.reference.design(list(part))
    design = design - design.mean(axis=0)
    values = design @ model.coefficients[places]
    if (size := float(np.mean(values**2))) <= 1e-20 * sources.observational.models.noise:
        return 0.0, np.inf
    # Only the error along the part itself changes its size.
    along = values @ design @ model.covariance_root[places] / (values @ values)
    return size, float(along @ along)


def proposals(sources: Sources) -> list[Term]:
    """The terms of moderators that the trials favour, by turns."""
    terms = interleave(sources.trials.proposed)
    return [term for term in terms if max(covariates_of(term)) < sources.moderators]


def singly(terms: list[Term]) -> list[Shape]:
    return [{term: 1.0} for term in terms]
