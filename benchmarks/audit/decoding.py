"""Decoding outcomes from everything that a run releases, for a reader who knows all covariates.

Each figure is taken as a known linear function of the outcomes, plus the noise that it really got.
That flatters the reader, who could not linearise a site's own fit without its outcomes and folds,
and who is also shown the blurred figures that a site only decides by.
"""

from copy import copy
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import linprog

from audit.recording import recorded_run
from audit.sites import risk
from trialweave_protocol.noise import noise_per_site, own_noise
from trialweave_protocol.operations.base import SteeredRequest, Sum
from trialweave_site.operations import computation
from trialweave_site.release.answers import adding, noise_of
from trialweave_site.release.blur import FRESH, LASTING
from trialweave_site.release.exit import Exit, _leverages
from trialweave_site.release.sums import fixed_sum, steered_sum, with_noise

MISSES = 12  # other outcomes, on which the linear form of a sum is tried
EXACT = 1e-5  # the noise that stands for none


@dataclass
class Evidence:
    """What is seen is `loadings @ outcomes + errors`, scaled so that each error's SD is 1."""

    loadings: np.ndarray
    errors: np.ndarray
    prior: np.ndarray


def evidence(plan, sites, policy, member=None):
    """On the trials' people. A `member` is the reader's own site, whose rows and noise it knows."""
    names = [name for name in sites if name not in ("target", member)]
    starts = dict(zip(names, np.cumsum([0, *(len(sites[name]) for name in names)]), strict=False))
    people = sum(len(sites[name]) for name in names)
    figures = {}  # loadings, error, loadings on the shared draws, and covariance of the rest

    def spread(site, cohort, columns):
        placed = np.zeros((columns.shape[1], people))
        placed[:, starts[site] + cohort.people] = columns.T
        return placed

    def note(site, cohort, influence, error, shift):
        moved = influence * shift[:, None]
        parts = spread(site, cohort, influence), error, LASTING * spread(site, cohort, moved)
        figures[site, error.tobytes(), influence.tobytes()] = *parts, FRESH**2 * moved.T @ moved

    caught, release = [], Exit._estimates

    def catching(exit_, statistic):
        used = []

        def refit(shift):
            used.append((shift, statistic.refit(shift)))
            return used[-1][1]

        values, root = release(exit_, replace(statistic, refit=refit))
        if statistic.of_outcome:
            caught.append((exit_.blur, statistic, values, *used[-1]))
        return values, root

    with patch.object(Exit, "_estimates", catching):
        _, asked = recorded_run(plan, sites, policy)
    studies, guarded = {each.site: each.study for each in asked}, policy != "open"
    owners = {id(p.blur): name for name in names for p in studies[name].trials[""].values()}
    for blur, statistic, values, shifted, fit in caught:
        if site := owners.get(id(blur)):
            shift = guarded * (statistic.part or 1) * np.sqrt(_leverages(statistic.directions))
            error = values - fit.values + shifted @ fit.influence
            note(site, blur.cohort, fit.influence, error, shift)
    for site in names:
        for each in studies[site].trials[""].values():
            if cohort := each.overview.events and each.cohort:
                arms = np.eye(2)[cohort.arm]
                error = each.overview.events - cohort.outcome @ arms
                note(site, cohort, arms, error, guarded / np.sqrt(cohort.sizes[cohort.arm]))

    sums = {}
    for each in asked:
        if isinstance(each.answer, Sum) and each.site != member:
            where = "" if each.request.masked else each.site
            sums.setdefault((each.request.digest(), where), []).append(each)
    for key, shares in sums.items():
        parts = [_share(each, each.site in starts) for each in shares]
        loadings = [
            spread(s.site, s.cohort, p[0])
            for s, p in zip(shares, parts, strict=True)
            if p[0] is not None
        ]
        if loadings:
            error, variances = sum(p[1] for p in parts), sum(p[2] ** 2 for p in parts)
            figures[key] = _compressed(sum(loadings), error, variances)

    loadings, errors, shared, own = zip(*figures.values(), strict=True)
    loadings, shared = np.vstack(loadings), np.vstack(shared)
    scale = np.linalg.norm(loadings, axis=1)
    scale[scale < 1e-100] = 1
    covariance = (shared @ shared.T + block_diag(*own)) / np.outer(scale, scale)
    whiten = np.linalg.inv(np.linalg.cholesky(covariance + EXACT**2 * np.eye(len(scale))))
    frames = [sites[name] for name in names]
    loadings, errors = (
        whiten @ (loadings / scale[:, None]),
        whiten @ (np.concatenate(errors) / scale),
    )
    left, strengths, right = np.linalg.svd(loadings, full_matrices=False)
    kept = strengths > 1e-3
    loadings, errors = strengths[kept, None] * right[kept], left[:, kept].T @ errors
    prior = np.concatenate([risk(each) for each in frames])
    return Evidence(loadings, errors, prior)


