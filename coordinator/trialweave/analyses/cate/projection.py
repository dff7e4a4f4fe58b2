"""The best linear projection of the effect, from the trials' outcomes and no fitted model."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trialweave.analyses.cate.survey import Survey
from trialweave.analyses.results import Estimate
from trialweave.analyses.steps import Steps
from trialweave_numerics.likelihoods import independent_columns, pseudo_inverse
from trialweave_protocol.bases import Basis, Factor, Levels
from trialweave_protocol.operations.surfaces import Question

# In residual standard deviations. So wide a prior leaves each trial its own average effect, and
# the slopes then rest on comparisons within trials alone.
_TRIAL_SPREAD = 100.0
# A term on which the trials hold less than this share of one person's information has no estimate.
_LEAST_INFORMATION = 0.02


class _Line(NamedTuple):
    name: str | None  # None for a missing value's indicator, which only adjusts the others
    factor: Factor
    height: float  # its rise over one of the plan's units


def project(survey: Survey, noise: float) -> Steps[dict[str, Estimate]]:
    lines = list(_lines(survey))[: survey.room - 1]
    if not lines or not noise:
        return {}
    basis = Basis(terms=((), *((line.factor,) for line in lines)))
    varying = ((0, _TRIAL_SPREAD * noise**0.5),)
    pooled = yield from survey.trials.regress(
        Question(target="effect", basis=basis, varying=varying)
    )

    gram = pooled.moments.gram
    kept = independent_columns(gram) & (np.diag(gram) * noise > _LEAST_INFORMATION)
    kept[0] = True
    moments = pooled.moments.combined(np.eye(len(kept))[:, kept])
    inverse = pseudo_inverse(moments.gram)
    slopes = inverse @ moments.cross
    # What the lines miss of the effect acts as further noise.
    freedom = max(moments.freedom - len(slopes), 1)
    dispersion = float(moments.total - slopes @ moments.cross) / freedom
    variances = np.diag(inverse) * max(dispersion, 1)
    estimated = [line for line, keep in zip(lines, kept[1:], strict=True) if keep]
    return {
        line.name: Estimate.of(slope * line.height, variance * line.height**2)
        for line, slope, variance in zip(estimated, slopes[1:], variances[1:], strict=True)
        if line.name and variance > 0
    }


def _lines(survey: Survey) -> Iterator[_Line]:
    covariates, vocabulary = survey.trials.rows.covariates, survey.trials.vocabulary
    for place, (name, covariate) in enumerate(covariates.items()):
        axis = survey.axes[place]
        if axis.levels:
            for level, term in enumerate(covariate.terms(name), start=1):
                yield _Line(term, Levels(covariate=place, levels=(level,)), 1.0)
        elif axis.quantiles:
            low, high = axis.quantiles[0], axis.quantiles[-1]
            ramp = vocabulary.shapes[place].ramp(low, high)
            yield _Line(name, ramp, covariate.scale / (high - low))
        if axis.blanks:
            yield _Line(None, Levels(covariate=place, levels=(), blank=True), 1.0)
