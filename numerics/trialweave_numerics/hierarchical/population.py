"""Made-up people for each trial: its own margins, joined by one Gaussian copula for all trials.

They stand in for the cross-products of terms, which would be far too costly to release.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from trialweave_numerics.hierarchical.moderation import features
from trialweave_numerics.marginals import distribution, is_whole
from trialweave_numerics.terms.axes import typical_values
from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary
from trialweave_protocol.bases import Levels, Term
from trialweave_protocol.operations.describe import Marginals
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.wire import Flags, Floats

MATCHED_ROWS, MATCHING_STEPS = 2000, 4
LEAST_ROOT = 0.002  # of the copula's correlation matrix


class Population:
    """Each feature has a latent normal score, and people are given values in the order of it."""

    def __init__(
        self,
        library: TermLibrary,
        terms: Sequence[Term] = (),
        products: Floats | None = None,
        noise: float = 0.0,
    ) -> None:
        """`products` are the cross-products of the `terms` within trials, with so much noise."""
        self.library, self.features = library, [*library.spikes, *features(library)]
        self._rng = np.random.default_rng(0)
        self._root = np.eye(len(self.features))
        places = {term: place for place, term in enumerate(terms)}
        known = [j for j, feature in enumerate(self.features) if feature in places]
        if products is not None and len(known) > 1:
            among = np.ix_(*[[places[self.features[j]] for j in known]] * 2)
            self._match(known, products[among], noise)

    def people(self, count: int, own: Marginals | None = None) -> Floats:
        """With a trial's `own` margins, or else those of all trials."""
        return self._assign(self._scores(count, self._root), own)

    def _scores(self, count: int, root: Floats) -> Floats:
        scores = self._rng.standard_normal((count, len(self.features)))
        if count >= 3 * len(self.features) and self.features:
            # With no chance correlation, fewer people serve.
            scores -= scores.mean(axis=0)
            root = solve_triangular(cholesky(scores.T @ scores / count), root)
        # Transposed, so that each feature's scores stay together.
        return (root.T @ scores.T).T

    def _match(self, known: list[int], products: Floats, noise: float) -> None:
        """Move the latent correlations until the features' are as released."""
        owners = np.array([self.features[j][0].covariate for j in known])
        free = owners[:, None] != owners
        wanted, errors = _correlations(products, free, noise)
        wanted *= wanted**2 / (wanted**2 + errors**2 + 1e-12)
        latent = np.eye(len(self.features))
        scores = self._scores(MATCHED_ROWS, latent)
        reached = np.zeros_like(wanted)
        for step in range(MATCHING_STEPS):
            if step:
                people = self._assign(scores @ self._root, None)
                design = BasisEvaluator(people).design([self.features[j] for j in known])
                reached = _correlations(np.cov(design.T), free, 0.0)[0]
            latent[np.ix_(known, known)] += free * (wanted - reached) * (1.4 if step else 1)
            values, vectors = np.linalg.eigh(latent)
            root = (vectors * np.sqrt(values.clip(LEAST_ROOT))) @ vectors.T
            self._root = root / np.linalg.norm(root, axis=0)

    def _assign(self, latent: Floats, own: Marginals | None) -> Floats:
        count, axes = len(latent), self.library.axes
        people = np.full((count, len(axes)), np.nan, order="F")
        scores: dict[int, dict[Term, Floats]] = {place: {} for place in range(len(axes))}
        for feature, column in zip(self.features, latent.T, strict=True):
            scores[feature[0].covariate][feature] = column
        for place, axis in enumerate(axes):
            left, mine = np.arange(count), scores[place]
            blank = mine.pop((Levels(covariate=place, levels=(), blank=True),), None)
            if blank is not None:
                left = np.argsort(blank)[: count - round(count * self._blank_share(place, own))]
            values = self._values(place, len(left), own)
            if axis.levels <= 2:
                # Who is at a spike has a score of its own, as in a hurdle model.
                for spike in self.library.shapes[place].spikes:
                    left = left[np.argsort(mine.pop((spike,))[left])]
                    below = np.count_nonzero(values <= spike.low)
                    parts = [slice(below), slice(below, None)]
                    at, rest = parts if spike.low == axis.quantiles[0] else parts[::-1]
                    people[left[at], place] = values[at]
                    left, values = left[rest], values[rest]
                order = np.argsort(next(iter(mine.values()))[left]) if mine else slice(None)
                people[left[order], place] = values
                continue
            for (factor,), column in mine.items():
                level = factor.levels[0] if isinstance(factor, Levels) else 0
                left = left[np.argsort(-column[left])]
                taken, left = np.split(left, [np.count_nonzero(values == level)])
                people[taken, place] = level
            people[left, place] = np.argmax(axis.shares or [1])
        return people

    def _blank_share(self, place: int, own: Marginals | None) -> float:
        if own is None:
            return self.library.axes[place].blank_share
        missing, people = own.marginals[place].missing[0], max(own.people[0], 1)
        if missing > people - SURELY_SOMEONE:
            return 1.0
        return missing / people if missing >= SURELY_SOMEONE - 1 else 0.0

    def _values(self, place: int, count: int, own: Marginals | None) -> Floats:
        """In ascending order."""
        axis = self.library.axes[place]
        if not count:
            return np.zeros(0)
        ranks = (np.arange(count) + 0.5) / count
        marginal = own.marginals[place] if own else None
        if marginal and len(marginal.levels) == axis.levels and max(marginal.levels, default=0) > 0:
            counts = np.clip(marginal.levels, 0, None)
            return np.searchsorted(np.cumsum(counts) / counts.sum(), ranks).astype(np.float64)
        if own and marginal and (curve := distribution(own.people[0], marginal)):
            values = np.interp(ranks, curve.shares, curve.points)
            return values.round() if is_whole(marginal) else values
        return typical_values(axis, count)


def _correlations(products: Floats, free: Flags, noise: float) -> tuple[Floats, Floats]:
    """And their errors. Each feature is taken beyond its covariate's earlier ones, as its score is.

    `free` marks the pairs that are of different covariates.
    """
    weights, own = np.eye(len(products)), products * ~free
    own = own + np.diag(3 * noise + 1e-6 * np.abs(np.diag(own)) + 1e-12)
    for place in range(len(own)):
        pivot = max(own[place, place], 3 * noise, 1e-12)
        later = place + 1 + np.flatnonzero(~free[place, place + 1 :])
        slopes = own[later, place] / pivot
        weights[later] -= np.outer(slopes, weights[place])
        own[np.ix_(later, later)] -= np.outer(slopes, own[place, later])
        weights[place] /= np.sqrt(pivot)
    lengths = np.linalg.norm(weights, axis=1)
    return (weights @ products @ weights.T).clip(-1, 1), noise * np.outer(lengths, lengths)
