"""Writing a steered `scores` request, and reading its sum."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trialweave.analyses.federation import Federation, Summed
from trialweave.analyses.steps import Steps
from trialweave_protocol.bases import Term
from trialweave_protocol.operations.scores import Coefficients, Scores
from trialweave_protocol.wire import Floats


class TermList:
    """A request's terms, each listed once. Those that the loadings refer to come first."""

    def __init__(self, leading: Sequence[Term]) -> None:
        self.terms = list(leading)
        self._places = {term: place for place, term in enumerate(self.terms)}

    def coefficients(self, terms: Iterable[Term], values: Iterable[float]) -> Coefficients:
        pairs = []
        for term, value in zip(terms, values, strict=True):
            if value:
                place = self._places.setdefault(term, len(self.terms))
                self.terms += [term] * (place == len(self.terms))
                pairs.append((place, float(f"{value:.9g}")))
        return tuple(pairs)


class ScoreSum(NamedTuple):
    values: Floats  # a score for each column or, of `products`, a symmetric matrix
    noise: float  # the SD of every entry's independent noise
    # Where `spread` was asked for: the people within the clip, and the clipped residuals' squares.
    inside: float = 0.0
    squares: float = 0.0


def sum_scores(federation: Federation, request: Scores) -> Steps[ScoreSum]:
    """One masked total over all trials."""
    return _read(request, (yield from federation.steer(request)))


def scores_by_trial(
    federation: Federation, requests: Mapping[str, Scores]
) -> Steps[dict[str, ScoreSum]]:
    """In the clear, each with noise of its own."""
    answers = yield from federation.steer_each(requests)
    return {name: _read(requests[name], answer) for name, answer in answers.items()}


def _read(request: Scores, summed: Summed) -> ScoreSum:
    values, noise, count = summed.values, float(summed.noise[0]), request.columns
    if request.products:
        lower = np.zeros((count + 1, count + 1))
        lower[np.tri(count + 1, dtype=bool)] = values
        return ScoreSum(lower + np.tril(lower, -1).T, noise)
    if not request.spread or not request.clip:
        return ScoreSum(values, noise)
    inside, squares = values[count:] / request.spread
    return ScoreSum(values[:count], noise, inside, squares * request.clip**2)
