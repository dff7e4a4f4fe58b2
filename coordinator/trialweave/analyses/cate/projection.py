"""The best linear projection of the effect, and a test that it is flat, from one masked total."""

from dataclasses import dataclass

import numpy as np

from trialweave.analyses.cate.survey import Survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import Estimate
from trialweave.analyses.steps import Steps
from trialweave_numerics.appraisal import LineSums, score_covariance
from trialweave_numerics.derivations import derive
from trialweave_numerics.derivations.appraise import Line, lines_of
from trialweave_numerics.interactions import measured_columns, no_interaction_p
from trialweave_protocol.operations.appraise import SumLines


@dataclass(frozen=True)
class Projection:
    slopes: dict[str, Estimate]
    p: float | None
    lines: list[Line]
    untested: list[str]  # terms for which there was no room


def project(survey: Survey, federation: Federation) -> Steps[Projection]:
    request, every = (
        derive(federation, federation.permit(SumLines)),
        lines_of(survey.rows, survey.axes),
    )
    lines = [line for line in every if (line.factor,) in request.terms]
    untested = [line.name for line in every[len(lines) :] if line.name]
    if not lines:
        return Projection({}, None, lines, untested)
    summed = yield from federation.add_up(SumLines)
    total, noise = (LineSums.unpack(each, len(request.terms)) for each in summed)
    kept = np.flatnonzero(measured_columns(total.information, noise.information[0, 0]))
    information, scores = total.information[np.ix_(kept, kept)], total.scores[kept]
    squares = max(total.residual_squares, noise.residual_squares, 1e-24)
    sampling = score_covariance(
        information, total.variances[kept], squares / max(total.freedom, 1), noise.variances[kept]
    )
    blur, linear = np.diag(noise.scores[kept] ** 2), kept < len(lines)
    p = no_interaction_p(scores, sampling + blur, linear)

    block = np.ix_(linear, linear)
    inverse = np.linalg.inv(information[block])
    slopes = inverse @ scores[linear]
    # The scores' variances count the slopes themselves as noise, as a test must.
    explained = float(slopes @ scores[linear])
    left = max(squares - explained, noise.residual_squares, 1e-9 * squares) / squares
    blur += np.eye(len(kept)) * noise.information[0, 0] ** 2 * (slopes @ slopes)
    variances = np.diag(inverse @ (left * sampling + blur)[block] @ inverse)
    found = {}
    for place, slope, variance in zip(kept[linear], slopes, variances, strict=True):
        unit = request.part * lines[place].height / request.sizes[place]
        found[lines[place].name] = Estimate.of(slope * unit, variance * unit**2)
    ordered = {term: found[term] for term in survey.rows.terms if term in found}
    return Projection(ordered, p, lines, untested)
