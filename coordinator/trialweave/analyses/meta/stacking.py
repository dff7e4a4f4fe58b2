"""One model over all trials' rows, from their cross-products.

A trial's own columns are the intercept and those of the protocol's layout. With m its moderators'
means and M the mean of these over all people, its coefficients follow from the model's:

    treatment    θ + u + γ_across (m − M)
    interaction  γ_within + v

`centering = "none"` has one γ for both, and v acts on the difference in means as well.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from trialweave.analyses.meta.result import OVERALL, TREATMENT, key_of
from trialweave_numerics.mixed_models import Block, MixedFit, fit_mixed
from trialweave_protocol.layout import width_of
from trialweave_protocol.operations.products import Products
from trialweave_protocol.plan.meta import OneStage
from trialweave_protocol.plan.published import Study
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

INTERCEPT = "(intercept)"
_FEWEST_DF = 2  # that interactions across trials must leave to the variation between trials


def across_key(term: str) -> str:
    return f"{key_of(term)} (across)"


@dataclass(frozen=True)
class Source:
    products: Products
    means: Mapping[str, float]
    contrasts: int  # 0 where the products are of a working outcome, with no variance to estimate


@dataclass
class Stack:
    options: OneStage
    rows: Rows
    terms: list[str]  # that moderate in this model
    sources: Mapping[str, Source]
    means: Mapping[str, float]  # M
    origin: Mapping[str, float]  # the terms at the centres
    studies: Mapping[str, Study] = field(default_factory=dict)

    @property
    def within(self) -> bool:
        return self.options.centering == "within-site"

    @property
    def random_effects(self) -> bool:
        return self.options.effects == "random"

    @cached_property
    def trial_means(self) -> dict[str, Mapping[str, float]]:
        published = {name: study.means for name, study in self.studies.items()}
        return {name: source.means for name, source in self.sources.items()} | published

    @cached_property
    def across(self) -> list[str]:
        """The terms whose means differ between enough trials. Of a spline, its straight part."""
        means = [each for each in self.trial_means.values() if each.keys() >= set(self.terms)]
        straight = {
            t for name in self.rows.moderators for t in self.rows.covariates[name].terms(name)
        }
        terms = [
            term
            for term in self.terms
            if self.within and term in straight
            if np.ptp([each[term] for each in means]) > 1e-9 * (1 + abs(self.means[term]))
        ]
        return [] if self.random_effects and len(means) - 1 - len(terms) < _FEWEST_DF else terms

    @cached_property
    def fixed(self) -> list[str]:
        names = [TREATMENT, *map(key_of, self.terms), *map(across_key, self.across)]
        levels = [INTERCEPT, *(f"{term} (mean)" for term in self.across)]
        return [*names, *self.rows.terms, *(levels if self.rows.model.intercept else [])]

    @cached_property
    def random(self) -> list[str]:
        slopes = [TREATMENT, *map(key_of, self.terms), *self.terms] if self.random_effects else []
        return [*slopes, *[INTERCEPT] * self.rows.model.intercept]

    @cached_property
    def level(self) -> Floats:
        """Taken from every trial's means, so that large values cost no precision."""
        levels = [each.products.level for each in self.sources.values()]
        given = [each for each in levels if each is not None]
        level = np.mean(given, axis=0) if given else np.zeros(width_of(self.rows) + 1)
        level[: 1 + len(self.rows.moderating_terms)] = 0
        return level

    @cached_property
    def main_columns(self) -> dict[str, int]:
        """Each term's place among a trial's own columns."""
        first = 2 + len(self.interaction_columns)
        return {term: place for place, term in enumerate(self.rows.terms, first)}

    @cached_property
    def interaction_columns(self) -> dict[str, int]:
        return {term: place for place, term in enumerate(self.rows.moderating_terms, 2)}

    def maps(self, means: Mapping[str, float]) -> tuple[Floats, Floats]:
        """From the fixed and the random effects to the coefficients of a trial with these means."""
        own = np.eye(1 + width_of(self.rows))
        intercept, treatment = own[:2]
        fixed = {INTERCEPT: intercept, TREATMENT: treatment}
        fixed |= {term: own[place] for term, place in self.main_columns.items()}
        random = dict(fixed)
        for term in self.terms:
            interaction, mean = own[self.interaction_columns[term]], means[term]
            offset, centre = mean - self.means[term], mean if self.within else self.origin[term]
            fixed[key_of(term)] = interaction + (not self.within) * offset * treatment
            fixed[across_key(term)], fixed[f"{term} (mean)"] = (
                offset * treatment,
                offset * intercept,
            )
            random[key_of(term)] = interaction + (mean - centre) * treatment
            random[term] = (
                fixed[term] + (self.level[self.main_columns[term] - 1] - centre) * intercept
            )
        return (
            np.array([fixed[name] for name in self.fixed]).T,
            np.array([random[name] for name in self.random]).reshape(-1, len(own)).T,
        )

    @cached_property
    def blocks(self) -> dict[str, Block]:
        blocks = {name: self._of_rows(source) for name, source in self.sources.items()}
        published = {name: self._of_study(study) for name, study in self.studies.items()}
        return blocks | {name: block for name, block in published.items() if block}

    def _of_rows(self, source: Source) -> Block:
        given, contrasts = source.products, source.contrasts
        products = np.pad(given.within, (1, 0))
        if given.level is not None:
            level = np.append(1, given.level - self.level)
            products += given.weight * np.outer(level, level)
        return Block(products, *self.maps(source.means), contrasts)

    def _of_study(self, study: Study) -> Block | None:
        """Its overall effect is that at its own means, so with moderators it needs these."""
        columns = {key_of(term): self.interaction_columns[term] for term in self.terms}
        if study.means.keys() >= set(self.terms):
            columns[OVERALL] = 1
        used = [position for position, key in enumerate(study.estimates) if key in columns]
        if not used:
            return None
        keys, values = zip(*(list(study.estimates.items())[each] for each in used), strict=True)
        return Block.of_estimates(
            np.array(values),
            np.array(study.covariance)[np.ix_(used, used)],
            np.eye(1 + width_of(self.rows))[[columns[key] for key in keys]],
            *self.maps({**self.means, **study.means}),
        )

    def fit(self) -> MixedFit:
        return fit_mixed(list(self.blocks.values()))

    def informing(self, key: str) -> int:
        """The number of trials that say something of this fixed effect."""
        position = self.fixed.index(key)
        columns = (np.append(b.fixed[:, position], 0) for b in self.blocks.values())
        return sum(
            c @ b.products @ c > 0 for c, b in zip(columns, self.blocks.values(), strict=True)
        )

    def robust_covariance(self, fit: MixedFit) -> Floats:
        blocks = [self.blocks[name] for name in self.sources]
        excesses = []
        for block, source in zip(blocks, self.sources.values(), strict=True):
            expected = fit.dispersion(block) * source.products.within[:-1, :-1]
            meat = expected if source.products.meat is None else source.products.meat
            excesses.append(np.pad(meat - expected, (1, 0)))
        return fit.sandwich(blocks, excesses)
