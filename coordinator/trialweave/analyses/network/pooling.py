"""From trials' contrasts to every pair's effect, its direct and indirect parts, and the ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
from scipy.special import stdtr

from trialweave.analyses.meta.asymmetry import FEWEST_TRIALS, Funnel, last_slope, predictor_for
from trialweave.analyses.meta.result import JointTest, PooledEstimate, prediction_interval
from trialweave.analyses.network.result import Comparison, Ranking, versus
from trialweave.analyses.results import Estimate, Interval
from trialweave_numerics.networks import Contrasts, Fit, Network, differences
from trialweave_protocol.plan.network import Network as Options
from trialweave_protocol.wire import Floats

_DRAWS = 10_000  # so a rank's chance is right to about half a percentage point
_NO_INDIRECT = 1e-6  # of a pair's information
_MOST_REMOVED = 0.5  # of a variance, since the noise that a total removes is known only roughly

# Rows, each with its part of a root of the noise that a total has taken out of them together.
RemovedNoise = Sequence[tuple[Contrasts, Floats]]


def without_noise(covariance: Floats, noise: Floats) -> Floats:
    share = np.linalg.eigvals(np.linalg.solve(covariance, noise)).real.max()
    return covariance - noise * _MOST_REMOVED / max(float(share), _MOST_REMOVED)


class ArmEffects:
    """Against the first arm. `spare` counts the trials' contrasts less the effects."""

    def __init__(self, arms: Sequence[str], fit: Fit, spare: int, options: Options) -> None:
        self.arms, self.fit, self.spare = list(arms), fit, spare
        self.random = options.pooling != "common" and spare > 0
        self.df = spare if self.random and options.interval == "hksj" else None
        self.widening = max(fit.unexplained / self.df, 1) if self.df else 1.0
        self.covariance = fit.covariance * self.widening

    def against_reference(self) -> dict[str, PooledEstimate]:
        """By arm."""
        estimates, tau2 = {}, self.fit.tau2
        for place, arm in enumerate(self.arms[1:], 1):
            value, variance = self.fit.effects[place], self.covariance[place, place]
            new = prediction_interval(value, variance + tau2, self.spare) if self.random else None
            estimates[arm] = PooledEstimate.of(value, variance, self.df, tau2=tau2, prediction=new)
        return estimates


