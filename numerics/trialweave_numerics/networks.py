"""Network meta-analysis: trials' contrasts among their arms, pooled by generalised least squares.

A trial's true contrasts vary with covariance τ²P, where P has 1 on its diagonal and ½ off it. Each
trial is turned so that P becomes the identity and its own covariance diagonal. The network is then
an ordinary meta-regression on independent estimates.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from trialweave_numerics.meta_analysis import Heterogeneity, Pooling, heterogeneity, regression_reml
from trialweave_protocol.wire import Floats


def differences(arms: int) -> Floats:
    """From a figure for each arm to each later arm's less the first's."""
    return np.eye(arms)[1:] - np.eye(arms)[0]


@dataclass(frozen=True)
class Contrasts:
    """One trial's effects of each later arm against its first."""

    arms: tuple[str, ...]
    values: Floats
    covariance: Floats
    share: float = 1  # of τ²: less than 1 for the average of several trials
    trials: int = 1  # of which each has every arm

    @classmethod
    def of_arms(cls, arms: Sequence[str], values: Floats, variances: Floats) -> Self:
        return cls(tuple(arms), values[1:] - values[0], np.diag(variances[1:]) + variances[0])

    @cached_property
    def padded(self) -> tuple[Floats, Floats]:
        """With the first arm too, at zero."""
        covariance = np.zeros((len(self.arms),) * 2)
        covariance[1:, 1:] = self.covariance
        return np.append(0, self.values), covariance

    def pair(self, treated: str, control: str) -> tuple[float, float]:
        """The effect and its variance."""
        a, b = self.arms.index(treated), self.arms.index(control)
        values, v = self.padded
        return float(values[a] - values[b]), float(v[a, a] + v[b, b] - 2 * v[a, b])

    def design(self, arms: Sequence[str]) -> Floats:
        """A row per contrast, and a column for each of the network's arms."""
        return differences(len(self.arms)) @ np.equal.outer(self.arms, arms)

    def weights(self, tau2: float) -> Floats:
        between = self.share * tau2 * (np.eye(len(self.values)) + 1) / 2
        return np.asarray(np.linalg.inv(self.covariance + between), dtype=np.float64)

    @cached_property
    def turned(self) -> tuple[Floats, Floats]:
        """The turn, and the variances after it."""
        count = len(self.values)
        root = np.sqrt(2 / self.share) * (np.eye(count) - (1 - (count + 1) ** -0.5) / count)
        variances, axes = np.linalg.eigh(root @ self.covariance @ root)
        return axes.T @ root, variances


def is_covariance(matrix: Floats, width: int) -> bool:
    if matrix.shape != (width, width) or not width or np.diag(matrix).min() <= 0:
        return False
    scales = np.sqrt(np.diag(matrix))
    return bool(np.linalg.eigvalsh(matrix / np.outer(scales, scales))[0] > 1e-9)


def at_least(covariance: Floats, least: Floats) -> Floats:
    """The covariance, raised in just those directions in which it is under `least`."""
    root = np.linalg.cholesky(least)
    ratios, axes = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, covariance).T))
    return np.asarray((root @ axes * ratios.clip(1)) @ (root @ axes).T)


def pieces(groups: Iterable[Sequence[str]]) -> list[set[str]]:
    """The sets of arms that chains of trials link."""
    linked: list[set[str]] = []
    for group in map(set, groups):
        touching = [each for each in linked if each & group]
        linked = [each for each in linked if not each & group] + [group.union(*touching)]
    return linked


class Fit(NamedTuple):
    effects: Floats  # of each arm against the first, whose own is 0
    covariance: Floats
    tau2: float
    unexplained: float  # the weighted sum of squares at that τ²


class Network:
    """The trials must link all the arms."""

    def __init__(self, trials: Sequence[Contrasts], arms: Sequence[str]) -> None:
        self.trials, self.arms = trials, list(arms)
        self._values = np.concatenate([each.turned[0] @ each.values for each in trials])
        self._variances = np.concatenate([each.turned[1] for each in trials])
        self._columns = np.vstack([each.turned[0] @ each.design(self.arms) for each in trials])
        self._design = self._columns[:, 1:]
        self._owners = np.repeat(np.arange(len(trials)), [len(each.values) for each in trials])

    @cached_property
    def heterogeneity(self) -> Heterogeneity:
        """All that a common effect leaves unexplained."""
        return heterogeneity(self._values, self._variances, self._design)

    def fit(self, pooling: Pooling) -> Fit:
        tau2 = 0.0
        if pooling == "dl":
            tau2 = self.heterogeneity.dersimonian_laird
        elif pooling == "reml" and self.heterogeneity.df:
            tau2 = regression_reml(self._values, self._variances, self._design)
        weights = 1 / (self._variances + tau2)
        covariance = np.linalg.inv((self._design.T * weights) @ self._design)
        effects = covariance @ ((self._values * weights) @ self._design)
        unexplained = float(weights @ np.square(self._values - self._design @ effects))
        return Fit(np.append(0, effects), np.pad(covariance, (1, 0)), tau2, unexplained)

    def within_designs(self, tau2: float = 0) -> Heterogeneity:
        """What is left when each set of arms that trials compare has effects of its own."""
        rows: dict[frozenset[str], list[int]] = {}
        for row, owner in enumerate(self._owners.tolist()):
            rows.setdefault(frozenset(self.trials[owner].arms), []).append(row)
        parts = [
            heterogeneity(
                self._values[own],
                self._variances[own] + tau2,
                self._columns[own][:, [self.arms.index(arm) for arm in sorted(arms)[1:]]],
            )
            for arms, own in rows.items()
            if len(own) >= len(arms)
        ]
        df = sum(each.df for each in parts)
        trace = sum(each.df / each.typical_variance for each in parts)
        return Heterogeneity(sum(each.q for each in parts), df, df / trace if df else np.inf)

    def inconsistency(self, random: bool) -> tuple[float, int]:
        """The design-by-treatment interaction's chi-squared and its degrees of freedom.

        τ² comes from within designs, since the network's own would absorb the inconsistency.
        """
        tau2 = self.within_designs().dersimonian_laird if random else 0
        whole = heterogeneity(self._values, self._variances + tau2, self._design)
        within = self.within_designs(tau2)
        return max(whole.q - within.q, 0), whole.df - within.df
