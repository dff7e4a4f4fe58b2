"""A plan at one site: each trial's cohorts, and what is released of their sizes."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.layout import has_pseudo_values
from trialweave_protocol.operations.base import Request
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.permits import Contract
from trialweave_protocol.policies import Policy
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.blur import Blur, EveryoneBlur
from trialweave_site.release.draws import Draws, secret_draws
from trialweave_site.release.exit import Exit
from trialweave_site.release.follow_up import judged_at_horizon, with_follow_up
from trialweave_site.release.heavy_weights import is_weighted, with_heavy_people_shifted
from trialweave_site.release.learning import expected_overview, learning_part
from trialweave_site.release.lots import Hashes, in_order_of_lots, row_hashes
from trialweave_site.release.overview import is_published, overview
from trialweave_site.site import Site


@dataclass(frozen=True)
class Population:
    cohort: Cohort
    hashes: Hashes  # sorted
    blur: Blur
    overview: Overview

    @cached_property
    def _shifted(self) -> Cohort:
        return with_heavy_people_shifted(self.cohort, self.blur)

    def cohort_for(self, request: Request[Any], policy: Policy) -> Cohort:
        return self._shifted if policy.guarded and is_weighted(request) else self.cohort

    def shed(self) -> None:
        self.cohort.shed()
        vars(self).get("_shifted", self.cohort).shed()

    def blur_for(self, request: Request[Any]) -> Blur:
        return EveryoneBlur(self.blur, self.cohort) if request.of_everyone else self.blur


def _digest(cohort: Cohort, secret: Draws) -> str:
    return hashlib.sha256(np.sort(row_hashes(cohort, secret)).tobytes()).hexdigest()


def _compared_other_arms(rows: CohortDefinition, released: Overview) -> bool:
    """Whether it has just one of two arms among several. A one-stage model can still use it."""
    among_several = bool(rows.treatment and rows.treatment.ignore) and not rows.networked
    one_arm = not rows.cohort and np.count_nonzero(released.people) == 1
    return bool(among_several and one_arm and not (rows.observational or rows.model.one_stage))


def _sharing_covariates(cohort: Cohort, others: list[Cohort]) -> Cohort:
    """Analyses that differ over missing values have the same people, where none are missing."""
    for other in others:
        if np.array_equal(other.covariates.view(np.int64), cohort.covariates.view(np.int64)):
            return replace(cohort, covariates=other.covariates)
    return cohort


class Study:
    def __init__(self, site: Site, contract: Contract, policy: Policy) -> None:
        self.site, self.contract, self.policy = site, contract, policy
        self.digest = contract.digest()
        self.permits = contract.permits_of(site.name)
        self.rows = {permit.rows.digest(): permit.rows for permit in self.permits}
        self.secret = secret_draws(site.seed)
        # By trial, and then by the digest of the rows.
        self.trials: dict[str, dict[str, Population]] = {label: {} for label in site.dataset.trials}
        self.absent: dict[str, dict[str, Refusal]] = {label: {} for label in self.trials}
        for label in self.trials:
            self._read(label)

    @cached_property
    def analyses(self) -> list[str]:
        return list(dict.fromkeys(permit.analysis for permit in self.permits))

    @cached_property
    def data_hash(self) -> str:
        return self.version_of(self.rows)

    def data_of(self, analysis: str) -> str:
        return self.version_of({p.rows.digest() for p in self.permits if p.analysis == analysis})

    def version_of(self, read: Collection[str], label: str | None = None) -> str:
        """Of all that answers on these rows rest on. The order of the file is no part of it."""
        versions = [
            (each, rows, self.trials[each][rows].overview.version)
            for each in (self.trials if label is None else [label])
            for rows in self.trials[each].keys() & read
        ]
        return self.secret.about("data", self.policy.name, sorted(versions)).name

    def shed(self) -> None:
        for populations in self.trials.values():
            for population in populations.values():
                population.shed()

    def _read(self, label: str) -> None:
        dataset, secret = self.site.dataset, self.secret.about(label)
        is_target = any(rows.treatment is None for rows in self.rows.values())
        # Analyses of the same people and variables share their arrays.
        drawn: dict[tuple[str, float | None], tuple[Cohort, Hashes]] = {}
        for digest, rows in sorted(self.rows.items(), key=lambda each: each[1].learning):
            if rows.learning:
                self._read_part(label, rows, secret)
                continue
            roles = (
                [rows.treatment.column, *rows.outcome.columns]
                if rows.treatment and rows.outcome
                else []
            )
            key = rows.model_dump_json(exclude={"moderators", "model", "sites"}), rows.model.horizon
            try:
                if is_target and not all(map(dataset.table.has, roles)):
                    raise Refusal(Code.NOT_A_TRIAL)
                if key not in drawn:
                    everyone = dataset.cohort(rows, label).randomised()
                    hashes = row_hashes(everyone, secret)
                    cohort = in_order_of_lots(everyone, hashes, secret).split()
                    cohort = _sharing_covariates(cohort, [other for other, _ in drawn.values()])
                    drawn[key] = cohort, np.sort(hashes[everyone.observed])
                self.trials[label][digest] = self._population(rows, *drawn[key], secret)
            except Refusal as refusal:
                # Its traceback would keep this method's copies of the data.
                self.absent[label][digest] = refusal.with_traceback(None)

    def _read_part(self, label: str, rows: CohortDefinition, secret: Draws) -> None:
        """Of a whole cohort that has been read. Its noise is apart from the whole's."""
        if not (whole := self.trials[label].get(rows.whole.digest())):
            refusal = self.absent[label].get(rows.whole.digest(), Refusal(Code.NOT_PERMITTED))
            self.absent[label][rows.digest()] = refusal
            return
        cohort, values = learning_part(whole.cohort, rows), hashlib.sha256(whole.hashes.tobytes())
        blur = Blur(cohort, secret.about("learning"), values.hexdigest())
        released = expected_overview(whole.overview, self.policy)
        self.trials[label][rows.digest()] = Population(cohort, whole.hashes, blur, released)

    def _population(
        self, rows: CohortDefinition, cohort: Cohort, hashes: Hashes, secret: Draws
    ) -> Population:
        cohort = replace(cohort, rows=rows, memory={})
        values = hashlib.sha256(hashes.tobytes()).hexdigest()
        blur = Blur(cohort, secret, values)
        published = self.site.published
        excluded = cohort.lost, cohort.incomplete, [f"{total:.9e}" for total in cohort.totals]
        others = [_digest(cohort.unobserved, secret)] if cohort.unobserved else []
        version = blur.fresh(
            "version", *excluded, cohort.repeats, is_published(rows, published), *others
        ).name
        exit_ = Exit(blur, self.policy)
        released, chances = overview(exit_, version, published)
        if _compared_other_arms(rows, released):
            raise Refusal(Code.ONE_ARM, Code.ONE_ARM.meaning)
        if has_pseudo_values(rows):
            released = judged_at_horizon(exit_, released)
        if rows.kind.has_follow_up and released.large:
            released = with_follow_up(exit_, released)
        everyone = replace(
            cohort.randomised(),
            chance=chances,
            shown=released.shown,
            restored=released.restored(self.policy.guarded),
            weighting=released.weighting(self.policy.guarded),
        )
        return Population(everyone.split(), hashes, blur, released)
