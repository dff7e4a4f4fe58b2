"""A plan at one site: which people each of its answers will be about."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from trialweave_protocol.errors import Code, InputError, Refusal
from trialweave_protocol.operations import requests
from trialweave_protocol.permits import Contract
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Flags, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.context import Context
from trialweave_site.release.ledger import Book
from trialweave_site.release.overlaps import NO_ARM, Overlaps
from trialweave_site.release.policy import Policy
from trialweave_site.release.rarities import without_rarities
from trialweave_site.release.row_sets import Hashes, a_few, keep_apart, row_hashes
from trialweave_site.release.swapping import with_swaps
from trialweave_site.site import Site


@dataclass
class TrialRows:
    """One trial's cohorts, by the digest of their rows."""

    usable: dict[str, Cohort]  # before the release rules take anyone out
    absent: dict[str, Refusal]
    kept: dict[str, Flags] = field(default_factory=dict)  # over the site's whole file
    set_aside: int = 0


class Study:
    def __init__(self, site: Site, contract: Contract, policy: Policy) -> None:
        self.site, self.contract, self.policy = site, contract, policy
        self.digest = contract.digest()
        self.permits = contract.permits_of(site.name)
        self.rows = {permit.rows.digest(): permit.rows for permit in self.permits}
        self.trials = {label: self._read(label) for label in site.dataset.trials}
        self.shares_site = False
        self.memory: dict[Hashable, Any] = {}
        self.withheld: list[str] = []  # from the answer in hand, until the gate has logged them

    @property
    def calls(self) -> int:
        """The most answers that a trial may give."""
        return sum(
            permit.calls for permit in self.permits + self.contract.checks_of(self.site.name)
        )

    @property
    def set_aside(self) -> int:
        return sum(trial.set_aside for trial in self.trials.values())

    def data_hash(self) -> str:
        """Of the mapped values that the plan reads, and keyed so that it cannot be guessed at."""
        digest = hashlib.sha256(self.site.keys.derive("data"))
        for label, trial in self.trials.items():
            for rows, cohort in trial.usable.items():
                digest.update(f"{label} {rows} {cohort.randomised}".encode())
                digest.update(cohort.people.astype("<i8").tobytes())
                digest.update(self._hashes(label, rows).tobytes())
        return digest.hexdigest()

    def fix_rows(self, book: Book) -> None:
        """Settle every row set at once, against each other and against earlier plans."""
        earlier = book.earlier_rows()
        for label, trial in self.trials.items():
            membership = np.zeros((len(self.site.dataset.table), len(trial.usable)), dtype=bool)
            for column, cohort in enumerate(trial.usable.values()):
                membership[cohort.people, column] = True
            if self.policy.guarded and trial.usable:
                membership, trial.set_aside = keep_apart(
                    membership,
                    self._overlaps(label),
                    # A label that has gone may be this trial's under another name.
                    [e for e in earlier if e.trial == label or e.trial not in self.trials],
                    partial(self._hashes_under, label),
                    self.site.random("set aside", self.digest, label),
                )
            trial.kept = dict(zip(trial.usable, membership.T, strict=True))

    def store_rows(self, book: Book) -> None:
        for label, trial in self.trials.items():
            for rows, kept in trial.kept.items():
                hashes = self._hashes(label, rows)[kept[trial.usable[rows].people]]
                book.store_row_set(self.digest, label, self.rows[rows], kept, hashes)

    def load_rows(self, book: Book) -> None:
        for label, trial in self.trials.items():
            trial.kept = book.row_sets(self.digest, label, len(self.site.dataset.table))

    def cohort(self, label: str, rows: str) -> Cohort:
        """The people as they are, for the rules to look at."""
        trial = self.trials[label]
        return trial.usable[rows].take(trial.kept[rows][trial.usable[rows].people])

    def checked_cohort(self, label: str, rows: str) -> Cohort:
        """Without the swaps, which would hide copied rows from the integrity checks."""
        if refusal := self.trials[label].absent.get(rows):
            raise refusal
        return self._releasable("checked", label, rows)

    def clear_cohort(self, label: str, rows: str) -> Cohort:
        key = "clear", label, rows
        if key not in self.memory:
            self.memory[key] = self._swapped(label, self.checked_cohort(label, rows))
        cohort: Cohort = self.memory[key]
        return cohort

    def member_cohort(self, label: str, rows: str) -> Cohort:
        return self._releasable("member", label, rows)

    def anchor_cohort(self, label: str, rows: str) -> Cohort:
        """Less a secret few where its other answers would let its share of a sum be subtracted.

        Every trial offers to anchor, and few do, so this copy of the rows is not kept.
        """
        if not self.anchor_holds_back:
            return self.clear_cohort(label, rows)
        return self._swapped(label, without_rarities(self._less_a_few(label, rows), self.policy))

    def _swapped(self, label: str, cohort: Cohort) -> Cohort:
        # The same draws under every plan, so that several plans' answers cannot be averaged.
        return with_swaps(cohort, self.policy, partial(self.site.random, "swaps", label))

    def _releasable(self, role: Literal["checked", "member"], label: str, rows: str) -> Cohort:
        key = role, label, rows
        if key not in self.memory:
            cohort = self.cohort(label, rows)
            self.memory[key] = without_rarities(cohort, self.policy, hidden=role == "member")
        return self.memory[key]

    def _less_a_few(self, label: str, rows: str) -> Cohort:
        cohort, kept = self.cohort(label, rows), self.trials[label].kept
        alike = [
            kept[each] for each in kept if _population(self.rows[each]) == _population(cohort.rows)
        ]
        everywhere = np.all([kept[rows], *filter(np.any, alike)], axis=0)
        arms, k = self._arms(label), self.policy.smallest_cell
        # The same few for a family's sums over one population where that is possible. Other sums
        # may have other people or rosters, so theirs must differ or they could be subtracted.
        families = [requests()[p.operation].family for p in self.permits if p.rows == cohort.rows]
        shared = min(np.count_nonzero(everywhere & (arms == arm)) for arm in (0, 1)) >= 3 * k
        kind = next(filter(None, families), rows)
        random = self.site.random("held back", self.digest, label, kind, _population(cohort.rows))
        held_back = a_few(everywhere if shared else kept[rows], arms, k, random)
        return cohort.take(~held_back[cohort.people])

    def context(self, label: str, rows: str, cohort: Cohort) -> Context:
        # What was worked out for the clear cohort must not be reused for a masked share.
        clear = cohort is self.memory.get(("clear", label, rows))
        memory = self.memory.setdefault(("fits", label, rows, clear, len(cohort)), {})
        return Context(
            cohort,
            self.policy,
            partial(self.site.random, label, rows),
            memory,
            self.withheld,
            dataset=self.site.dataset,
            lasting_random=partial(self.site.random, "lasting", label),
        )

    @property
    def anchor_holds_back(self) -> bool:
        """Whether anything but this plan's pooled regressions of one population may leave."""
        pooled = {permit.analysis for permit in self.permits if permit.masked}
        alone = any(
            permit.analysis not in pooled or requests()[permit.operation].family is None
            for permit in self.permits
        )
        populations = {_population(permit.rows) for permit in self.permits}
        return self.policy.guarded and (self.shares_site or alone or len(populations) > 1)

    def _read(self, label: str) -> TrialRows:
        trial, dataset = TrialRows({}, {}), self.site.dataset
        read = {p.rows.digest() for p in self.permits if p.sites.includes(self.site.name)}
        is_target = any(self.rows[digest].treatment is None for digest in read)
        for digest, rows in self.rows.items():
            try:
                if digest not in read:
                    raise Refusal(Code.NOT_PERMITTED, "the analysis does not name this site")
                roles = [role.column for role in (rows.treatment, rows.outcome) if role]
                if is_target and not all(map(dataset.table.has, roles)):
                    raise Refusal(Code.NOT_A_TRIAL)
                trial.usable[digest] = dataset.cohort(rows, label)
            except Refusal as refusal:
                trial.absent[digest], trial.usable[digest] = refusal, Cohort.empty(rows)
        # An empty cohort matters only in a sum, where it differs from the others by everyone.
        summed = {permit.rows.digest() for permit in self.permits if permit.masked}
        for digest in trial.absent.keys() - summed:
            del trial.usable[digest]
        return trial

    def _overlaps(self, label: str) -> Overlaps:
        cohorts, cells = list(self.trials[label].usable.values()), []
        # Complete-case answers are exact sums, so two of one outcome give that of their difference.
        exact = {
            at: c for at, c in enumerate(cohorts) if c.rows.complete and c.rows.outcome and len(c)
        }
        for outcome in {cohort.rows.outcome for cohort in exact.values()}:
            sharing = {at: cohort for at, cohort in exact.items() if cohort.rows.outcome == outcome}
            if len(sharing) > 1:
                marked = np.zeros((2, len(self.site.dataset.table)), dtype=bool)
                for cohort in sharing.values():
                    marked[:, cohort.people] = _outcome_cells(cohort)
                cells += [(frozenset(sharing), each) for each in marked]
        populations = [_population(cohort.rows) for cohort in cohorts]
        return Overlaps(self._arms(label), populations, cells, self.policy.smallest_cell)

    def _arms(self, label: str) -> Integers:
        arms = np.full(len(self.site.dataset.table), NO_ARM)
        for cohort in self.trials[label].usable.values():
            if cohort.rows.treatment:
                arms[cohort.people] = cohort.treatment
        return arms

    def _hashes(self, label: str, rows: str) -> Hashes:
        key = "hashes", label, rows
        if key not in self.memory:
            cohort = self.trials[label].usable[rows]
            self.memory[key] = row_hashes(cohort, self.site.keys.derive("rows"))
        return self.memory[key]

    def _hashes_under(self, label: str, rows: Rows) -> Hashes | None:
        try:
            cohort = self.site.dataset.cohort(rows, label)
        except (InputError, Refusal):
            return None
        hashes = np.zeros(len(self.site.dataset.table), dtype=np.uint64)
        hashes[cohort.people] = row_hashes(cohort, self.site.keys.derive("rows"))
        return hashes


def _population(rows: Rows) -> str:
    return rows.model_dump_json(include={"cohort", "sites"})


def _outcome_cells(cohort: Cohort) -> list[Flags]:
    """Events and non-events; for a number, the people off its commonest value, such as zero."""
    if cohort.rows.binary or cohort.rows.survival:
        return [cohort.event, ~cohort.event]
    return [cohort.outcome != np.median(cohort.outcome)] * 2
