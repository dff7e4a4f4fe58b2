"""Whether a better test could find more reversed arms without raising more false alarms.

python benchmarks/reversed_arms.py [FEDERATIONS]

The check is set beside a Bayes factor for "one trial is reversed" and beside a likelihood ratio
that is told the true mean effect and heterogeneity. Prints the table in docs/benchmarks.md.
"""

import sys
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from integrity_checks import synthetic_plan
from trialweave.checks.descriptions import ArmSummary, Description, Moments
from trialweave.checks.reversals import reversal_findings
from trialweave_protocol.plan import Plan
from trialweave_protocol.wire import Floats

# The effect's mean and its SD between trials. The first is that of integrity_checks.py.
DESIGNS = [(0.5, 0.15), (0.5, 0.25), (0.3, 0.2), (0, 0.2), (0.5, 0.5)]
_PLAN = Plan.model_validate(synthetic_plan("normal"))
_ROWS = _PLAN.analyses["only"].rows(_PLAN)
_BETWEEN = np.geomspace(0.02, 2, 25)
_PRIOR = -(np.log(_BETWEEN / 0.15) ** 2) / 2


@dataclass(frozen=True)
class Effects:
    """Of 3 to 10 synthetic trials of 200 to 1,000 people, in SDs of the outcome."""

    estimates: Floats
    sizes: Floats
    sds: Floats

    @classmethod
    def drawn(cls, random: np.random.Generator, mean: float, between: float) -> "Effects":
        count = random.integers(3, 11)
        sizes = 2 * np.exp(random.uniform(np.log(100), np.log(500), count)).round()
        sds = np.hypot(random.uniform(0.7, 1.4, count), 0.42)  # noise, and the covariates' part
        true = random.normal(mean, between, count) / sds
        return cls(random.normal(true, 2 / np.sqrt(sizes)), sizes, sds)

    def reversed(self) -> "Effects":
        return Effects(np.append(-self.estimates[0], self.estimates[1:]), self.sizes, self.sds)

    def named(self) -> list[str]:
        """The trials that the check doubts, by their positions."""
        described = []
        for index, (estimate, n) in enumerate(zip(self.estimates, self.sizes, strict=True)):
            arms = [ArmSummary(int(n / 2), {"y": Moments(mean, 1)}) for mean in (0, estimate)]
            described.append(Description(str(index), "trial", [str(index)], _ROWS, arms, blur=1))
        return [trial for finding in reversal_findings(described) for trial in finding.trials]

    def bayes_factors(self) -> Floats:
        """Their logarithms, with a flat prior on the mean and a log-normal one on the spread."""
        count = len(self.sizes)
        signed = self.estimates * (1 - 2 * np.eye(count + 1, count, -1))
        weights = 1 / (4 / self.sizes + _BETWEEN[:, None] ** 2)
        total = weights.sum(axis=1)
        squares = signed**2 @ weights.T - (signed @ weights.T) ** 2 / total
        fits = (np.log(weights).sum(axis=1) - np.log(total) - squares) / 2
        clean, *flipped = logsumexp(fits + _PRIOR, axis=1)
        return np.array(flipped) - clean - np.log(count)

    def informed_ratios(self, mean: float, between: float) -> Floats:
        variances = 4 / self.sizes + (between / self.sds) ** 2
        return -2 * self.estimates * mean / self.sds / variances


def main(federations: int) -> None:
    random = np.random.default_rng(0)
    clean = [[Effects.drawn(random, *design) for _ in range(federations)] for design in DESIGNS]
    spoilt = [Effects.drawn(random, *DESIGNS[0]).reversed() for _ in range(federations)]
    alarms = np.array([[bool(each.named()) for each in own] for own in clean]).mean(axis=1)
    print(f"The check: caught {np.mean(['0' in each.named() for each in spoilt]):.1%}")
    print("  false alarms:", *(f"{d} {a:.2%}" for d, a in zip(DESIGNS, alarms, strict=True)))

    # The lowest bar at which it raises no more false alarms than the check where trials differ.
    largest = [[each.bayes_factors().max() for each in own] for own in clean]
    bar = max(map(np.quantile, largest[1:], 1 - alarms[1:]))
    print(f"A Bayes factor: caught {np.mean([e.bayes_factors()[0] > bar for e in spoilt]):.1%}")
    print("  false alarms:", *(f"{each:.2%}" for each in (np.array(largest) > bar).mean(axis=1)))

    largest = [[each.informed_ratios(*DESIGNS[0]).max() for each in own] for own in clean]
    bar = np.quantile(largest[0], 0.999)
    caught = np.mean([each.informed_ratios(*DESIGNS[0])[0] > bar for each in spoilt])
    print(f"Told the first design's truth: caught {caught:.1%}")
    print("  false alarms:", *(f"{each:.2%}" for each in (np.array(largest) > bar).mean(axis=1)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
