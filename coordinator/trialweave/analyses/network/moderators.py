"""How each arm's effect varies between people, from interactions within the sites' trials."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from trialweave.analyses.meta.result import JointTest, PooledEstimate
from trialweave.analyses.network.pooling import ArmEffects, Pooled
from trialweave.analyses.network.result import ArmEffect, versus
from trialweave.analyses.network.totals import Totals
from trialweave_numerics.network_interactions import (
    PooledPart,
    TrialParts,
    joint_covariance,
    linked,
)
from trialweave_numerics.network_rows import SiteRows
from trialweave_numerics.networks import Fit
from trialweave_protocol.plan.network import Network
from trialweave_protocol.wire import Floats


class Moderation:
    """From a masked total where that has less noise than the rows, and otherwise from them."""

    def __init__(
        self, sites: SiteRows, totals: Totals | None, arms: Sequence[str], options: Network
    ) -> None:
        self.sites, self.rows, self.reference = sites, sites.rows, arms[0]
        self.terms = self.rows.moderating_terms
        self.trials: list[TrialParts] = list(sites.interactions.values())
        if totals := totals if totals and totals.request.points else None:
            others = (name for name in sites.contrasts if name not in sites.interactions)
            self.trials += map(sites.expected_interactions, others)
        self.parts: dict[int, ArmEffects] = {}
        for part in range(1 + len(self.terms)):
            summed = self._summed(totals, part, arms, options) if totals else None
            own = linked(list(sites.interactions.values()), part, arms)
            present = [arm for arm in arms if any(arm in each.arms for each in own)]
            # Noise can hide an arm's information in the total, though its rows have an estimate.
            if summed and set(present) <= set(summed.arms):
                self.parts[part] = summed
            elif own:
                self.parts[part] = Pooled(own, present, options)

    def _summed(
        self, totals: Totals, part: int, arms: Sequence[str], options: Network
    ) -> ArmEffects | None:
        own = linked(self.trials, part, arms)
        if not (own and (found := totals.part(part, self.reference))):
            return None
        effects, left = found
        arms = [a for a in arms if a in effects.arms and any(a in each.arms for each in own)]
        point = totals.request.points[part]
        if len(arms) < 2:
            return None
        placed = np.equal.outer(arms, effects.arms[1:]).astype(float)
        placed -= placed[0]
        spare = sum(len(each.values) for each in own) - len(effects.values)
        covariance, tau2 = placed @ effects.covariance @ placed.T, point.tau2 * point.unit**2
        if options.pooling != "common" and 2 * len(self.sites.interactions) < len(self.trials):
            # Too few rows show τ², so it comes from what the total leaves unexplained.
            typical = np.median([np.diag(each.covariance).mean() for each in own]) + tau2
            excess = max(left / max(spare, 1) - 1, 0) * (spare > 0)
            covariance, tau2, left = covariance * (1 + excess), tau2 + excess * typical, spare
        return ArmEffects(
            arms, Fit(placed @ effects.values, covariance, tau2, left), spare, options
        )

    def estimates(self) -> dict[str, PooledEstimate]:
        return {
            f"{versus(arm, self.reference)}:{self.terms[part - 1]}": estimate
            for part, pooled in self.parts.items()
            for arm, estimate in pooled.against_reference().items()
            if part
        }

    @cached_property
    def _covariance(self) -> Floats:
        pooled = {
            part: PooledPart(each.arms, each.covariance[1:, 1:], each.fit.tau2)
            for part, each in self.parts.items()
        }
        return joint_covariance(self.trials, pooled)

    def _joint(self, wanted: Sequence[tuple[int, str]]) -> tuple[Floats, Floats]:
        """The values and covariance of these parts of these arms."""
        every = [(part, arm) for part, each in self.parts.items() for arm in each.arms[1:]]
        values = np.concatenate([each.fit.effects[1:] for each in self.parts.values()])
        places = list(map(every.index, wanted))
        return values[places], self._covariance[np.ix_(places, places)]

    def _df(self, wanted: Sequence[tuple[int, str]]) -> int | None:
        return min(filter(None, (self.parts[part].df for part, _ in wanted)), default=None)

    def tests(self) -> dict[str, JointTest]:
        tests = {}
        for name in self.rows.moderators:
            parts = [1 + self.terms.index(term) for term in self.rows.terms_of([name])]
            if wanted := [(p, a) for p in parts if p in self.parts for a in self.parts[p].arms[1:]]:
                tests[name] = JointTest.wald(*self._joint(wanted), self._df(wanted))
        return tests

    def effects(self) -> dict[str, ArmEffect]:
        effects = {}
        for arm in self.parts[0].arms[1:] if 0 in self.parts else ():
            wanted = [(part, arm) for part, pooled in self.parts.items() if arm in pooled.arms]
            (values, covariance), slopes = self._joint(wanted), [part - 1 for part, _ in wanted[1:]]
            effects[versus(arm, self.reference)] = ArmEffect(
                terms=tuple(self.terms[place] for place in slopes),
                origin=self.sites.origin[slopes],
                coefficients=values,
                covariance=covariance + np.diag([self.parts[part].fit.tau2 for part, _ in wanted]),
                df=self._df(wanted),
            )
        return effects

    def gaps(self, arms: Mapping[str, object]) -> Iterator[str]:
        lacking: dict[tuple[str, ...], list[str]] = {}
        for part, term in enumerate(self.terms, 1):
            known = self.parts[part].arms if part in self.parts else [self.reference]
            lacking.setdefault(tuple(arm for arm in arms if arm not in known), []).append(term)
        for own, terms in lacking.items():
            if own:
                yield (
                    f"The sites' trials do not show how the effect against {self.reference} varies "
                    f"with {', '.join(terms)}, for want of trials, people or events, for these "
                    f"arms: {', '.join(own)}"
                )
