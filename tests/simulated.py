"""Synthetic trials, and plans for them."""

import numpy as np
import pandas as pd

import trialweave

COVARIATES = {
    "age": {"type": "number", "center": 60, "scale": 10},
    "sex": {"type": "category", "levels": ["F", "M"]},
}


def trial(n, seed, *, binary=False, effect=0.5, slope=0.3, mean_age=60, baseline=0.0):
    """On the outcome's linear scale, the effect is `effect` + `slope` × (age − 60) / 10."""
    random = np.random.default_rng(seed)
    age = random.normal(mean_age, 10, n).round(1)
    male = random.random(n) < 0.5
    arm = random.permutation(n) % 2
    decades = (age - 60) / 10
    linear = baseline + 0.5 * decades + 0.3 * male + arm * (effect + slope * decades)
    noisy = linear + (random.logistic(size=n) if binary else random.normal(size=n))
    outcome = (noisy > 0).astype(int) if binary else noisy
    return pd.DataFrame({"arm": arm, "y": outcome, "age": age, "sex": np.where(male, "M", "F")})


def trials(sizes, seed=0, **design):
    return {f"s{index:02}": trial(n, [seed, index], **design) for index, n in enumerate(sizes)}


def plan(*, binary=False, covariates=COVARIATES, title="Synthetic", **analyses):
    outcome = {"type": "binary", "event": 1, "no_event": 0} if binary else {"type": "continuous"}
    return {
        "title": title,
        "treatment": {"column": "arm", "treated": 1, "control": 0},
        "outcome": {"column": "y", **outcome},
        "covariates": covariates,
        "analyses": analyses,
    }


def analyse(sites, *, binary=False, covariates=COVARIATES, policy=None, **options):
    """The results.json entry of one analysis."""
    whole = plan(binary=binary, covariates=covariates, only=options)
    return trialweave.run(whole, local=sites, policy=policy).to_dict()["analyses"]["only"]