class Pooled(ArmEffects):
    """The trials must link all the arms, of which the first is the reference."""

    def __init__(
        self,
        trials: Sequence[Contrasts],
        arms: Sequence[str],
        options: Options,
        removed: RemovedNoise = (),
    ) -> None:
        network = self.network = Network(trials, arms)
        super().__init__(arms, network.fit(options.pooling), network.heterogeneity.df, options)
        own = np.diag(self.fit.covariance)
        self._variances = own[:, None] + own - 2 * self.fit.covariance
        if removed:
            fit = self.fit
            scores = (row.design(arms).T @ row.weights(fit.tau2) @ root for row, root in removed)
            root = fit.covariance @ np.sum(list(scores), axis=0)
            left = without_noise(fit.covariance[1:, 1:], root[1:] @ root[1:].T)
            self.covariance = self.widening * np.pad(left, (1, 0))

    def _pair(self, a: int, b: int) -> float:
        """The variance of the network's estimate of one arm against another."""
        return float(self.covariance[a, a] + self.covariance[b, b] - 2 * self.covariance[a, b])

    def _estimate(self, value: float, variance: float) -> Estimate:
        return Estimate.of(value, variance * self.widening, self.df)

    def tests(self) -> dict[str, JointTest | None]:
        whole, within = self.network.heterogeneity, self.network.within_designs()
        # Few trials may show τ² within designs, and a chi-squared would take it as known.
        known_from = within.df if self.df and within.df else None
        tests = {
            "heterogeneity": (whole.q, whole.df, None),
            "within_designs": (within.q, within.df, None),
            "inconsistency": (*self.network.inconsistency(self.random), known_from),
        }
        return {name: JointTest.of(*test) if test[1] else None for name, test in tests.items()}

    def comparisons(self) -> dict[str, Comparison]:
        """The indirect estimate is what the network's and the direct one together imply."""
        heads: dict[tuple[str, ...], list[tuple[float, float]]] = {}
        trials = Counter[tuple[str, ...]]()
        for trial in self.network.trials:
            for control, treated in combinations(sorted(trial.arms, key=self.arms.index), 2):
                value, variance = trial.pair(treated, control)
                weight = 1 / (variance + trial.share * self.fit.tau2)
                heads.setdefault((control, treated), []).append((weight, weight * value))
                trials[control, treated] += trial.trials
        comparisons = {}
        for (b, control), (a, treated) in combinations(enumerate(self.arms), 2):
            value, variance = self.fit.effects[a] - self.fit.effects[b], self._variances[a, b]
            own = heads.get((control, treated), [])
            whole = Estimate.of(value, self._pair(a, b), self.df)
            parts: dict[str, Estimate | float] = {"indirect": whole}
            if own:
                weight, total = map(sum, zip(*own, strict=True))
                direct, share = total / weight, min(variance * weight, 1)
                parts = {"direct": self._estimate(direct, 1 / weight), "direct_share": share}
                if share < 1 - _NO_INDIRECT:
                    rest, spread = (value - share * direct) / (1 - share), variance / (1 - share)
                    parts["indirect"] = self._estimate(rest, spread)
                    parts["gap"] = self._estimate(direct - rest, 1 / weight + spread)
            comparisons[versus(treated, control)] = Comparison(
                treated=treated,
                control=control,
                network=whole,
                trials=trials[control, treated],
                **parts,
            )
        return comparisons

    def funnel(
        self, trials: Mapping[str, Contrasts], sizes: Mapping[str, int], measure: str
    ) -> Funnel | None:
        """Whether small trials favour their later arms, beyond what each comparison explains."""
        if len(trials) < FEWEST_TRIALS:
            return None
        predictor, points, blocks = predictor_for(measure, [*sizes.values()]), {}, []
        effects = dict(zip(self.arms, self.fit.effects.tolist(), strict=True))
        for name, trial in trials.items():
            first, smallness = min(trial.arms, key=self.arms.index), np.zeros(len(trial.arms))
            for place, arm in enumerate(trial.arms):
                if arm != first:
                    value, variance = trial.pair(arm, first)
                    residual, se = value - effects[arm] + effects[first], variance**0.5
                    points[f"{name}: {versus(arm, first)}"] = residual, se
                    smallness[place] = sizes[name] ** -0.5 if predictor == "size" else se
            columns = trial.design(self.arms)[:, 1:], differences(len(smallness)) @ smallness
            blocks.append(trial.turned[0] @ np.column_stack([trial.values, *columns]))
        stacked = np.vstack(blocks)
        variances = np.concatenate([trial.turned[1] for trial in trials.values()])
        slope = last_slope(stacked[:, 0], variances, stacked[:, 1:][:, stacked[:, 1:].any(axis=0)])
        return Funnel(points=points, centre=0, predictor=predictor, slope=slope)

    def rankings(self, sign: int) -> dict[str, Ranking]:
        """The highest `sign` × effect ranks first. The draws are the same in every run."""
        count, effects = len(self.arms), sign * self.fit.effects
        errors = np.sqrt([[self._pair(a, b) or 1 for a in range(count)] for b in range(count)])
        ahead = stdtr(self.df or np.inf, (effects[:, None] - effects) / errors)
        scores = (ahead.sum(axis=1) - 0.5) / (count - 1)
        random = np.random.default_rng(0)
        draws = np.zeros((_DRAWS, count))
        root = np.linalg.cholesky(self.covariance[1:, 1:])
        draws[:, 1:] = random.standard_normal((_DRAWS, count - 1)) @ root.T
        if self.df:
            draws /= np.sqrt(random.chisquare(self.df, (_DRAWS, 1)) / self.df)
        order = np.argsort(-(effects + draws), axis=1)
        chances = np.array([np.bincount(each, minlength=count) for each in order.T]).T / _DRAWS
        return {
            self.arms[place]: _ranking(scores[place], chances[place])
            for place in np.argsort(-scores, kind="stable")
        }


def _ranking(score: float, chances: Floats) -> Ranking:
    lower, median, upper = (np.searchsorted(chances.cumsum(), [0.025, 0.5, 0.975]) + 1).tolist()
    limits = Interval(lower=lower, upper=upper)
    return Ranking(p_score=score, chances=chances.tolist(), median=median, interval=limits)
