"""The exit for fixed answers in the clear: one function for each type of statistic.

Sums leave by `sums.py`. Whatever is of neither kind is refused, and nothing is sent.
"""

import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import BlurredEstimates, BlurredMeans, FixedRequest
from trialweave_protocol.outcomes.continuous import person_part
from trialweave_protocol.policies import OVERALL_FIGURES, Policy
from trialweave_protocol.wire import Floats
from trialweave_site.release.blur import FRESH, LASTING, Blur
from trialweave_site.release.draws import Draws
from trialweave_site.unreleased import Counts, Estimates, Means, Shifted, SmallModel

FEWEST_FOR_A_MEAN = 3  # by a blurred count
# A variance is a second look at the events behind an estimate, so it is blurred by more than one.
VARIANCE_PARTS = 1.5
MOST_VARIANCE_BLUR = 0.8  # in its logarithm
STEPS_PER_ERROR = 1024  # rounding hides the last digits, which floating point does not blur
_NOTHING = 1e-10  # an eigenvalue of a correlation matrix that is rounding error


class Unsafe(Exception):
    """An operation returned something that may not leave. It is a fault in the operation."""


@dataclass
class Exit:
    """For one answer of one trial."""

    blur: Blur
    policy: Policy
    request: FixedRequest[Any] | None = None  # none for a standing
    room: int = 0
    about_outcome: int = 0  # figures so far
    descriptive: int = 0
    # An operation yields most of its counts before it returns them.
    _counted: dict[tuple[str, float, float], int] = field(default_factory=dict)

    def answer(self, returned: object) -> Any:
        """An operation's statistics as wire data, if they are no more than its request allows."""
        assert self.request
        statistics = self.settled(returned)
        self.about_outcome = self.descriptive = 0
        released, cohort = self.release(statistics), self.blur.cohort
        if self.about_outcome > self.room + OVERALL_FIGURES:
            raise Unsafe(f"{self.about_outcome} figures about the outcome are too many")
        if self.descriptive > self.request.most_descriptive(cohort.rows):
            raise Unsafe(f"{self.descriptive} descriptive figures are more than were declared")
        return self.request.answer.model_validate(released)

    def settled(self, returned: object) -> object:
        """What an operation returns at last, once it has seen blurred whatever it yields."""
        if not isinstance(returned, Generator):
            return returned
        try:
            statistic = next(returned)
            while True:
                seen = self._shift if type(statistic) is Shifted else self.release
                statistic = returned.send(seen(statistic))
        except StopIteration as stop:
            return stop.value

    def release(self, statistic: object) -> Any:
        if type(statistic) is Counts:
            return self.counts(statistic)
        if type(statistic) is Means:
            return self.means(statistic)
        if type(statistic) is Estimates:
            return self.estimates(statistic)
        if type(statistic) is SmallModel:
            return self.model(statistic)
        if isinstance(statistic, Mapping):
            return {name: self.release(each) for name, each in statistic.items()}
        if isinstance(statistic, list | tuple):
            return [self.release(each) for each in statistic]
        if statistic is not None:
            raise Unsafe(f"the gate does not know how to release a {type(statistic).__name__}")
        return None

    def counts(self, statistic: Counts) -> tuple[int, ...]:
        names, given = statistic.names, np.asarray(statistic.counts, dtype=np.float64)
        if given.shape != (len(names),) or not all(map(float.is_integer, given.tolist())):
            raise Unsafe("counts must be whole numbers, each with a name")
        self._tally(len(names), statistic.of_outcome)
        parts = [max(statistic.part, 1)] * len(names)
        return tuple(map(self._count, names, given.tolist(), parts))

    def means(self, statistic: Means) -> BlurredMeans:
        self._tally(2 * len(statistic.names), statistic.of_outcome)
        pairs: list[tuple[float | None, float | None]] = []
        columns = statistic.columns() if callable(statistic.columns) else statistic.columns
        for name, column in zip(statistic.names, columns.T, strict=True):
            known = ~np.isnan(column)
            everyone = column if known.all() else column[known]
            among = statistic.among
            values = everyone if among is None else column.compress(known & among)
            people = self._count(f"people with {name}", len(values))
            if not len(values) or (self.policy.guarded and people < FEWEST_FOR_A_MEAN):
                pairs.append((None, None))
            else:
                pairs.append(self.mean_and_sd(name, values, person_part(everyone)))
        return BlurredMeans(means=tuple(m for m, _ in pairs), sds=tuple(s for _, s in pairs))

    def mean_and_sd(
        self, name: str, values: Floats, part: float, least_square: float = 0
    ) -> tuple[float, float]:
        n, total = len(values), float(values.sum())
        squares = (values - total / n) ** 2
        spread = float(squares.sum())
        if not self.policy.guarded:
            return total / n, math.sqrt(spread / max(n - 1, 1))
        # The largest square counts too, or an outlier's value could be read from the deviation.
        square_part = max(part**2, squares.max(), least_square)
        total += part * self.blur.figure(name, total)
        spread += square_part * self.blur.figure(f"squares of {name}", spread)
        sd = math.sqrt(max(abs(spread), square_part / 4) / max(n - 1, 1))
        mean, sd = _rounded(np.array([total / n, sd]), sd / math.sqrt(n)).tolist()
        return mean, sd

    def estimates(self, statistic: Estimates) -> BlurredEstimates:
        values, root = self._estimates(statistic)
        return BlurredEstimates(values=values, covariance=root @ root.T)

    def model(self, statistic: SmallModel) -> PortableModel:
        basis = statistic.basis
        factors = [factor for term in basis.terms for factor in term]
        if basis.log_odds or not (self.request and all(map(self.request.names, factors))):
            raise Unsafe("a model's terms must be public")
        values, root = self._estimates(statistic.coefficients)
        missed = statistic.approximation_variance
        if self.policy.guarded:
            # To one digit, after noise of a half.
            draw = self._fresh(f"approximation {missed:.6e}").normal(1)[0]
            missed = float(f"{missed * math.exp(draw / 2 - 1 / 8):.0e}")
        return PortableModel(
            basis=basis, coefficients=values, covariance_root=root, approximation_variance=missed
        )

    def _estimates(self, statistic: Estimates) -> tuple[Floats, Floats]:
        """The blurred values, and a root of their blurred covariance."""
        cohort = self.blur.cohort
        if not self.policy.guarded:
            fit = statistic.refit(np.zeros(len(cohort)))
            self._tally(len(fit.values), statistic.of_outcome)
            return fit.values, _root(fit.covariance)
        # With each person's SD the root of their leverage, any cell's total has an SD of one part.
        shift = self._part(statistic) * np.sqrt(_leverages(statistic.directions))
        blur = self.blur if statistic.visit is None else self.blur.at_visit(statistic.visit)
        fit = statistic.refit(LASTING * shift * blur.people(statistic.of_outcome))
        self._tally(width := len(fit.values), statistic.of_outcome)
        moved = fit.influence * shift[:, None]
        noise = moved.T @ moved
        draws = self._fresh(*(f"{value:.6e}" for value in fit.values))
        values = fit.values + FRESH * _root(noise) @ draws.about("values").normal(width)
        parts = VARIANCE_PARTS / (3 if statistic.covariance_shifts else 1)
        wobble = draws.about("covariance").normal(width**2).reshape(width, width)
        root = _blurred_root(fit.covariance + noise, parts * noise, wobble)
        # A figure that nobody moves would be exact, so it does not leave.
        errors = np.linalg.norm(root, axis=1) * (np.diag(noise) > 0)
        return _rounded(values, errors), _rounded(root, errors[:, None])

    def _shift(self, wanted: Shifted) -> Floats:
        people = len(self.blur.cohort)
        leverage = min(max(wanted.figures, 1) / max(people, 1), 1) * self.policy.guarded
        return self._part(wanted) * math.sqrt(leverage) * self.blur.searching(wanted.of_outcome)

    def _part(self, statistic: Estimates | Shifted) -> float | Floats:
        if statistic.part is not None:
            return statistic.part
        return self.blur.part() if statistic.of_outcome else 1.0

    def _fresh(self, *purpose: object) -> Draws:
        return self.blur.fresh(self.request and self.request.digest(), *purpose)

    def _count(self, name: str, exact: float, part: float = 1) -> int:
        if not self.policy.guarded:
            return round(exact)
        if (key := (name, exact, part)) not in self._counted:
            self._counted[key] = round(exact + part * self.blur.figure(name, exact))
        return self._counted[key]

    def _tally(self, figures: int, of_outcome: bool) -> None:
        self.about_outcome += figures * of_outcome
        self.descriptive += figures * (not of_outcome)


