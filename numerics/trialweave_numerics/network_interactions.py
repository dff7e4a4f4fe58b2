"""A network's moderated model in parts: the effects at the centres, then each term's interactions.

Each part is pooled as a network of its own. They are correlated through the trials.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from trialweave_numerics.networks import Contrasts, is_covariance, pieces
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.wire import Floats


class TrialParts(NamedTuple):
    parts: dict[int, Contrasts]  # those that the trial estimated
    covariance: Floats  # by later arm and part, twice over

    @classmethod
    def of(
        cls,
        rows: CohortDefinition,
        arms: Sequence[str],
        values: Floats,
        covariance: Floats,
        steps: Floats,
    ) -> Self:
        """From a regression at the trial's own means, which are `steps` short of the centres."""
        terms, later = rows.moderating_terms, len(arms) - 1
        width = 1 + len(terms)
        known = np.asarray((np.diag(covariance).reshape(later, width) > 0).all(axis=0))
        estimated = {term for term, flag in zip(terms, known[1:], strict=True) if flag}
        moved = np.eye(width)
        moved[0, 1:] = steps * known[1:]
        # Without one of the moderators, the arms' effects are at another point altogether.
        known[0] &= all(estimated & {*rows.terms_of([name])} for name in rows.moderators)
        by_arm = np.kron(np.eye(later), moved)
        values = (by_arm @ values).reshape(later, width)
        covariance = (by_arm @ covariance @ by_arm.T).reshape(later, width, later, width)
        parts = {
            part: Contrasts(tuple(arms), values[:, part], covariance[:, part, :, part])
            for part in np.flatnonzero(known).tolist()
            if is_covariance(covariance[:, part, :, part], later)
        }
        return cls(parts, covariance)


def linked(trials: Sequence[TrialParts], part: int, arms: Sequence[str]) -> list[Contrasts]:
    """A part of those trials that are linked to the first of the arms."""
    own = [trial.parts[part] for trial in trials if part in trial.parts]
    piece = next((each for each in pieces(c.arms for c in own) if arms[0] in each), set())
    return [each for each in own if each.arms[0] in piece]


class PooledPart(NamedTuple):
    arms: list[str]  # the reference first
    covariance: Floats  # of the later arms' effects
    tau2: float


def joint_covariance(trials: Sequence[TrialParts], pooled: Mapping[int, PooledPart]) -> Floats:
    """Of every part's later arms in turn. The trials give the correlations between parts."""
    loadings: dict[int, dict[int, Floats]] = {}
    for part, (arms, covariance, tau2) in pooled.items():
        own = {
            i: each.parts[part]
            for i, each in enumerate(trials)
            if part in each.parts and len({*arms} & {*each.parts[part].arms}) > 1
        }
        designs = {i: each.design(arms)[:, 1:] for i, each in own.items()}
        slopes = {i: designs[i].T @ each.weights(tau2) for i, each in own.items()}
        implied = np.linalg.inv(np.sum([slopes[i] @ designs[i] for i in own], axis=0))
        standardising = solve_triangular(np.linalg.cholesky(implied), implied, lower=True)
        stretched = np.linalg.cholesky(covariance) @ standardising
        loadings[part] = {i: stretched @ each for i, each in slopes.items()}

    def among(a: int, b: int) -> Floats:
        block = np.zeros((len(pooled[a].covariance), len(pooled[b].covariance)))
        for i in loadings[a].keys() & loadings[b].keys() if a != b else ():
            block += loadings[a][i] @ trials[i].covariance[:, a, :, b] @ loadings[b][i].T
        return block

    within = block_diag(*(each.covariance for each in pooled.values()))
    return np.asarray(within + np.block([[among(a, b) for b in pooled] for a in pooled]))
