"""The comparison of the two sources that every estimator reports.

One regression at the trials has the observational difference, its parts and the trials' own
favourite terms as columns. The accounts of `biases` are weighted by their evidence in it.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from trialweave.analyses.fusion import shapes
from trialweave.analyses.fusion.result import ConfoundingTest
from trialweave.analyses.fusion.sources import Sources
from trialweave.analyses.fusion.sums import Regression, Sums, TrialSums
from trialweave.analyses.steps import Failure, Steps
from trialweave_numerics.fusion import variation
from trialweave_numerics.fusion.biases import (
    Averaged,
    Candidates,
    Observed,
    TrialEvidence,
    average_over_biases,
)
from trialweave_numerics.fusion.frames import Frame, Shape, is_curved, shape_of
from trialweave_numerics.hierarchical.dictionary import interleave
from trialweave_numerics.hierarchical.moments import Moments
from trialweave_numerics.hierarchical.screening import SCATTER_ROWS
from trialweave_numerics.hierarchical.vocabulary import covariates_of, vocabulary_of
from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_protocol.bases import Term
from trialweave_protocol.wire import Floats

ORDER_SHARES = (0.5, 0.4, 0.1)  # of the prior on terms other than lines
LEADING_PROPOSALS = 4
MOST_TESTED = 6
LEAST_EXPLAINED = 0.8
_DOUBT = 2.0  # a part's error, in coefficients: its size, and as much again for its shape


@dataclass(frozen=True)
class Compared:
    frame: Frame
    tested: int  # columns after the first that were fixed before the trials' outcomes were read
    sums: TrialSums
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
        freedom = self.sums.total.moments.freedom
        return Moments(gram, cross, 0, freedom).combined(self.frame.loadings)


def compare(sources: Sources) -> Steps[Compared]:
    trials, model = sources.trials, sources.observational.models.difference
    lines, parts = shapes.lines(sources), shapes.parts(sources)
    frame, tested, others = _frame(sources, lines, parts)
    comparison = sources.comparison(Regression("efficient", frame.columns))
    sums = yield from trials.regress(comparison)
    if not sums.total.averages.variance > 0:
        raise Failure(
            "The outcome does not vary in the trials, so they tell nothing of the effect."
        )

    observed = None
    if model is not None:
        vectors = frame.vectors([*parts, *shapes.pieces(sources)])
        doubts = _DOUBT * sources.resolution / frame.variances(vectors)
        observed = Observed(*frame.embedded(model), vectors, doubts)

    def averaged_with(errors: Floats) -> tuple[TrialEvidence, Averaged]:
        evidence = _evidence(frame, sums, errors)
        own = _candidates(sources, frame, lines, others)
        unseen = model.approximation_variance if model else 0.0
        return evidence, average_over_biases(evidence, *own, observed, unseen)

    errors = np.zeros(comparison.width)
    evidence, averaged = averaged_with(errors)
    around = frame.weights @ averaged.mean
    scatters = {name: _scatters(each, around) for name, each in sums.alone.items()}
    summed = sum(scatters.values(), np.zeros((SCATTER_ROWS, comparison.width)))
    masked = yield from trials.masked(comparison, around.tolist())
    if masked is not None:
        summed += masked.reshape(summed.shape)
    if (between := variation.between_variances(summed, tested)).any():
        errors = between * variation.concentration(summed)
        evidence, averaged = averaged_with(errors)
        around = frame.weights @ averaged.mean
        scatters = {name: _scatters(each, around) for name, each in sums.alone.items()}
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


def _frame(
    sources: Sources, lines: list[Term], parts: list[Shape]
) -> tuple[Frame, int, list[Term]]:
    """With the terms, other than lines, that may enter. A small trial keeps the first columns."""
    trials, model = sources.trials, sources.observational.models.difference
    vocabulary, room = vocabulary_of(trials.axes), trials.room
    proposed = shapes.proposals(sources)
    favoured = [at for term in proposed if not vocabulary.kind(term) for at in covariates_of(term)]
    others = [term for term in proposed if vocabulary.kind(term)]
    wanted = [line for at in favoured for line in lines if covariates_of(line) == (at,)]
    fixed = [*([shape_of(model)] if model else []), *parts[: room // 3]]
    fixed += shapes.singly(lines[: min(room // 5, MOST_TESTED)])
    later = interleave([wanted[:8], others[:LEADING_PROPOSALS]])
    later += interleave([lines, others])
    borrowed = [term for term in (model.basis.terms if model else ()) if term][: room // 2]
    others = list(dict.fromkeys([*others, *filter(is_curved, borrowed)]))
    frame = Frame(trials.reference, [*fixed, *shapes.singly(later + others), *parts], room)
    tested = sum(any(shape is each for each in fixed) for shape in frame.spanned)
    return frame, min(tested, MOST_TESTED), others


def _evidence(frame: Frame, sums: TrialSums, errors: Floats) -> TrialEvidence:
    """Each trial's average is left to its difference in means, which no model can bias."""
    total = sums.total
    within = [replace(each, moments=variation.shape_moments(each.moments)) for each in sums.parts]
    people, shape = total.averages.people, Sums.added(within).moments
    shape = variation.widened(shape, np.diag(np.sqrt(errors))).combined(frame.weights)
    return TrialEvidence(
        shape.gram,
        shape.cross,
        frame.means(total.means),
        total.averages.effect / people,
        total.averages.variance / people**2 + errors[0],
        total.averages.noise,
        total.averages.variance / people**2,
    )


def _candidates(
    sources: Sources, frame: Frame, lines: list[Term], others: list[Term]
) -> tuple[Candidates, Candidates]:
    vocabulary = vocabulary_of(sources.trials.reference.vocabulary.axes[: sources.moderators])
    active = {at for part in shapes.parts(sources) for term in part for at in covariates_of(term)}

    def of(terms: list[Term], shares: list[float]) -> Candidates:
        hinted = np.array([active.issuperset(covariates_of(term)) for term in terms], dtype=float)
        hinted *= [(sources.moderators / max(len(active), 1)) ** len(term) for term in terms]
        vectors = frame.standardised(shapes.singly(terms))
        seen = frame.explained(vectors) > LEAST_EXPLAINED
        return Candidates(vectors[:, seen], np.array(shares)[seen], hinted[seen])

    return (
        of(lines, [1 / len(lines) for _ in lines]),
        of(others, [ORDER_SHARES[len(t) - 1] * np.exp(vocabulary.log_weight(t)) for t in others]),
    )


def _scatters(own: Sums, around: Floats) -> Floats:
    return variation.scatters(variation.shape_moments(own.moments), own.averages, own.means, around)
