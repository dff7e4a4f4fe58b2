"""A network's trials, at the sites and in its table, and who took no part."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta.result import arm_events
from trialweave.analyses.network.pooling import RemovedNoise
from trialweave.analyses.network.result import ArmTotals, TrialArms, versus
from trialweave.analyses.network.sharpening import Sharpening
from trialweave.analyses.network.totals import Totals
from trialweave.analyses.results import Estimate, grouped, nobody_left
from trialweave.analyses.steps import Failure, Steps
from trialweave_numerics.derivations import derive
from trialweave_numerics.network_groups import Groups
from trialweave_numerics.network_rows import SiteRows
from trialweave_numerics.networks import Contrasts
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.arms import ArmScores, CompareArms
from trialweave_protocol.operations.products import Gauge
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.plan.network import Network

_FEW_EVENTS = 20  # in an arm over all trials


class Sources:
    def __init__(self, options: Network, federation: Federation) -> None:
        if options.table and options.published is None:
            raise Failure(f"The table {options.table} has not been read.")
        self.options, self.federation = options, federation
        self.studies = options.published.studies if options.published else {}
        self.rows = {
            name: Contrasts(
                tuple(each.arms), np.array([*each.estimates.values()]), np.array(each.covariance)
            )
            for name, each in self.studies.items()
        }
        self.pooled = list(self.rows.values())
        self.sites: SiteRows | None = None
        self.totals: Totals | None = None
        self.removed: RemovedNoise = ()
        self.small: list[str] = []
        self.left_out: dict[str, str] = {}

    def gather(self) -> Steps[None]:
        federation, roster = self.federation, self.federation.roster
        yield from federation.ask(CompareArms)
        sites = self.sites = SiteRows(federation)
        here = {name.casefold() for name in sites.overviews}
        for name in self.studies:
            if name.casefold() in here:
                raise Failure(
                    f"{name!r} is both a trial here and a study in {self.options.table}, so it "
                    "would count twice. Remove its rows, or rename it if it is another."
                )
        self.small = sites.small
        self.left_out = roster.absent(sites.rows, sites.permit.sites) | dict(self._reasons(sites))
        if not (sites.contrasts or sites.small):
            raise nobody_left(self.left_out, "Check the plan's arms and its cohort filters.")
        own = list(sites.contrasts.values())
        if sites.needs_gauge:
            yield from federation.add_up(Gauge)
        request = derive(federation, sites.permit)
        if len(request.spreads) < len(sites.rows.terms) and sites.need_adjusting:
            raise Failure(
                f"The trials have too few people for the slopes of {len(sites.rows.terms)} terms "
                "to be released safely, and without them the small trials would draw the ratios "
                'towards 1. Use fewer covariates, or small_sites = "leave-out".'
            )
        if len(request.parts()):
            own = yield from self._add_up(sites)
        if not (own or self.pooled):
            raise Failure("The trials have too few events to compare any two arms.")
        self.pooled = [*own, *self.pooled]
        self.rows = sites.contrasts | self.rows

    def _add_up(self, sites: SiteRows) -> Steps[list[Contrasts]]:
        """The sites' trials, from the first total whose step is short."""
        for step in range(sites.permit.calls):
            request = derive(self.federation, sites.permit, step)
            total = yield from self.federation.add_up(ArmScores, step=step)
            groups = Groups(sites, request, *total) if request.groups else None
            if not (groups and groups.fell_short(derive(self.federation, sites.permit, step + 1))):
                break
        self.totals = Totals(sites, request, total)
        rows, self.removed = Sharpening(sites, request, total).rows()
        return groups.with_rows(rows) if groups else list(rows.values())

    def _reasons(self, sites: SiteRows) -> Iterator[tuple[str, str]]:
        for name, overview in self.federation.roster.overviews(
            sites.rows, sites.permit.sites
        ).items():
            if name in sites.contrasts or name in self.small:
                continue
            if np.count_nonzero(overview.analysed()) < 2:
                yield name, "it has fewer than two of the network's arms"
            elif name not in sites.answers or name in sites.small:
                yield name, Code.TOO_SMALL.meaning
            elif sites.answers[name].effects:
                yield name, "it has no finite estimate, for lack of events or of variation"
            else:
                yield name, Code.TOO_SMALL.meaning

    @property
    def _dropouts(self) -> dict[str, Counter[str]]:
        """By the sites' trial and by arm, who lack the chosen visit and count all the same."""
        if not (sites := self.sites):
            return {}
        counts = self.federation.roster.dropouts(sites.rows, [*sites.contrasts, *self.small])
        return {n: Counter(dict(zip(sites.arms, each, strict=True))) for n, each in counts.items()}

    def trials(self, order: Sequence[str]) -> dict[str, TrialArms]:
        trials, dropouts = {}, self._dropouts
        for name, row in self.rows.items():
            first, *others = arms = sorted(row.arms, key=order.index)
            if study := self.studies.get(name):
                n, sizes, events, blurred = study.n, study.arms, study.events, False
            else:
                assert self.sites
                sites, overview = self.sites, self.sites.overviews[name]
                sizes = dict(zip(row.arms, map(round, sites.people(name)), strict=True))
                sizes = {arm: size + dropouts[name][arm] for arm, size in sizes.items()}
                counted = arm_events(sites.rows, overview, sites.guarded[name])[0]
                counts = dict(zip(sites.arms, counted, strict=False))
                events = {arm: counts[arm] for arm in arms if arm in counts}
                n, blurred = sum(sizes.values()), sites.guarded[name]
            trials[name] = TrialArms(
                n=n,
                arms={arm: sizes[arm] for arm in arms},
                events=events,
                blurred=blurred,
                estimates={
                    versus(arm, first): Estimate.of(*row.pair(arm, first)) for arm in others
                },
            )
        return trials

    def fields(self, order: Sequence[str]) -> dict[str, Any]:
        """Those of a result that are about who took part."""
        trials, roster, sites = self.trials(order), self.federation.roster, self.sites
        groups = [each.arms for each in trials.values()]
        dropouts = self._dropouts
        for name in self.small if sites else ():
            assert sites
            pairs = zip(sites.arms, sites.sizes[name], strict=True)
            groups.append({arm: int(n) + dropouts[name][arm] for arm, n in pairs if n})
        own = [name for name in trials if name not in self.studies]
        n = sum(each.n for each in self.studies.values())
        if sites:
            n += roster.people(sites.rows, [*own, *self.small])
            n -= sum(int(sites.sizes[name].sum()) - trials[name].n for name in own)
            n += sum(dropouts[name].total() for name in self.small)
        return {
            "n": n,
            "trials": trials,
            "arms": {
                arm: ArmTotals(
                    trials=sum(arm in each for each in groups),
                    n=sum(each.get(arm, 0) for each in groups),
                )
                for arm in order
            },
            "small_trials": len(self.small),
            "published": list(self.studies),
            "sites_used": roster.sites_of([*own, *self.small]),
            "sites_pooled": roster.sites_of(self.small),
            "sites_left_out": dict(sorted(self.left_out.items())),
            "warnings": [*self._warnings(trials)],
        }

    def _warnings(self, trials: dict[str, TrialArms]) -> Iterator[str]:
        if published := self.options.published:
            yield from published.notes
        if sites := self.sites:
            yield from grouped(
                (name, f"The arm {arm} has too few people to be compared, and is left out, in")
                for name, row in sites.contrasts.items()
                for arm, n in zip(sites.arms, sites.sizes[name], strict=True)
                if arm not in row.arms
                if n >= (1 if sites.overviews[name].exact else SURELY_SOMEONE)
            )
        if self.totals and (request := self.totals.request).groups:
            said = "Events are few, so trials of the same arms are pooled as one for"
            yield from grouped((n, said) for e in request.groups if e.rare for n in e.trials)
            if len(request.spreads) < len(request.rows.terms):
                yield (
                    "The trials have too few people for so many covariates, so the small ones are "
                    "unadjusted. With fewer they would count for more"
                )
        counted = [each for each in trials.values() if each.events]
        events: dict[str, int] = {}
        for each in counted:
            events |= {arm: events.get(arm, 0) + count for arm, count in each.events.items()}
        rare = [arm for arm, count in events.items() if count < _FEW_EVENTS]
        if rare and len(counted) == len(trials) and not self.small:
            yield (
                "Estimates from few events are rough, as are the comparisons with an arm that has "
                f"under {_FEW_EVENTS} in all: {', '.join(rare)}"
            )
