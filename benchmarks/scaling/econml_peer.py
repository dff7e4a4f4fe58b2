"""EconML on the pooled rows, in a cell's folder. It runs in a Python without trialweave.

python econml_peer.py JOB
"""

import json
import sys
import time

import numpy as np
from econml import dml, dr, metalearners
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestRegressor


def forest():
    """As near as scikit-learn comes to the default forest of our own learners."""
    return RandomForestRegressor(500, min_samples_leaf=3, max_samples=0.5, random_state=0)


def learner(name):
    """Treatment is randomised, so its model is a constant."""
    nuisance = {"model_y": forest(), "model_t": DummyClassifier(), "discrete_treatment": True}
    return {
        "s": lambda: metalearners.SLearner(overall_model=forest()),
        "t": lambda: metalearners.TLearner(models=forest()),
        "x": lambda: metalearners.XLearner(models=forest(), propensity_model=DummyClassifier()),
        "r": lambda: dml.NonParamDML(model_final=forest(), **nuisance),
        "dr": lambda: dr.DRLearner(
            model_propensity=DummyClassifier(), model_regression=forest(), model_final=forest()
        ),
        "causal-forest": lambda: dml.CausalForestDML(n_estimators=2000, n_jobs=1, **nuisance),
    }[name]()


if __name__ == "__main__":
    name = "causal-forest" if sys.argv[1] == "cate" else sys.argv[1].removeprefix("learner/")
    rows = dict(np.load("../pooled.npz"))
    wall, cpu = time.perf_counter(), time.process_time()
    fitted = learner(name)
    fitted.fit(rows["y"], rows["arm"], X=rows["x"])
    (fitted.effect_inference if name == "causal-forest" else fitted.effect)(rows["x"][:1000])
    print(json.dumps({"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}))
