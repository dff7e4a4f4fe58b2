"""Wu and Yang's integrative R-learner: a sparse effect and a sparse bias, on one basis."""

from itertools import product

import numpy as np

from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.linear import Paired, paired
from trialweave.analyses.fusion.recipes import Recipe
from trialweave.analyses.fusion.result import Fit, Pointwise
from trialweave_numerics.fusion.designs import Design
from trialweave_numerics.fusion.folds import simulated_folds
from trialweave_numerics.fusion.penalties import scad
from trialweave_protocol.regressors import Regressors

PENALTIES = np.geomspace(0.25, 8, 8)  # in standard errors of a coefficient in the trials
RATIOS = (0, 0.5, 1, 1.5)  # of the effect's penalty to the bias's
FOLDS = 5
ROUGH_STEPS, FINAL_STEPS = 100, 2000


def recipe(design: Design, gathered: Gathered) -> Recipe:
    def fit(pair: Paired) -> Fit:
        trials, width = pair.trials, len(pair.trials.cross)
        here = trials.combined(np.eye(width, 2 * width))
        there = pair.observational.combined(np.tile(np.eye(width), 2))
        gram, cross = here.gram + there.gram, here.cross + there.cross
        grid = list(product(PENALTIES, RATIOS))
        thresholds = np.array([np.repeat([size * ratio, size], width) for size, ratio in grid])
        thresholds[:, 0] = 0
        unit = trials.gram[0, 0]
        thresholds /= np.sqrt(unit)

        # Only the trials can tell effect from bias, and the other site's loss would drown theirs.
        training, held_out = zip(*simulated_folds(trials, FOLDS), strict=True)
        scores = np.array([[each.cross for each in side] for side in (training, held_out)])
        left = there.gram + np.pad(training[0].gram, (0, width))
        right = there.cross + scores[0][:, None] @ np.eye(width, 2 * width)
        fits = scad(left / unit, right / unit, thresholds, ROUGH_STEPS)[..., :width]
        losses = np.sum(fits * (fits @ held_out[0].gram - 2 * scores[1][:, None]), axis=(0, 2))
        best = int(losses.round(6).argmin())
        effect, bias = np.split(scad(gram / unit, cross / unit, thresholds[best], FINAL_STEPS), 2)
        columns = Regressors(basis=pair.frame.basis, loadings=pair.vectors)
        used, biased = effect != 0, bias != 0
        details = dict(zip(("penalty", "ratio"), map(float, grid[best]), strict=True))
        details |= {"effect_terms": used.sum(), "bias_terms": biased.sum()}
        surface = Pointwise(columns=columns, coefficients=effect)
        return Fit(surface, pair.means @ pair.vectors, np.mean(~biased[used | biased]), details)

    return paired(design, fit)
