"""Wu and Yang's integrative R-learner: a sparse effect and a sparse bias, on one basis."""

from itertools import combinations, product

import numpy as np

from trialweave.analyses.fusion import shapes
from trialweave.analyses.fusion.linear import paired
from trialweave.analyses.fusion.result import Finish, Fit, Pointwise
from trialweave.analyses.fusion.sources import Sources
from trialweave.analyses.steps import Steps
from trialweave_numerics.fusion.penalties import scad, simulated_folds
from trialweave_numerics.hierarchical.vocabulary import covariates_of, vocabulary_of
from trialweave_protocol.regressors import Regressors

PENALTIES = np.geomspace(0.25, 8, 8)  # in standard errors of a coefficient in the trials
RATIOS = (0, 0.5, 1, 1.5)  # of the effect's penalty to the bias's
MOST_SHAPES = 40


def estimate(sources: Sources) -> Steps[Finish]:
    vocabulary = vocabulary_of(sources.observational.axes[: sources.moderators])
    lines = shapes.lines(sources)
    order = list(dict.fromkeys(at for line in lines for at in covariates_of(line)))
    squares = [bow for at in order for bow in vocabulary.bows if covariates_of(bow) == (at,)]
    pairs = [a + b for a, b in combinations(lines, 2) if covariates_of(a) != covariates_of(b)]
    pair = yield from paired(sources, shapes.singly([*lines, *squares, *pairs][:MOST_SHAPES]))

    def finish(between: float) -> Fit:
        trials, width = pair.trials(between), len(pair.own.cross)
        here = trials.combined(np.eye(width, 2 * width))
        there = pair.observational.combined(np.tile(np.eye(width), 2))
        gram, cross = here.gram + there.gram, here.cross + there.cross
        grid = list(product(PENALTIES, RATIOS))
        thresholds = np.array([np.repeat([size * ratio, size], width) for size, ratio in grid])
        thresholds[:, 0] = 0
        unit = trials.gram[0, 0]
        thresholds /= np.sqrt(unit)

        losses = np.zeros(len(grid))
        for training, held_out in simulated_folds(gram, cross, np.random.default_rng(0)):
            fits = scad(training.gram / unit, training.cross / unit, thresholds)
            losses += np.sum(fits * (fits @ held_out.gram - 2 * held_out.cross), axis=1)
        best = int(losses.argmin())
        effect, bias = np.split(scad(gram / unit, cross / unit, thresholds[[best]])[0], 2)
        columns = Regressors(basis=pair.frame.basis, loadings=pair.vectors)
        used = effect != 0
        details = dict(zip(("penalty", "ratio"), map(float, grid[best]), strict=True))
        details |= {"effect_terms": used.sum(), "bias_terms": float(np.count_nonzero(bias))}
        surface = Pointwise(columns=columns, coefficients=effect)
        return Fit(surface, pair.means @ pair.vectors, np.mean(bias[used] == 0), details)

    return finish
