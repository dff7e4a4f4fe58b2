"""The hierarchical learner: one sparse surface for all trials, then each trial's deviation.

After a fixed round come the prognosis; the prognosis again and the effect; the effect twice more;
and the deviations. Each steered sum is of residuals from the fit so far.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np

from trialweave.analyses.cate.calibration import calibration_of
from trialweave.analyses.cate.findings import Diagnostics
from trialweave.analyses.cate.hierarchical_result import Findings, hierarchical_result
from trialweave.analyses.cate.opening import Opening, open_learning
from trialweave.analyses.cate.result import Result
from trialweave.analyses.cate.steering import Residuals, Steering
from trialweave.analyses.cate.survey import Survey, take_survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Steps, together
from trialweave_numerics.hierarchical.assembly import site_answer, site_effects, variation
from trialweave_numerics.hierarchical.cross_validation import KEPT, CrossValidated, cross_validate
from trialweave_numerics.hierarchical.fitting import (
    favours_relative,
    missed_variance,
    screen,
    sparse_fit,
    variance_from_prognosis,
)
from trialweave_numerics.hierarchical.looks import Figures, Looks
from trialweave_numerics.hierarchical.surface import condense, shared_surface
from trialweave_numerics.hierarchical.working_model import Crowd, Function, Model
from trialweave_numerics.terms import dictionary
from trialweave_numerics.terms.dictionary import Screened, interleave
from trialweave_numerics.terms.library import TermLibrary
from trialweave_numerics.terms.model_averaging import Posterior
from trialweave_protocol.bases import Term
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.surfaces import CLIPS
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.wire import Floats

# Of μ², with a little to spare for rounding. A lone trial spreads the last among the others.
PROGNOSIS_SHARES, EFFECT_SHARES, DEVIATION_SHARE = (0.0699, 0.05), (0.2, 0.23, 0.23), 0.22
CANDIDATES = {False: 260, True: 420}
STEPS, FINAL_STEPS, FOLD_STEPS = 240, 1000, 120
WELL_MEASURED = (0.2, 0.45)  # of a candidate: while the rounds go on, and at the end
MOST_PROPOSED = 80
USUAL_SPREAD = 0.25  # of trials' effects, in residual SDs, where too few trials can show it


def aggregate(options: Cate, rows: CohortDefinition, federation: Federation) -> Steps[Result]:
    survey = yield from take_survey(federation)
    findings, _ = yield from learn_effect(survey, federation)
    result = hierarchical_result(options, survey, federation, findings)
    if not options.diagnostics:
        return result
    return result.but(diagnostics=Diagnostics(calibration=calibration_of(findings, result)))


def learn_effect(
    survey: Survey, federation: Federation, spared: float = 0.0
) -> Steps[tuple[Findings, Steering]]:
    """To spare a share of μ² for the caller is to give up the last round, and the deviations."""
    rows, opening = survey.rows, (yield from open_learning(survey, federation))
    library, trials, crowd = survey.library, opening.trials, opening.crowd
    learner = _Learner(library, opening, crowd)
    residuals = (
        Residuals()
        if crowd.bounded
        else Residuals(opening.scale, opening.clip, 0.9, opening.clip >= CLIPS[-1])
    )
    steering = Steering(federation, crowd, trials, opening.allocation.shift, residuals)

    # Each cluster would count as one person in a steered sum, which leaves too few.
    steered = not rows.cluster and bool(library.singles)
    deviates = steered and len(trials) > 1 and not spared
    if steered:
        times = 1 if deviates else (1 - spared) / (1 - DEVIATION_SHARE) - 1e-3
        yield from learner.learn(steering, times)
    final, missed = learner.conclude(bool(rows.cluster))

    terms = final.terms[: 1 + len(learner.proposed[True])]
    scatters = variation(list(trials.values()), learner.shared, terms)
    noise = np.average(crowd.variance, weights=crowd.people) * steering.residuals.scale**2
    usual = USUAL_SPREAD**2 * noise / np.mean(crowd.relative**2)
    varying = dictionary.varying_terms(library, final, scatters, usual)
    surface = shared_surface(library, final, varying)
    more: dict[str, Figures] = {}
    if deviates:
        more = yield from steering.deviations(learner.shared, surface, DEVIATION_SHARE)
    answers = {
        name: site_answer(trial, learner.shared, surface, more.get(name))
        for name, trial in trials.items()
    }
    answers = {name: answer for name, answer in answers.items() if answer.moments.gram[0, 0] > 0}
    silent = max(1 - sum(trials[name].size for name in answers) / crowd.people.sum(), 0)
    rng = np.random.default_rng(0)
    effects = site_effects(library, surface, answers, round(silent, 6), varying[()], rng)
    check = partial(learner.cross_validate, final.terms, bool(rows.cluster))
    findings = Findings(opening, crowd, learner.shared, surface, effects, scatters, missed, check)
    return findings, steering


@dataclass
class _Learner:
    """Whatever is indexed by a truth value is of the effect if true, and else of the prognosis."""

    library: TermLibrary
    opening: Opening
    crowd: Crowd
    shared: Model = field(default_factory=Model)

    def __post_init__(self) -> None:
        owns = [trial.own for trial in self.opening.trials.values() if trial.own]
        self.proposals = [
            [model.basis.terms[1:] for model in models]
            for models in ([own.prognosis for own in owns], [own.effect for own in owns])
        ]
        self.proposed = [interleave(each)[:MOST_PROPOSED] for each in self.proposals]
        self.fits: dict[bool, Posterior] = {}
        self.screens: dict[bool, Screened] = {}
        self._follow(Model(start := self.opening.start))
        # Until the prognosis has been looked at, the best guess is the average trial's own.
        self._follow(Model(start.plus(self.crowd.mean_gap(False))))
        self.looks = [Looks(self.crowd.information(each)) for each in (False, True)]
        self.opening.moderation.add_to(self.looks[True], self.crowd)
        if self.opening.allocation.shift.terms:
            self.crowd.calibration = None  # its cross-products predate these chances of treatment

    def learn(self, steering: Steering, times: float) -> Steps[None]:
        def look(contrasted: bool, share: float) -> Steps[list[Term]]:
            wanted, looks = self._wanted(contrasted), self.looks[contrasted]
            yield from steering.look(looks, self.shared, contrasted, wanted[1:], share * times)
            return wanted

        self._fit(False, (yield from look(False, PROGNOSIS_SHARES[0])))
        both = yield from together(look(False, PROGNOSIS_SHARES[1]), look(True, EFFECT_SHARES[0]))
        self._fit(False, both[0])
        self._fit(True, both[1])
        for share in EFFECT_SHARES[1:]:
            self._fit(True, (yield from look(True, share)))

    def conclude(self, clustered: bool) -> tuple[Posterior, float]:
        """The effect's posterior, whose first terms are the trials' own, and what it may miss."""
        crowd, figures = self.crowd, self._final_figures(clustered)
        # Terms near those found can be judged without being asked for, as far as others span them.
        wanted = self._wanted(True)
        terms = list(dict.fromkeys([(), *self.proposed[True], *wanted, *self.looks[True].terms]))
        final = self._fit(True, terms, FINAL_STEPS, figures)
        missed = missed_variance(self.library, crowd, final, figures, self._variance(True))
        if crowd.family.relative and False in self.fits:
            missed += variance_from_prognosis(crowd, self.fits[False])
        return final, missed

    def cross_validate(self, terms: Sequence[Term], clustered: bool) -> CrossValidated | None:
        """The last fit again, without each fold in turn."""
        design, least = self.crowd.design(terms, True), WELL_MEASURED[True] * KEPT

        def fit(figures: Figures) -> Floats:
            found = self._posterior(True, terms, FOLD_STEPS, figures, least, self._so_far(True))
            return design @ found.mean[: len(terms)]

        information = self.crowd.information(True) / self._variance(True)
        return cross_validate(self._final_figures(clustered), self.crowd, information, fit)

    def _final_figures(self, clustered: bool) -> Figures:
        return self.opening.moderation.figures(self.crowd) if clustered else self._figures(True)

    def _wanted(self, contrasted: bool) -> list[Term]:
        library, fit = self.library, self.fits.get(contrasted)
        proposals, looks = self.proposals[contrasted], self.looks[contrasted]
        if looks.taken:
            singles = np.zeros(len(self.crowd.people))
            if fit:
                kept = [j for j, term in enumerate(fit.terms) if len(term) < 2 and fit.inclusion[j]]
                singles = (
                    self.crowd.design([fit.terms[j] for j in kept], contrasted) @ fit.mean[kept]
                )
            screened = screen(library, self.crowd, contrasted, self._figures(contrasted), singles)
        else:
            screened = Screened(library, dictionary.evidence_of_proposals(library, proposals))
        wanted = dictionary.first_terms(library, screened, proposals)
        if not contrasted and not fit:
            wanted = interleave([wanted[1:], library.lines[::2], library.lines[1::2]], [()])
        if contrasted and False in self.fits:
            # Whatever acts in one arm alone shows in the prognosis too.
            prognostic = list(dictionary.prognostic_terms(self.fits[False]))
            wanted = interleave([wanted[1::2], wanted[2::2], prognostic], [()])
        if fit:
            refined = dictionary.refined_terms(library, screened, fit, [])[1:]
            hands = 2 if len(looks.taken) < 3 else 4
            wanted = interleave([*(refined[j::hands] for j in range(hands)), wanted], refined[:6])
        return list(dict.fromkeys([(), *wanted]))[: CANDIDATES[contrasted]]

    def _so_far(self, contrasted: bool) -> Floats:
        """At each made-up person. Before the first fit, it is the average trial's own."""
        crowd = self.crowd
        values = crowd.fitted[contrasted]
        if contrasted not in self.fits:
            values = values + crowd.mean_gap(contrasted).on(crowd.heights)
        return values * (crowd.relative if contrasted else 1)

    def _figures(self, contrasted: bool) -> Figures:
        return self.looks[contrasted].whitened(self._so_far(contrasted))

    def _fit(
        self,
        contrasted: bool,
        wanted: Sequence[Term],
        steps: int = STEPS,
        figures: Figures | None = None,
    ) -> Posterior:
        least = WELL_MEASURED[steps == FINAL_STEPS and bool(self.fits)]
        figures = figures or self._figures(contrasted)
        so_far = self._so_far(contrasted)
        if contrasted and self.crowd.family.limits:
            self._choose_scale(wanted, figures)
        fit = self._posterior(contrasted, wanted, steps, figures, least, so_far)
        self.fits[contrasted], small = fit, condense(fit)
        function = Function(small.terms, small.mean)
        self._follow(self.shared._replace(**{"effect" if contrasted else "prognosis": function}))
        return fit

    def _choose_scale(self, terms: Sequence[Term], figures: Figures) -> None:
        crowd, overall = self.crowd, self.opening.overall
        level = overall.estimate, overall.se**2
        relative = favours_relative(self.library, crowd, terms, figures, level)
        if relative != crowd.family.relative:
            crowd.family = crowd.family._replace(relative=relative)
            self._follow(self.shared._replace(effect=Function()))

    def _posterior(
        self,
        contrasted: bool,
        wanted: Sequence[Term],
        steps: int,
        figures: Figures,
        least: float,
        so_far: Floats,
    ) -> Posterior:
        crowd, overall, rivals = self.crowd, self.opening.overall, []
        level = overall.estimate, overall.se**2
        earlier = self.shared[contrasted].terms
        if not contrasted:
            mean = crowd.fitted[False] + crowd.mean_gap(False).on(crowd.heights)
            variance = self.opening.scale**2 / crowd.information(False).sum()
            level = float(np.average(mean, weights=crowd.people)), variance
        elif False in self.fits:
            rivals = dictionary.rival_patterns(
                self.library, self.fits[False], crowd.family.relative
            )
        terms = list(dict.fromkeys([*wanted, *earlier, *chain(*rivals)]))
        evidence = figures, level, self._variance(contrasted), so_far
        return sparse_fit(self.library, crowd, contrasted, terms, *evidence, steps, least, rivals)

    def _variance(self, contrasted: bool) -> float:
        looks = self.looks[contrasted]
        return looks.variance if looks.taken else self.opening.scale**2

    def _follow(self, shared: Model) -> None:
        self.shared = shared
        for trial in self.crowd.trials:
            trial.measure_gap(shared)
        self.crowd.follow(shared)
