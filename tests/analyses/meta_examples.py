"""Small synthetic meta-analyses, whose results under `open` are stored in meta_examples.json.

    python tests/analyses/meta_examples.py > tests/analyses/meta_examples.json

The stored ones are release 0.1.0's. Regenerate them only to change a method on purpose.
"""

import json

import numpy as np
import pandas as pd

import trialweave

BINARY = {"column": "event", "type": "binary", "event": 1, "no_event": 0}
SURVIVAL = {"column": "time", "type": "survival", "status": "died", "event": 1, "no_event": 0}
OUTCOMES = {
    "mean": {},
    "odds": {"outcome": BINARY},
    "risk": {"outcome": BINARY, "measure": "risk-ratio"},
    "hazard": {"outcome": SURVIVAL},
    "restricted": {"outcome": SURVIVAL, "horizon": 1},
    "wards": {"cluster": "ward"},
}
TERMS = {"moderators": ["age", "sex"], "adjust": "bmi"}
METHODS = {
    "separate": {"method": "two-stage", **TERMS},
    "joint": {"method": "two-stage", "joint": True, "between": "diagonal", **TERMS},
    "regressed": {"method": "two-stage", "trial_moderators": "age"},
    "common": {"method": "one-stage", "effects": "common", "centering": "none", **TERMS},
    "random": {"method": "one-stage", "adjust": "bmi"},
}


def example_sites():
    sites = {}
    for index, n in enumerate([160, 200, 240, 280, 320, 400]):
        random = np.random.default_rng([3, index])
        arm, age = np.arange(n) // 4 % 2, random.normal(55 + 2 * index, 10, n).round()
        male, bmi = random.random(n) < 0.5, random.normal(27, 4, n).round(1)
        linear = (age - 60) / 30 + (bmi - 27) / 10 + arm * (random.normal(0.4, 0.4) + 0.2 * male)
        time, last = random.exponential(np.exp(-linear)), random.uniform(0.5, 3, n)
        sites[f"t{index}"] = pd.DataFrame(
            {"arm": arm, "age": age, "sex": np.where(male, "M", "F"), "bmi": bmi}
        ).assign(
            ward=np.arange(n) // 4,
            y=linear + random.normal(size=n),
            event=1 * (linear + random.logistic(size=n) > 0.3),
            time=np.minimum(time, last),
            died=1 * (time < last),
        )
    return sites


def example_results(policy="open"):
    plan = {
        "treatment": {"column": "arm", "treated": 1, "control": 0},
        "outcome": {"column": "y", "type": "continuous"},
        "covariates": {
            "age": {"type": "number", "center": 60, "scale": 10},
            "sex": {"type": "category", "levels": ["F", "M"]},
            "bmi": {"type": "number"},
        },
        "analyses": {
            f"{method} {outcome}": METHODS[method] | OUTCOMES[outcome]
            for method in METHODS
            for outcome in OUTCOMES
        },
    }
    analyses = trialweave.run(plan, local=example_sites(), policy=policy).to_dict()["analyses"]
    return {
        name: {key: [each["estimate"], each["se"]] for key, each in result["estimates"].items()}
        if result["status"] == "ok"
        else result["error"]
        for name, result in analyses.items()
    }


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(each)}" for name, each in example_results().items())
    print("{\n" + ",\n".join(lines) + "\n}")
