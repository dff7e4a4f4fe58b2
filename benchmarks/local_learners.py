"""Error and coverage of a site's distilled model, alone and after borrowing by Tan's forest.

    python benchmarks/local_learners.py [--learner NAME] [--seeds N ...]

Every site of every design in designs.py is scored on fresh rows of its own population.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd

from designs import DESIGNS, PROFILES_PER_SITE, Design, trial_rows
from trialweave_numerics.distillation.factors import ModelLimits
from trialweave_numerics.distillation.local import LEARNERS, fit_portable
from trialweave_numerics.ensembles import borrow
from trialweave_numerics.samples import Sample
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats


def simulate(design: Design, rng: np.random.Generator, site: int) -> tuple[Sample, Floats, Floats]:
    """A site's sample, fresh profiles, and their true effects."""
    rows, fresh = trial_rows(design, rng, site), design.covariates(rng, PROFILES_PER_SITE, site)
    both, levels = pd.concat([rows[fresh.columns], fresh]), []
    for name in fresh:
        labels = ()
        if not pd.api.types.is_numeric_dtype(both[name]):
            both[name], labels = pd.factorize(both[name], sort=True)
        levels.append(len(labels))
    covariates, profiles = np.split(both.to_numpy(float), [len(rows)])
    treatment, outcome = rows[["arm", "y"]].to_numpy(float).T
    sample = Sample(covariates, levels, treatment, outcome, design.treated_share)
    return sample, profiles, np.asarray(design.effect(fresh, site), dtype=float)


def score(model: PortableModel, profiles: Floats, truth: Floats) -> tuple[float, float]:
    effect, variance = model.effect_and_variance(profiles)
    return np.mean((effect - truth) ** 2), np.mean(np.abs(effect - truth) < 1.96 * variance**0.5)


def site_results(name: str, learner: str, seed: int) -> Iterator[list[float]]:
    rng = np.random.default_rng(seed)
    design = DESIGNS[name](rng)
    sites = [simulate(design, rng, site) for site in range(len(design.sizes))]
    limits = [ModelLimits(size // 10, 5) for size in design.sizes]
    models = [fit_portable(s[0], learner, limits[k], seed).model for k, s in enumerate(sites)]
    for k, (sample, *fresh) in enumerate(sites):
        others = models[:k] + models[k + 1 :]
        model = borrow(sample, models[k], others, "tan-forest", limits[k], seed).model
        yield [*score(models[k], *fresh), *score(model, *fresh)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--learner", choices=LEARNERS, default="auto")
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    options = parser.parse_args()

    print("| Design | Own MSE | Coverage | Borrowed / own MSE | Coverage |")
    print("| --- " + "| ---: " * 4 + "|")
    for name in DESIGNS:
        rows = [row for seed in options.seeds for row in site_results(name, options.learner, seed)]
        own, covered, borrowed, still_covered = np.mean(rows, axis=0)
        print(
            f"| {name} | {own:.4f} | {covered:.0%} | {borrowed / own:.2f} | {still_covered:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
