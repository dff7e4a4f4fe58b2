"""The shapes that an effect may have, for estimators to choose their columns from."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from trialweave_numerics.fusion.frames import Shape, shape_of
from trialweave_numerics.fusion.sources import Sources
from trialweave_numerics.terms.axes import typical_values
from trialweave_numerics.terms.dictionary import interleave
from trialweave_numerics.terms.library import covariates_of, library_of
from trialweave_protocol.bases import Ramp, Term

MOST_PARTS = 10
_CLEAR = 6.0  # the chi-squared beyond which the observational site is taken to show a part


def lines(sources: Sources, covariates: Sequence[int] | None = None) -> list[Term]:
    """By default the moderators', those that the observational difference varies by coming first.

    A number's line runs over both sources' ranges, so that it carries a slope beyond the trials.
    """
    trials, found = library_of(sources.trials.axes), list[Term]()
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


@lru_cache(maxsize=1)
def parts(sources: Sources) -> list[Shape]:
    """The observational difference's clear parts, one per set of covariates, the largest first."""
    model = sources.models.difference
    if model is None:
        return []
    families: dict[tuple[int, ...], Shape] = {}
    for term, coefficient in shape_of(model).items():
        if term:
            family = covariates_of(term)
            families[family] = {**families.get(family, {}), term: coefficient}
    sized = [(*size_and_doubt(sources, part), part) for part in families.values()]
    sized.sort(key=lambda each: -each[0])
    return [part for size, doubt, part in sized if doubt < 1 / _CLEAR][:MOST_PARTS]


def pieces(sources: Sources) -> list[Shape]:
    """Each curved part of one covariate, split into its line and the rest, where both are clear."""
    found: list[Shape] = []
    for part in curved_parts(sources):
        family = covariates_of(next(iter(part)))
        straight = [line for line in lines(sources) if covariates_of(line) == family]
        if len(straight) == 1:
            design = sources.trials.reference.design([(), *straight, *part])
            values = design[:, 2:] @ list(part.values())
            slope = float(np.linalg.lstsq(design[:, :2], values)[0][1])
            if slope**2 * design[:, 1].var() > _CLEAR * sources.resolution:
                found += [{straight[0]: slope}, {**part, straight[0]: -slope}]
    return found


def curved_parts(sources: Sources) -> list[Shape]:
    """Those that are clearly more than lines."""
    straight = lines(sources)
    return [
        each for each in parts(sources) if size_and_doubt(sources, each, straight)[1] < 1 / _CLEAR
    ]


def size_and_doubt(
    sources: Sources, part: Shape, beyond: Sequence[Term] = ()
) -> tuple[float, float]:
    """Its variance among people like the trials', and its error's as a multiple of that."""
    model = sources.difference
    places = [model.basis.terms.index(term) for term in part]
    design, given = (sources.trials.reference.design(each) for each in ([*part], [(), *beyond]))
    design -= given @ np.linalg.lstsq(given, design)[0]
    values = design @ model.coefficients[places]
    if (size := float(np.mean(values**2))) <= 1e-4 * model.approximation_variance:
        return 0.0, np.inf
    # Only the error along the part itself changes its size.
    along = values @ design @ model.covariance_root[places] / (values @ values)
    return size, float(along @ along)


def proposals(sources: Sources) -> list[Term]:
    """The terms of moderators that the trials favour, by turns."""
    terms = interleave(sources.proposed)
    return [term for term in terms if max(covariates_of(term)) < sources.moderators]


def singly(terms: list[Term]) -> list[Shape]:
    return [{term: 1.0} for term in terms]
