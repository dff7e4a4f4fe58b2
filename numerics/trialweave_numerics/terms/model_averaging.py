"""Bayesian averaging over sparse models, from a dictionary's summed cross-products alone.

Each step of the sampler sets one term aside, or none, and then draws a replacement, or none,
from the exact conditional distribution. So it moves freely among near-duplicate terms, which is
how the uncertainty about a knot or a cut point reaches the intervals.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, factorial, log
from typing import NamedTuple

import numpy as np
from scipy.special import chdtr, softmax

from trialweave_numerics.regression import NotEstimable
from trialweave_numerics.terms.library import TermLibrary, covariates_of
from trialweave_numerics.terms.moments import Moments
from trialweave_numerics.terms.reference import reference_of
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Flags, Floats, Integers

MOST_ACTIVE, LONGEST_CLIMB = 70, 15
IDLE = 2.0
# Prior counts of lines and of other terms, most of which are too faint ever to be noticed.
# Each term in the model adds one to its count, so the prior follows the data.
PRIOR_COUNTS = np.array([0.8, 1.5, 1.5, 1.5])
SAME_CUT = 2.0  # log odds for a product that cuts a covariate where a term in the model does
KIND_SHARES = np.array([1, 0.6, 0.5, 0.2])  # lines; of the others, one, two and three shapes
MOST_WEIGHT = np.array([np.inf, 1, 1, 1])  # of the candidates, by kind
SUM_WEIGHT = 0.4  # of a candidate that sums several terms, counted among the lines
# A coefficient's prior variance is one of these multiples of its sampling variance.
SLABS = np.array([4.0, 20.0, 300.0, 20_000.0])
SLAB_SHARES = np.array([0.3, 0.5, 0.17, 0.03])
# A product needs about this chi-squared to outweigh its prior odds, and so to be found.
FOUND_AT = 20.0
_HIDDEN = FOUND_AT / (1 + SLABS)
# The mean square of a term's coefficient while it stays below that, in its sampling variance.
FAINT_SQUARE = float(
    SLAB_SHARES @ (SLABS * (chdtr(1, _HIDDEN) + SLABS * chdtr(3, _HIDDEN)) / (1 + SLABS))
)
_HALF_CAUCHY = np.tan(np.pi / 2 * (np.arange(200) + 0.5) / 200)  # equally likely values


class Sparsity(NamedTuple):
    """The prior for the number of terms.

    With k of a kind in the model, `thinning` multiplies the odds of another by
    (k + 2) / (k + 2 + thinning). The count is then beta-negative-binomial: mostly small, with a
    long tail. Without it every count is about as likely, which suits a prognosis.
    """

    first_term: float = 0.5  # times its odds, since often no covariate matters at all
    thinning: float = 0.0


@dataclass(frozen=True)
class Posterior:
    terms: list[Term]
    mean: Floats
    covariance: Floats
    inclusion: Floats
    gram: Floats
    dispersion: float
    unlisted: float = 0.0  # the number of further terms that the prior expects among non-candidates


def average_models(
    library: TermLibrary,
    terms: Sequence[Term],
    moments: Moments,
    variances: Floats,
    steps: int,
    rng: np.random.Generator,
    composites: Floats | None = None,
    sparsity: Sparsity = Sparsity(),  # noqa: B008
) -> Posterior:
    """The posterior of all coefficients. The first column, the intercept, is in every model.

    `terms` names the columns, with () for one that is no single term, and `variances` gives
    their variances among people. Each column of `composites` is one more such candidate: a fixed
    combination of the columns.
    """
    width = len(moments.cross)
    extra = np.zeros((width, 0)) if composites is None else composites
    candidates, chain = _prepared(library, terms, moments, variances, extra, sparsity)
    mean, spread, inclusion, dispersion, unlisted = chain.sample(steps, rng)
    seen = np.flatnonzero(np.diag(spread))
    spread = spread[np.ix_(seen, seen)]
    covariance = candidates[:, seen] @ spread @ candidates[:, seen].T
    covariance[0, 0] += 1 / moments.gram[0, 0]
    coefficients = candidates @ mean
    coefficients[0] += moments.cross[0] / moments.gram[0, 0]
    # A composite's inclusion is shared among its terms.
    parts = (extra != 0) / np.maximum(np.count_nonzero(extra, axis=0), 1)
    included = np.append(1, inclusion[: width - 1]) + parts @ inclusion[width - 1 :]
    return Posterior(
        list(terms),
        coefficients,
        covariance,
        np.minimum(included, 1).round(3),
        moments.gram,
        dispersion,
        unlisted,
    )


def missed_square(
    library: TermLibrary, fit: Posterior, responses: Floats, lengths: Floats, residual: Floats
) -> float:
    """The posterior mean of what a sparse fit lacks, as a chi-squared.

    That is many faint terms, each in proportion to its prior weight. Their total has a long-tailed
    prior, whose median is what the terms that were never candidates are expected to add. Only
    residuals along likely terms count as evidence, so a misjudged noise level hardly does.

    The `residual` is of figures with unit noise, and their `responses` are to each term beyond the
    intercept, whose whole information is its length.
    """
    responses = responses * np.sqrt(_prior_shares(library, fit.terms[1:]) / (lengths + 1e-9))
    strengths, directions = np.linalg.eigh(responses @ responses.T)
    totals = fit.unlisted * FAINT_SQUARE * _HALF_CAUCHY**2
    growth = 1 + totals[:, None] * strengths.clip(0)
    chances = softmax(-0.5 * (np.log(growth) + (residual @ directions) ** 2 / growth).sum(axis=1))
    return float(chances @ totals)


def _prior_shares(library: TermLibrary, terms: Sequence[Term]) -> Floats:
    """Each term's chance of being a model's first."""
    kinds = np.array([library.kind(term) for term in terms], dtype=np.intp)
    weights, rates = np.exp(list(map(library.log_weight, terms))), PRIOR_COUNTS * KIND_SHARES
    listed = np.bincount(kinds, weights, len(rates))
    return np.asarray(weights * (rates / rates.sum() / np.maximum(listed, 1))[kinds])


def log_evidence(
    library: TermLibrary,
    terms: Sequence[Term],
    moments: Moments,
    variances: Floats,
    sparsity: Sparsity,
) -> float:
    """Roughly, the log Bayes factor of all the sparse models together against the intercept."""
    no_composites = np.zeros((len(terms), 0))
    return _prepared(library, terms, moments, variances, no_composites, sparsity)[1].climb()


def _prepared(
    library: TermLibrary,
    terms: Sequence[Term],
    moments: Moments,
    variances: Floats,
    extra: Floats,
    sparsity: Sparsity,
) -> tuple[Floats, "_Chain"]:
    """The candidates, as combinations of the columns, and a sampler over them."""
    width = len(moments.cross)
    if not moments.gram[0, 0] > 0:
        raise NotEstimable("the outcome does not vary")
    # Candidates are taken beyond the intercept, and scaled to about unit information.
    candidates = np.hstack([np.eye(width)[:, 1:], extra])
    overlaps = np.hstack([moments.gram[:, 1:], moments.gram @ extra])
    gram = np.vstack([overlaps[1:], extra.T @ overlaps])
    lengths = np.diag(gram).copy()
    candidates[0] -= overlaps[0] / moments.gram[0, 0]
    gram -= np.outer(overlaps[0], overlaps[0]) / moments.gram[0, 0]
    # A term that these data barely see must not get a prior so wide that it explodes elsewhere.
    ratios = np.diag(gram)[: width - 1] / np.where(variances[1:] > 0, variances[1:], np.inf)
    typical = max(float(np.percentile(np.append(ratios, 0), 80)), moments.gram[0, 0])
    expected = typical * np.pad(variances[1:], (0, extra.shape[1]))
    usable = np.diag(gram) > np.maximum(1e-7 * lengths, 1e-4 * expected)
    scales = usable / np.sqrt(np.where(usable, np.maximum(np.diag(gram), expected / 4), 1))
    candidates *= scales
    level = moments.cross[0] / moments.gram[0, 0]

    scaled = Moments(
        gram * scales * scales[:, None],
        moments.cross @ candidates,
        moments.total - level * moments.cross[0],
        moments.freedom - 1,
    )
    prior = _Prior(library, [*terms[1:], *[()] * extra.shape[1]], usable, sparsity)
    return candidates, _Chain(scaled, prior)


class _Prior:
    def __init__(
        self, library: TermLibrary, terms: Sequence[Term], usable: Flags, sparsity: Sparsity
    ) -> None:
        self.sparsity = sparsity
        self._known: dict[frozenset[int], tuple[Floats, Floats, Floats]] = {}
        self.kinds = np.array([library.kind(term) for term in terms], dtype=np.intp)
        # Several sums are mostly parts of one another, so together they get less than one would.
        sum_weight = np.log(SUM_WEIGHT / max(sum(not term for term in terms), 1) ** 2)
        weights = [library.log_weight(term) if term else sum_weight for term in terms]
        self.log_weights = np.where(usable, weights, -np.inf)
        # Many variants of one term must not add up to more than their covariates' whole share.
        families = defaultdict(list)
        for row, term in enumerate(terms):
            if self.kinds[row]:
                families[covariates_of(term)].append(row)
        for family, rows in families.items():
            share = factorial(len(family)) / len(library.axes) ** len(family)
            self.log_weights[rows] -= np.log(max(np.exp(self.log_weights[rows]).sum() / share, 1))
        listed = np.bincount(self.kinds, np.exp(self.log_weights), len(KIND_SHARES))
        possible = np.arange(len(KIND_SHARES)) <= len(library.axes)
        # Few kinds of people leave no room for a term that the candidates do not span.
        unspanned = reference_of(library).distinct > 1 + np.count_nonzero(usable)
        self._unlisted_shares = np.maximum(1 - listed, 0) * possible * unspanned
        # A term in the model makes its traits familiar, and candidates that share them likelier.
        traits: dict[tuple[int, ...], int] = {}
        entries = []
        for row, term in enumerate(terms):
            for factor in term:
                # A line says less than other terms about whether its covariate will matter again.
                use = 1 if self.kinds[row] else 0.5
                found: dict[tuple[int, ...], float] = {
                    (factor.covariate,): use * library.log_familiarity
                }
                for band in library.shapes[factor.covariate].bands(factor):
                    found[factor.covariate, band] = SAME_CUT / 2 * (len(term) > 1)
                for trait, gain in found.items():
                    entries.append((row, traits.setdefault(trait, len(traits)), use, gain))
        self.uses, self.gains = np.zeros((2, len(terms), len(traits)))
        for row, column, use, gain in entries:
            self.uses[row, column], self.gains[row, column] = use, gain

    def log_odds(self, active: Integers) -> Floats:
        """For adding each candidate to the `active` ones."""
        weights, listed, rates = self._given(active)
        # Familiar traits draw weight from the terms of a kind that are no candidates, up to all of
        # it. Any more, and each term in the model would bring in several others.
        return weights + np.log(rates / np.maximum(listed / MOST_WEIGHT, 1))[self.kinds]

    def unlisted(self, active: Integers) -> float:
        """How many more terms it expects among those that are no candidates.

        Finding few says little of terms too faint to find, so these are not thinned.
        """
        return float((PRIOR_COUNTS + self._found(active)) * KIND_SHARES @ self._unlisted_shares)

    def _found(self, active: Integers) -> Integers:
        others = np.count_nonzero(self.kinds[active])
        return np.array([len(active) - others, others, others, others])

    def _given(self, active: Integers) -> tuple[Floats, Floats, Floats]:
        """The candidates' log weights and, by kind, their sum and the odds of one more term."""
        if (key := frozenset(active.tolist())) not in self._known:
            found = self._found(active)
            rates = (PRIOR_COUNTS + found) * KIND_SHARES
            rates *= (found + 2) / (found + 2 + self.sparsity.thinning)
            weights = self.log_weights + self.gains @ self.uses[active].max(axis=0, initial=0)
            weights[active] = -np.inf
            listed = np.asarray(np.bincount(self.kinds, np.exp(weights), len(rates)), np.float64)
            self._known[key] = weights, listed, rates * (1 if key else self.sparsity.first_term)
        return self._known[key]


