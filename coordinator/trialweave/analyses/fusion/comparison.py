"""The comparison of the two sources that every estimator reports.

One regression at the trials has the observational difference, its parts and the trials' own
favourite terms as columns. The accounts of `biases` are weighted by their evidence in it.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.result import ConfoundingTest
from trialweave.analyses.steps import Failure
from trialweave_numerics.fusion import shapes, variation
from trialweave_numerics.fusion.biases import (
    Averaged,
    Candidates,
    Observed,
    TrialEvidence,
    average_over_biases,
)
from trialweave_numerics.fusion.frames import Frame
from trialweave_numerics.fusion.sources import Sources
from trialweave_numerics.fusion.sums import Answered, Sums, with_unexplained
from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_numerics.terms.library import covariates_of, library_of
from trialweave_numerics.terms.moments import Moments
from trialweave_numerics.terms.screening import SCATTER_ROWS
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats

ORDER_SHARES = (0.5, 0.4, 0.1)  # of the prior on terms other than lines
LEAST_EXPLAINED = 0.8
_DOUBT = 2.0  # a part's error, in coefficients: its size, and as much again for its shape


@dataclass(frozen=True)
class Compared:
    frame: Frame
    tested: int  # columns after the first that were fixed before the trials' outcomes were read
    sums: Sums
    evidence: TrialEvidence
    averaged: Averaged
    observed: Observed | None
    between: Floats  # the variance among trials of each column's coefficient
    pooled_error: Floats  # the part of that which is left in the trials' mean
    scatters: dict[str, Floats]  # of the trials that answered alone

    @property
    def moments(self) -> Moments:
        """The evidence as one regression on the frame's columns, at unit noise."""
        trials = self.evidence
        gram = trials.gram + np.outer(trials.means, trials.means) / trials.variance
        cross = trials.cross + trials.means * trials.average / trials.variance
        freedom = self.sums.moments.freedom
        return Moments(gram, cross, 0, freedom).combined(self.frame.loadings)


def compare(gathered: Gathered) -> Compared:
    sources, sums, model = gathered.sources, gathered.total(0), gathered.sources.models.difference
    lines, parts = shapes.lines(sources), shapes.parts(sources)
    frame, tested, others = gathered.schedule.comparison
    if not gathered.average.variance > 0:
        raise Failure(
            "The outcome does not vary in the trials, so they tell nothing of the effect."
        )

    observed = None
    if model is not None:
        vectors = frame.vectors([*parts, *shapes.pieces(sources)])
        doubts = _DOUBT * sources.resolution / frame.variances(vectors)
        observed = Observed(*frame.embedded(model), vectors, doubts)

    def averaged_with(errors: Floats) -> tuple[TrialEvidence, Averaged]:
        evidence = _evidence(frame, gathered, errors)
        own = _candidates(sources, frame, lines, others)
        unseen = model.approximation_variance if model else 0.0
        return evidence, average_over_biases(evidence, *own, observed, unseen)

    def scattered(averaged: Averaged) -> dict[str, Floats]:
        around = frame.weights @ averaged.mean
        return {name: _scatters(each, sums.means, around) for name, each in gathered.own.items()}

    errors = np.zeros(len(sums.totals))
    evidence, averaged = averaged_with(errors)
    scatters = scattered(averaged)
    summed = sum(scatters.values(), np.zeros((SCATTER_ROWS, len(errors))))
    if (between := variation.between_variances(summed, tested)).any():
        errors = between * variation.concentration(summed)
        evidence, averaged = averaged_with(errors)
        scatters = scattered(averaged)
    return Compared(frame, tested, sums, evidence, averaged, observed, between, errors, scatters)


def confounding_test(
    sources: Sources, compared: Compared, observed: Observed, average_p: float
) -> ConfoundingTest:
    trials, frame = compared.evidence, compared.frame
    directions = frame.loadings[:, 1 : 1 + compared.tested]
    reach = directions.T @ trials.gram
    score = directions.T @ trials.cross - reach @ observed.mean
    information, error = reach @ directions, reach @ observed.root
    covariance = information + error @ error.T
    # The sparse model lacks terms too faint for its site, and the trials may well see them.
    covariance += sources.difference.approximation_variance * information @ information
    if not (freedom := int(np.linalg.matrix_rank(covariance, rtol=1e-6)) if len(score) else 0):
        return ConfoundingTest(p=average_p, average_p=average_p)
    shape_p = float(chdtrc(freedom, score @ pseudo_inverse(covariance) @ score))
    # Simes's rule for two independent tests.
    either = min(2 * min(average_p, shape_p), max(average_p, shape_p))
    return ConfoundingTest(p=either, average_p=average_p, shape_p=shape_p, shape_df=freedom)


def _evidence(frame: Frame, gathered: Gathered, errors: Floats) -> TrialEvidence:
    """The average is left to the trials' differences in means, which no model can bias."""
    total, average = gathered.total(0), gathered.average
    shape = variation.widened(total.moments, np.diag(np.sqrt(errors))).combined(frame.weights)
    # With the noise, a slope is known less well than the average; within clusters, better.
    informations = np.diag(total.moments.gram)
    seen = informations[informations > 0.25 / average.variance]
    return TrialEvidence(
        shape.gram,
        shape.cross,
        frame.means(total.means),
        average.effect,
        average.variance + errors[0],
        gathered.noise,
        float(1 / np.median(seen)) if len(seen) else average.variance,
    )


def _candidates(
    sources: Sources, frame: Frame, lines: list[Term], others: list[Term]
) -> tuple[Candidates, Candidates]:
    library = library_of(sources.trials.reference.library.axes[: sources.moderators])
    active = {at for part in shapes.parts(sources) for term in part for at in covariates_of(term)}

    def of(terms: list[Term], shares: list[float]) -> Candidates:
        hinted = np.array([active.issuperset(covariates_of(term)) for term in terms], dtype=float)
        hinted *= [(sources.moderators / max(len(active), 1)) ** len(term) for term in terms]
        vectors = frame.standardised(shapes.singly(terms))
        seen = frame.explained(vectors) > LEAST_EXPLAINED
        return Candidates(vectors[:, seen], np.array(shares)[seen], hinted[seen])

    return (
        of(lines, [1 / len(lines) for _ in lines]),
        of(others, [ORDER_SHARES[len(t) - 1] * np.exp(library.log_weight(t)) for t in others]),
    )


def _scatters(own: Answered, pooled_means: Floats, around: Floats) -> Floats:
    """In the columns that it has not released, a trial's people are taken to be like the rest."""
    assert own.average
    sums = own.regressions[0]
    means = np.append(sums.means, pooled_means[len(sums.means) :])
    return variation.scatters(with_unexplained(sums.moments), own.average, means, around)
