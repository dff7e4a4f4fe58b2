"""One model over all trials: how each trial's own coefficients follow from the model's.

A trial's own columns are the intercept and those of the protocol's layout. With m its moderators'
means and M the mean of these over all people,

    treatment    θ + u + γ_across (m − M)
    interaction  γ_within + v

and it has its own slope for each moderator. `centering = "none"` has one γ for both, v acts on the
difference in means as well, and the slopes are the model's. Where trials' own estimates are pooled,
the model's coefficients are simply theirs at the centres.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_numerics.mixed_models import Block
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.layout import (
    DIFFERENCES,
    INTERCEPT,
    MODERATED,
    REGRESSED,
    TREATMENT,
    centres,
    effects_width,
    key_of,
    width_of,
)
from trialweave_protocol.operations.products import Form, Method
from trialweave_protocol.regression_models import Family
from trialweave_protocol.wire import Floats

# Where events are few, a free slope in each trial would bias a ratio. Each is then drawn towards
# the common slope, from which it may stray by about this much for each standard deviation.
SLOPE_SPREAD = 0.3
_PEOPLE_PER_SLOPE = 10  # in a linear model, where trials are tiny


def across_key(term: str) -> str:
    return f"{key_of(term)} (across)"


def mean_key(term: str) -> str:
    return f"{term} (mean)"


def with_usual_means(
    rows: CohortDefinition, own: Mapping[str, float], usual: Mapping[str, float]
) -> dict[str, float]:
    """A trial that lacks a term counts as average in it, unless trials are compared by it."""
    compared = rows.terms_of(rows.model.averaged)
    return {term: usual[term] for term in rows.terms if term not in compared} | dict(own)


class Effects(NamedTuple):
    """A trial's own, for treatment and then each moderating term. No variance means no estimate."""

    values: Floats
    covariance: Floats

    def at(
        self, rows: CohortDefinition, means: Mapping[str, float], origin: Mapping[str, float]
    ) -> "Effects":
        """With treatment's effect moved from the trial's `means` to `origin`."""
        terms, known = rows.moderating_terms, np.diag(self.covariance) > 0
        contrasts = np.diag(known * 1.0)
        contrasts[0, 1:] = known[1:] * [origin[term] - means[term] for term in terms]
        estimated = {term for term, flag in zip(terms, known[1:], strict=True) if flag}
        # Without one of the moderators, the treatment's coefficient is at another point altogether.
        if not known[0] or any(estimated.isdisjoint(rows.terms_of([m])) for m in rows.moderators):
            contrasts[0] = 0
        return Effects(contrasts @ self.values, contrasts @ self.covariance @ contrasts.T)


class Maps(NamedTuple):
    """To a trial's own coefficients, from the fixed effects, the random ones and its own slopes."""

    fixed: Floats
    random: Floats
    slopes: Floats
    ridge: Floats  # on those slopes: 1, or 0 where they are free

    def with_slopes(self, count: int) -> "Maps":
        """For so many more columns, whose slopes are the trial's own and free."""
        if not count:
            return self
        fixed, random, slopes = (np.pad(each, ((0, count), (0, 0))) for each in self[:3])
        slopes = np.hstack([slopes, np.eye(len(slopes))[:, -count:]])
        return Maps(fixed, random, slopes, np.pad(self.ridge, (0, count)))