class _Chain:
    """Candidates are scaled to at most unit information."""

    def __init__(self, moments: Moments, prior: _Prior) -> None:
        self.moments, self.prior, self.lengths = moments, prior, np.diag(moments.gram).copy()
        self.active, self.slabs = np.zeros(0, dtype=np.intp), np.zeros(0)
        self.dispersion = 1.0
        # A chain keeps returning to the same few models.
        self._conditionals: dict[object, tuple[Floats, Floats]] = {}

    def sample(
        self, steps: int, rng: np.random.Generator
    ) -> tuple[Floats, Floats, Floats, float, float]:
        """The posterior mean, covariance, inclusion probabilities, dispersion and unlisted."""
        width, burn_in = len(self.lengths), steps // 4
        expected, first, second = np.zeros((2, width)), np.zeros(width), np.zeros((width, width))
        dispersions, unlisted = [], []
        for step, draws in enumerate(rng.random((steps, 2))):
            conditional = self._move(100.0 if step < burn_in // 4 else IDLE, *draws)
            if step >= burn_in:
                expected += conditional
            if step % 3 == 0:
                _, inverse, coefficients = self._fit()
                # Deviations that no site absorbed act as noise, which may so exceed the sites' own.
                left = self.moments.total - float(coefficients @ self.moments.cross[self.active])
                self.dispersion = round(max(left / max(self.moments.freedom, 1), 1), 2)
                if step >= burn_in:
                    dispersions.append(self.dispersion)
                    unlisted.append(self.prior.unlisted(self.active))
                    first[self.active] += coefficients
                    moment = self.dispersion * inverse + np.outer(coefficients, coefficients)
                    second[np.ix_(self.active, self.active)] += moment
        mean, inclusion = expected / (steps - burn_in)
        covariance = (second - np.outer(first, first) / len(dispersions)) / len(dispersions)
        return mean, covariance, inclusion, float(np.mean(dispersions)), float(np.mean(unlisted))

    def climb(self) -> float:
        """The log of the sum, over the models beside a greedy path, of prior odds × likelihood."""
        total = along = 0.0
        while len(self.active) < min(len(self.lengths), LONGEST_CLIMB):
            log_odds = self._offers(*self._fit())[1]
            along += float(np.logaddexp.reduce(log_odds, axis=None))
            total = float(np.logaddexp(total, along))
            if log_odds.max() < 0:
                break
            slab, term = divmod(int(log_odds.round(3).argmax()), len(self.lengths))
            self.active, self.slabs = (
                np.append(self.active, term),
                np.append(self.slabs, SLABS[slab]),
            )
        return total

    def _offers(self, rows: Floats, inverse: Floats, coefficients: Floats) -> tuple[Floats, Floats]:
        """By slab and candidate: its coefficient if it were added, and the log odds of that."""
        score = self.moments.cross - coefficients @ rows
        information = np.maximum(self.lengths - np.einsum("ij,ij->j", rows, inverse @ rows), 0)
        growth = 1 + SLABS[:, None] * information
        entering = SLABS[:, None] * score / growth
        log_odds = entering * (score / (2 * self.dispersion)) - 0.5 * np.log(growth)
        log_odds += np.log(SLAB_SHARES)[:, None] + self.prior.log_odds(self.active)
        return entering, log_odds

    def _move(self, idle: float, which: float, draw: float) -> Floats:
        """One step, in which setting nothing aside is as likely as `idle` terms are.

        Returns the coefficients' means and inclusion probabilities given the terms that stayed,
        whose averages have less Monte Carlo error than the draws' own.
        """
        stays = np.arange(len(self.active)) != int(which * (len(self.active) + idle))
        self.active, self.slabs = self.active[stays], self.slabs[stays]
        model = frozenset(zip(self.active.tolist(), self.slabs.tolist(), strict=True))
        if (key := (model, idle, self.dispersion)) not in self._conditionals:
            self._conditionals[key] = self._conditional(idle)
        cumulative, expected = self._conditionals[key]
        slab, term = divmod(int(cumulative.searchsorted(draw)), max(len(self.lengths), 1))
        if slab < len(SLABS) and len(self.lengths) and len(self.active) < MOST_ACTIVE:
            self.active = np.concatenate([self.active, [term]])
            self.slabs = np.concatenate([self.slabs, SLABS[slab : slab + 1]])
        return expected

    def _conditional(self, idle: float) -> tuple[Floats, Floats]:
        """The cumulative chances of adding each slab and candidate, and what they lead to."""
        active, (rows, inverse, coefficients) = self.active, self._fit()
        entering, log_odds = self._offers(rows, inverse, coefficients)
        log_none = log(idle * (len(active) + 1 + idle) / (len(active) + idle))
        top = max(log_odds.max(initial=-np.inf), log_none)
        chances = np.exp(np.maximum(log_odds - top, -60))
        chances /= chances.sum() + exp(log_none - top)
        expected = np.array([(chances * entering).sum(axis=0), chances.sum(axis=0)])
        expected[0, active] = coefficients - inverse @ (rows @ expected[0])
        expected[1, active] = 1
        return chances.cumsum(), expected

    def _fit(self) -> tuple[Floats, Floats, Floats]:
        """The active terms' rows of the Gram matrix, posterior covariance and posterior mean."""
        rows = self.moments.gram[self.active]
        inverse = np.asarray(np.linalg.inv(rows[:, self.active] + np.diag(1 / self.slabs)))
        return rows, inverse, inverse @ self.moments.cross[self.active]