def _rounded(values: Floats, errors: Floats | float) -> Floats:
    """To a power of two that follows from released figures; to zero where the error is zero."""
    steps = np.ldexp(np.greater(errors, 0) / STEPS_PER_ERROR, np.frexp(errors)[1])
    return np.rint(values / (steps + (steps == 0))) * steps + 0.0


def _power(matrix: Floats, exponent: float) -> Floats:
    """Of a symmetric matrix whose entries are near 1, within the directions that it has."""
    roots, vectors = np.linalg.eigh(matrix)
    kept = roots > _NOTHING * max(roots.max(initial=0), 0)
    return (vectors[:, kept] * roots[kept] ** exponent) @ vectors[:, kept].T


def _scales(covariance: Floats) -> Floats:
    scales = np.sqrt(np.maximum(np.diag(covariance), 0))
    return np.where(scales > 0, scales, 1)


def _root(covariance: Floats) -> Floats:
    scales = _scales(covariance)
    root = scales[:, None] * _power(covariance / np.outer(scales, scales), 0.5)
    # No variance means no estimate, and rounding error would make it a certain one.
    return root * (np.diag(covariance) > 0)[:, None]


def _leverages(columns: Floats) -> Floats:
    products = columns.T @ columns
    scales = _scales(products)
    whitened = columns @ (_power(products / np.outer(scales, scales), -0.5) / scales[:, None])
    return np.einsum("ij,ij->i", whitened, whitened)


def _blurred_root(covariance: Floats, part: Floats, draws: Floats) -> Floats:
    """In each direction the variance changes by a factor, of about 1 + `part` ÷ `covariance`."""
    scales = _scales(covariance)
    outer = np.outer(scales, scales)
    inverse = _power(covariance / outer, -0.5)
    shares, vectors = np.linalg.eigh(inverse @ (part / outer) @ inverse)
    shares = shares.clip(0, MOST_VARIANCE_BLUR)
    # One person's part is spread over as many directions as have much of it.
    shares /= math.sqrt(shares.sum() / shares.max()) if shares.any() else 1
    spread = (vectors * np.sqrt(shares)) @ vectors.T
    logarithms, axes = np.linalg.eigh(spread @ (draws + draws.T) @ spread / 2)
    return _root(covariance) @ (axes * np.exp(logarithms / 2)) @ axes.T