@dataclass(frozen=True)
class Stack:
    method: Method
    rows: CohortDefinition
    form: Form
    means: Mapping[str, float]  # M
    spreads: Mapping[str, float]

    @cached_property
    def terms(self) -> list[str]:
        """That moderate in this model."""
        return self.rows.moderating_terms if self.form.name in (MODERATED, DIFFERENCES) else []

    @cached_property
    def origin(self) -> dict[str, float]:
        """The terms at the centres."""
        return centres(self.rows, self.means)[1]

    @property
    def family(self) -> Family:
        return "linear" if self.form.name == DIFFERENCES else self.rows.family

    @property
    def own_fits(self) -> bool:
        """Whether a trial enters by its own estimates, and not by its likelihood."""
        return not (self.method.one_stage or self.form.few)

    @property
    def within(self) -> bool:
        return self.method.within and not self.own_fits

    @property
    def random_effects(self) -> bool:
        return self.method.pooling != "common"

    @property
    def robust(self) -> bool:
        if self.method.one_stage:
            return self.method.robust
        # A few events' residuals say less about a variance than the model's own law does. So do a
        # few counts', one of which can make up most of a sandwich.
        lawful = not self.rows.cluster and self.rows.outcome_handling != "weight"
        if self.form.few and self.family in ("logistic", "cox", "negative-binomial") and lawful:
            return False
        return self.method.robust or self.family != self.rows.family

    @cached_property
    def effects(self) -> list[str]:
        return [TREATMENT, *map(key_of, self.terms)]

    @cached_property
    def fixed(self) -> list[str]:
        names = [*self.effects, *map(across_key, self.form.across)]
        if self.own_fits:
            return names
        own = self.terms if self.within and not self.form.few else []
        levels = [INTERCEPT, *map(mean_key, self.form.across)] * self.rows.model.intercept
        # A term's mean in each trial goes with the intercept, whoever's its slope is.
        return [*names, *(term for term in self.rows.terms if term not in own), *levels]

    @cached_property
    def slope_places(self) -> list[int]:
        """Of the slopes that the trials have in common, among the fixed effects."""
        return [place for place, name in enumerate(self.fixed) if name in self.rows.terms]

    @cached_property
    def precedence(self) -> list[int]:
        """The fixed effects' places. As in R, an interaction gives way to a slope from which it
        cannot be told apart."""
        slopes = [self.fixed.index(term) for term in self.terms if term in self.fixed]
        return list(dict.fromkeys([0, *slopes, *range(len(self.fixed))]))

    @cached_property
    def random(self) -> list[str]:
        slopes = self.terms if self.method.one_stage and not self.within else []
        varying = [*self.effects, *slopes] * self.random_effects
        return [*varying, *[INTERCEPT] * self.rows.model.intercept]

    def means_of(self, trial: str, own: Mapping[str, float]) -> dict[str, float] | None:
        """With the values that the plan gives a trial, or None if it lacks one that is needed."""
        given = self.method.trial_values.items()
        means = with_usual_means(self.rows, own, self.means)
        means = {**means, **{name: values[trial] for name, values in given if trial in values}}
        return means if means.keys() >= set(self.form.across) else None

    def maps(self, means: Mapping[str, float], people: float = np.inf) -> Maps:
        rows, own = self.rows, np.eye(1 + width_of(self.rows))
        intercept, treatment = own[:2]
        interactions = dict(zip(rows.moderating_terms, own[2:], strict=False))
        mains = dict(zip(rows.terms, own[1 + effects_width(rows) :], strict=True))
        offsets = {term: means.get(term, mean) - mean for term, mean in self.means.items()}
        fixed = {INTERCEPT: intercept, TREATMENT: treatment}
        random = dict(fixed)
        fixed |= {term: column + offsets[term] * intercept for term, column in mains.items()}
        for term in self.form.across:
            fixed[across_key(term)] = offsets[term] * treatment
            fixed[mean_key(term)] = offsets[term] * intercept
        for term in self.terms:
            from_origin = (not self.within) * (offsets[term] + self.means[term] - self.origin[term])
            from_centre = from_origin if self.own_fits else (not self.within) * offsets[term]
            fixed[key_of(term)] = interactions[term] + from_centre * treatment
            random[key_of(term)] = interactions[term] + from_origin * treatment
            random[term] = mains[term] + from_origin * intercept

        terms, shrunk = self.terms * self.within, self.form.few and self.family != "linear"
        if shrunk and not self.method.one_stage:
            terms = rows.terms
        elif self.form.few and not shrunk and people < _PEOPLE_PER_SLOPE * len(terms):
            terms = []
        slopes = [mains[term] * SLOPE_SPREAD / self.spreads[term] for term in terms]
        columns = [fixed[n] for n in self.fixed], [random[n] for n in self.random], slopes
        to_fixed, to_random, to_slopes = (np.reshape(c, (-1, len(own))).T for c in columns)
        return Maps(to_fixed, to_random, to_slopes, np.full(len(terms), float(shrunk)))

    def of_effects(self, effects: Effects, means: Mapping[str, float]) -> Block | None:
        """From a trial's estimates. Its own slopes and intercept are already out of them."""
        maps = self.maps(means)
        if self.own_fits and self.terms:
            values, covariance = effects.at(self.rows, means, self.origin)
            covariance = covariance if self.method.joint else np.diag(np.diag(covariance))
            seen = np.eye(len(values))
            maps = maps._replace(fixed=seen, random=seen[:, : len(self.random)])
        else:
            (values, covariance), seen = effects, np.eye(len(maps.fixed))[1:]
        known = np.flatnonzero(np.diag(covariance) > 0)
        if not len(known):
            return None
        covariance = covariance[np.ix_(known, known)]
        return Block.of_estimates(values[known], covariance, seen[known], maps.fixed, maps.random)

    def of_products(
        self, summary: Floats, means: Mapping[str, float], people: int, intercepts: int
    ) -> Block:
        """From the summary of a trial's own expansion."""
        width, maps = width_of(self.rows) + 1, self.maps(means, people)
        within, weight, level = np.split(summary, [width**2, width**2 + 1])
        products = np.pad(within.reshape(width, width), (1, 0))
        if self.rows.model.intercept:
            level = np.r_[1, level[:-1], level[-1] - self.form.level]
            products += weight * np.outer(level, level)
        slopes = np.pad(maps.slopes, ((0, 1), (0, 0)))
        crossed, own = products @ slopes, slopes.T @ products @ slopes
        inverse = pseudo_inverse(own + np.diag(maps.ridge))
        left = products - crossed @ inverse @ crossed.T
        # Rounding must not leave a faint trace of a column that the slopes have taken.
        traced = np.diag(left) > 1e-11 * np.diag(products)
        # A linear model's weight is its people, who are fewer where some lack the moderators.
        contrasts = round(weight.item()) - intercepts - round(np.vdot(inverse, own))
        linear = self.family == "linear"
        return Block(left * np.outer(traced, traced), maps.fixed, maps.random, linear * contrasts)

    @property
    def regressed(self) -> bool:
        return self.form.name == REGRESSED
