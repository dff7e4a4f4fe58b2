"""The hierarchical learner: one sparse surface for all trials, then each trial's deviation.

The rounds are: axes; proposals, screens and the test; a first fit; a refined fit; deviations.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trialweave.analyses.cate.hierarchical_result import Findings, hierarchical_result
from trialweave.analyses.cate.pooled_regressions import Pooled, Trials, site_answer
from trialweave.analyses.cate.result import Result
from trialweave.analyses.cate.survey import take_survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Steps, ask, together
from trialweave_numerics.hierarchical import dictionary as terms
from trialweave_numerics.hierarchical.assembly import site_effects
from trialweave_numerics.hierarchical.averaging import Posterior, average_models
from trialweave_numerics.hierarchical.dictionary import Dictionary, Screened, Varying
from trialweave_numerics.hierarchical.moderation import moderation_p, tested_terms
from trialweave_numerics.hierarchical.reference import reference_of
from trialweave_numerics.hierarchical.screening import evidence
from trialweave_numerics.hierarchical.surface import condense, shared_surface
from trialweave_protocol.bases import Basis, Combination, Term, risk_scale
from trialweave_protocol.operations.surfaces import (
    Adjustment,
    Deviate,
    Propose,
    Question,
)
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.variables import Rows

MOST_PROGNOSIS_TERMS = 130
PROGNOSIS_STEPS, FIRST_STEPS, FINAL_STEPS = 300, 500, 1200


def aggregate(options: Cate, rows: Rows, federation: Federation) -> Steps[Result]:
    survey = yield from take_survey(options, rows, federation)
    trials, participants, axes = survey.trials, survey.participants, survey.axes
    vocabulary, pool = trials.vocabulary, trials.pool
    # The sampler's seed is fixed, so that the journal alone gives the same result again.
    rng = np.random.default_rng(0)
    learner = _Learner(trials, survey.room, rng)

    tested = tested_terms(vocabulary, survey.room)
    proposals, screens, scores = yield from together(
        ask(dict.fromkeys(participants, Propose(rows=rows, axes=axes, runners_up=pool is None))),
        trials.screen(),
        trials.regress(Question(target="moderation", basis=Basis(terms=tuple(tested)))),
    )
    proposed = [
        [getattr(answer, role).terms[1:] for answer in proposals.given.values()]
        for role in ("prognosis", "effect")
    ]
    screened = [
        Screened(vocabulary, evidence(screens[role]), screens[role])
        if pool
        else Screened(vocabulary, terms.evidence_of_proposals(vocabulary, proposed[role]))
        for role in range(2)
    ]
    adjustment = Adjustment(noise=scores.averages.noise)

    wanted = [terms.first_terms(vocabulary, *each) for each in zip(screened, proposed, strict=True)]
    prognosis, (first, varying, _) = yield from together(
        learner.prognosis(wanted[0], adjustment),
        learner.effect(wanted[1], adjustment, {(): np.sqrt(adjustment.noise)}, FIRST_STEPS),
    )

    adjustment = adjustment.model_copy(update={"prognosis": _combination(prognosis)})
    scale = 1.0
    if rows.binary:
        log_odds = reference_of(vocabulary).design(prognosis.terms) @ prognosis.mean
        scale = float(risk_scale(log_odds).mean())
        varying = {term: spread / scale for term, spread in varying.items()}
    rival = terms.rival_pattern(vocabulary, prognosis, rows.binary)
    refined = terms.refined_terms(vocabulary, screened[1], first, [*list(varying)[1:], *rival])
    final, still_varying, pooled = yield from learner.effect(
        refined, adjustment, varying, FINAL_STEPS, _combination(condense(first)), rival
    )

    earlier = [term for term in list(varying)[1:3] if term not in still_varying]
    varying = still_varying | {term: varying[term] for term in earlier if term in final.terms}
    surface = shared_surface(vocabulary, final, varying)
    request = Deviate(
        rows=rows,
        axes=axes,
        adjustment=adjustment,
        basis=Basis(terms=tuple(surface.posterior.terms)),
        loadings=surface.loadings,
    )
    deviations = yield from ask(dict.fromkeys(participants, request))

    answers = {name: site_answer(answer) for name, answer in deviations.given.items()}
    answers = {name: answer for name, answer in answers.items() if answer.moments.gram[0, 0] > 0}
    heard = sum(participants[name].n for name in answers) / pooled.averages.people
    silent_share = max(1 - heard, 0) if set(pooled.trials) - answers.keys() else 0.0
    findings = Findings(
        vocabulary=vocabulary,
        surface=surface,
        effects=site_effects(vocabulary, surface, answers, silent_share, varying[()], rng),
        log_odds=adjustment.prognosis if rows.binary else None,
        risk_scale=scale,
        pooled=pooled,
        deviations={name: deviations.given[name] for name in answers},
        moderation_p=moderation_p(vocabulary, tested, scores.moments, rng),
    )
    reasons = survey.left_out | deviations.reasons
    result = hierarchical_result(options, trials, participants, reasons, findings)
    return result.but(warnings=[*survey.test_warnings(), *result.warnings])


@dataclass(frozen=True)
class _Learner:
    trials: Trials
    room: int  # for terms in one regression
    rng: np.random.Generator

    def prognosis(self, wanted: Sequence[Term], adjustment: Adjustment) -> Steps[Posterior]:
        vocabulary = self.trials.vocabulary
        dictionary = Dictionary.of(vocabulary, wanted, min(self.room, MOST_PROGNOSIS_TERMS))
        basis = Basis(terms=tuple(dictionary.asked))
        pooled = yield from self.trials.regress(
            Question(target="prognosis", basis=basis, adjustment=adjustment)
        )
        moments = pooled.moments.combined(dictionary.weights)
        return condense(
            average_models(
                vocabulary,
                dictionary.candidates,
                moments,
                dictionary.variances,
                PROGNOSIS_STEPS,
                self.rng,
            )
        )

    def effect(
        self,
        wanted: Sequence[Term],
        adjustment: Adjustment,
        varying: Varying,
        steps: int,
        so_far: Combination | None = None,
        rival: Mapping[Term, float] | None = None,
    ) -> Steps[tuple[Posterior, Varying, Pooled]]:
        vocabulary = self.trials.vocabulary
        dictionary = Dictionary.of(vocabulary, wanted, self.room)
        asked, candidates = dictionary.asked, dictionary.candidates
        question = Question(
            target="effect",
            basis=Basis(terms=tuple(asked)),
            adjustment=adjustment,
            varying=tuple((asked.index(t), spread) for t, spread in varying.items() if t in asked),
            surface=so_far,
        )
        pooled = yield from self.trials.regress(question)
        moments = pooled.moments.combined(dictionary.weights)
        composite = np.array([[rival.get(term, 0.0)] for term in candidates]) if rival else None
        posterior = average_models(
            vocabulary, candidates, moments, dictionary.variances, steps, self.rng, composite
        )
        return posterior, terms.varying_terms(vocabulary, posterior, pooled.scatters), pooled


def _combination(posterior: Posterior) -> Combination:
    return Combination(terms=tuple(posterior.terms), coefficients=tuple(posterior.mean.tolist()))
