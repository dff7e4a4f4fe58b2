"""Kallus, Puli and Shalit's correction: the observational model, plus a line from the trials."""

from dataclasses import replace

import numpy as np

from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.linear import about, on_terms, solved, steadied
from trialweave.analyses.fusion.recipes import Evidence, Recipe
from trialweave.analyses.fusion.result import Fit, portable
from trialweave_numerics.fusion import shapes
from trialweave_numerics.fusion.designs import Design
from trialweave_numerics.fusion.folds import squared_loss
from trialweave_numerics.fusion.variation import widened
from trialweave_numerics.likelihoods import pseudo_inverse

RIDGES = np.append(0, np.geomspace(0.03, 100, 15))  # as multiples of the trials' information


def recipe(design: Design, gathered: Gathered) -> Recipe:
    model, frame = gathered.sources.difference, design.frame
    assert frame
    lines = shapes.singly(shapes.lines(gathered.sources))
    constant, (start, root) = np.eye(len(frame.terms), 1), frame.embedded(model)
    slopes = frame.standardised(lines)
    vectors = np.hstack([constant, slopes[:, frame.explained(slopes) > 0.999]])

    def fit(evidence: Evidence) -> Fit:
        sums = evidence.trials
        own, between = on_terms(frame, sums), np.sqrt(evidence.between)
        left = steadied(replace(own, cross=own.cross - own.gram @ start).combined(vectors))
        left = widened(left, between * np.eye(len(left.cross), 1))
        trials = widened(own, between * constant)
        penalty = np.diag(np.arange(len(left.cross)) > 0) * left.gram[0, 0]
        inverses = [pseudo_inverse(left.gram + ridge * penalty) for ridge in RIDGES]

        def held_out_loss(place: int) -> float:
            """Mallows's estimate of it, which needs no folds."""
            freedom = float(np.sum(inverses[place] * left.gram))
            return squared_loss(left, inverses[place] @ left.cross) + 2 * freedom

        best = min(range(len(RIDGES)), key=held_out_loss)
        correction, plain = inverses[best] @ left.cross, solved(left)
        # The trials correct the observational model's error along the lines, and nowhere else.
        missed = root - vectors @ plain[1] @ vectors.T @ trials.gram @ root
        covariance = vectors @ about(correction, plain) @ vectors.T + missed @ missed.T
        mean = start + vectors @ correction
        effect = portable(frame.basis, mean, covariance, model.approximation_variance)
        borrowed = 1 - np.sum(inverses[best] * left.gram) / len(correction)
        return Fit(effect, frame.means(sums.means), borrowed, {"ridge": float(RIDGES[best])})

    return fit
