"""Synthetic sites, and the ordinary plan that the attempts are made on."""

import numpy as np
import pandas as pd
from scipy.special import expit

OUTCOMES = {
    "binary": {"column": "y", "type": "binary", "event": 1, "no_event": 0},
    "continuous": {"column": "score", "type": "continuous"},
    "survival": {"column": "days", "type": "survival", "status": "y", "event": 1, "no_event": 0},
    "ordinal": {"column": "grade", "type": "ordinal", "levels": [0, 1, 2, 3]},
    "count": {"column": "episodes", "type": "count", "exposure": "days"},
    "repeated": {"type": "repeated", "columns": {"early": "early", "late": "score"}},
}
EVERY_ANALYSIS = {
    "two-stage": {"method": "two-stage", "moderators": ["age", "sex"]},
    "one-stage": {"method": "one-stage", "moderators": "age", "adjust": "bmi"},
    "cate": {"method": "cate"},
    "transport": {"method": "transport", "target": "target"},
    "fusion": {"method": "fusion", "observational": "target"},
}


def risk(frame):
    """Near a half, where a release helps a guess most."""
    return expit(0.02 * (frame.age - 62) + 0.2 * (frame.sex == "M") - 0.2 * frame.arm).to_numpy()


def site(n, seed):
    random = np.random.default_rng([n, *np.ravel(seed)])
    frame = pd.DataFrame(
        {
            "arm": random.permutation(n) % 2,
            "age": random.normal(62, 10, n).round(1),
            "bmi": random.normal(27, 4, n).round(1),
            "sex": random.choice(["F", "M"], n),
            "centre": np.arange(n) % 12,
            "w": random.uniform(0.5, 2, n).round(2),
        }
    )
    event = random.random(n) < risk(frame)
    frame = frame.assign(
        y=event * 1,
        score=(0.05 * frame.age + 0.5 * frame.arm + random.normal(size=n)).round(3),
        days=np.where(event, random.integers(1, 300, n), 365),
    )
    return graded(frame)


def graded(frame):
    """With a count and a level, which are above 0 for the people with the event, and a score
    at an earlier visit."""
    frame = frame.assign(early=(frame.score / 2 + np.sin(frame.index)).round(3))
    episodes = frame.y * (1 + np.floor(np.abs(frame.score - 3)))
    return frame.assign(episodes=episodes, grade=episodes.clip(upper=3))


def sites(sizes, seed=0, target=300):
    trials = {f"s{place}": site(n, [seed, place]) for place, n in enumerate(sizes)}
    return trials | {"target": site(target, [seed, 99])}


def plan(outcome, analyses, seed=1):
    return {
        "seed": seed,
        "treatment": {"column": "arm", "treated": 1, "control": 0},
        "outcome": OUTCOMES[outcome],
        "covariates": {
            "age": {"type": "number", "center": 62, "scale": 10},
            "bmi": {"type": "number"},
            "sex": {"type": "category", "levels": ["F", "M"]},
        },
        "analyses": analyses,
    }