def exact_sum(asked, cohort):
    operation, request = computation(asked.request.operation), asked.request
    cohort = cohort.everyone() if request.of_everyone else cohort
    if isinstance(request, SteeredRequest):
        with np.errstate(all="ignore"):
            return steered_sum(request, cohort, operation, asked.study.policy.guarded)
    blur = copy(asked.study.trials[""][request.rows.digest()].blur_for(request))
    blur.cohort = cohort  # a search is sent one shift for each of these people
    return fixed_sum(
        request, Exit(blur, asked.study.policy, request).settled(operation(request, cohort))
    )


def with_outcome_changed(cohort, person):
    outcome = cohort.outcome.copy()
    outcome[person] = 1 - outcome[person]
    return replace(cohort, outcome=outcome, event=outcome == 1, memory={})


def _share(asked, decoded):
    """How a site's part of a sum moves with each outcome, its error, and that error's SD."""
    admitted, request, policy = asked.admitted, asked.request, asked.study.policy
    masked = request.masked
    deviations = (
        noise_per_site(request, admitted.permit, admitted.roster)
        if masked
        else own_noise(request, policy)
    )
    error = np.zeros(len(deviations))
    if policy.guarded:
        error = with_noise(error, deviations, request, noise_of(admitted, asked.study, ""))
    if not decoded or not request.rows.outcome or (masked and not adding(admitted, asked.study)):
        return None, error, deviations
    cohort = asked.cohort
    now = exact_sum(asked, cohort)
    moves = [exact_sum(asked, with_outcome_changed(cohort, i)) - now for i in range(len(cohort))]
    loadings = np.array(moves) * (1 - 2 * cohort.outcome)[:, None]
    # To a reader, whatever is not linear in the outcomes, or rests on the secret folds, is noise.
    random, misses = np.random.default_rng(0), []
    for _ in range(MISSES):
        outcome, lot = random.permutation(cohort.outcome), np.sort(random.random(len(cohort)))
        other = replace(cohort, outcome=outcome, event=outcome == 1, memory={})
        other = replace(other.take(random.permutation(len(cohort))), lot=lot)
        misses.append(exact_sum(asked, other) - outcome @ loadings)
    misses -= np.mean(misses, axis=0)
    return loadings, error + misses[0], np.hypot(deviations, misses.std(axis=0, ddof=1))


def _compressed(loadings, error, variances):
    """A wide sum in no more rows than there are people."""
    moved = np.abs(loadings).max(axis=1) > 1e-12
    loadings, error, variances = loadings[moved], error[moved], variances[moved]
    scale = np.maximum(np.sqrt(variances), EXACT * np.linalg.norm(loadings, axis=1))
    left, right = np.linalg.qr(loadings / scale[:, None])
    return right, left.T @ (error / scale), 0 * right, np.eye(len(right))


def least_squares(known, seen):
    """The best linear guess, given each person's risk beforehand."""
    variances = known.prior * (1 - known.prior)
    spread = known.loadings * variances
    covariance = spread @ known.loadings.T + np.eye(len(seen))
    return known.prior + spread.T @ np.linalg.solve(covariance, seen - known.loadings @ known.prior)


def linear_programme(known, seen):
    """Outcomes between 0 and 1 that miss the figures by least."""
    rows, people = known.loadings.shape
    scale = np.linalg.norm(known.loadings, axis=1)
    weights, log_odds = np.minimum(scale, 1e4), np.log(known.prior / (1 - known.prior))
    solved = linprog(
        np.concatenate([-log_odds, weights, weights]),
        A_eq=np.hstack([known.loadings / scale[:, None], np.eye(rows), -np.eye(rows)]),
        b_eq=seen / scale,
        bounds=[(0, 1)] * people + [(0, None)] * 2 * rows,
    )
    return solved.x[:people]


def exact_search(known, seen, block=10):
    """Every pattern of outcomes for a few people at a time, with the others' left to chance."""
    patterns = (np.arange(2**block)[:, None] >> np.arange(block) & 1) * 1.0
    chances = known.prior.copy()
    for start in range(0, len(chances), block):
        tried = np.arange(start, start + block) % len(chances)
        rest = np.setdiff1d(np.arange(len(chances)), tried)
        others, prior = known.loadings[:, rest], known.prior[rest]
        covariance = (others * prior * (1 - prior)) @ others.T + np.eye(len(seen))
        whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        misses = whiten @ (seen - others @ prior) - patterns @ (whiten @ known.loadings[:, tried]).T
        odds = known.prior[tried] / (1 - known.prior[tried])
        fit = patterns @ np.log(odds) - (misses**2).sum(axis=1) / 2
        weights = np.exp(fit - fit.max())
        chances[tried] = weights @ patterns / weights.sum()
    return chances


DECODERS = least_squares, linear_programme, exact_search


def advantage(known, decoder, draws=10, seed=0):
    """In points: the share of outcomes guessed right, less that for people outside the trials.

    The outcomes are drawn afresh, since the loadings would betray those that they were taken at.
    """
    random, right = np.random.default_rng(seed), []
    for _ in range(draws):
        outcomes = random.random(len(known.prior)) < known.prior
        seen = known.loadings @ outcomes + known.errors
        right.append(np.mean((decoder(known, seen) > 0.5) == outcomes))
    return 100 * (np.mean(right) - np.maximum(known.prior, 1 - known.prior).mean())
