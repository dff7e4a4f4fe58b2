"""No differencing within a plan.

People of one arm who are in the same row sets form a group. Any sum or difference of answers is
about whole groups, so people are taken out of sets until every group could be shown by itself.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from trialweave_protocol.wire import Flags, Integers

Sets = frozenset[int]
NO_ARM = -1  # of people who are read only as a target


@dataclass(frozen=True)
class Overlaps:
    """Of a matrix of membership, with a row per person and a column per row set."""

    arms: Integers
    populations: Sequence[Hashable]  # per set; one population's sets differ by missing values alone
    cells: Sequence[tuple[Sets, Flags]]  # people, such as events, whom those sets' sums count
    k: int

    def merged(self, membership: Flags, random: np.random.Generator) -> Flags:
        membership = membership.copy()
        for arm in np.unique(self.arms):
            people = np.flatnonzero((self.arms == arm) & membership.any(axis=1))
            if len(people) < self.k and arm == NO_ARM:
                membership[people] = False
            elif len(people) < self.k:
                self._keep_whole_populations(people, membership)
            elif not (membership[people] == membership[people[0]]).all():
                groups = _Groups(self, people, membership, random).settled()
                membership[people] = False
                for sets, members in groups.items():
                    membership[np.ix_(members, np.array(sorted(sets)))] = True
        return membership

    def _keep_whole_populations(self, people: Integers, membership: Flags) -> None:
        """So small an arm leaves only in masked sums, whose anchor keeps populations apart."""
        for population in set(self.populations):
            block = np.ix_(
                people, np.flatnonzero([each == population for each in self.populations])
            )
            membership[block] = membership[block].all(axis=1, keepdims=True)


class _Groups:
    def __init__(
        self, overlaps: Overlaps, people: Integers, membership: Flags, random: np.random.Generator
    ) -> None:
        self._overlaps, self._random, self._k = overlaps, random, overlaps.k
        self._sizes = membership[people].sum(axis=0)
        packed = np.ascontiguousarray(np.packbits(membership[people], axis=1))
        patterns = packed.view(f"V{packed.shape[1]}").ravel()
        _, firsts, group = np.unique(patterns, return_index=True, return_inverse=True)
        self._groups = {
            frozenset(np.flatnonzero(membership[people[first]]).tolist()): people[group == index]
            for index, first in enumerate(firsts)
        }
        # An arm with too few events in all gives no answer in the clear that could be subtracted.
        self._cells = [cell for cell in overlaps.cells if cell[1][people].sum() >= self._k]

    def settled(self) -> dict[Sets, Integers]:
        """Every step takes someone out of a set, so this ends."""
        while len(self._groups) > 1:
            unsafe = [sets for sets in self._groups if not self._safe(sets, self._groups[sets])]
            if not unsafe:
                break
            self._mend(min(unsafe, key=lambda sets: len(self._groups[sets])))
        # A last group that is too small may stay only if no difference is about it.
        return {
            sets: people
            for sets, people in self._groups.items()
            if len(people) >= self._k or self._whole_populations(sets)
        }

    def _safe(self, sets: Sets, people: Integers) -> bool:
        if len(people) < self._k:
            return False
        # A group that is all of a set is no mere difference: that set's own cells are checked.
        if sets - frozenset().union(*(other for other in self._groups if other != sets)):
            return True
        counts = [marked[people].sum() for counting, marked in self._cells if counting & sets]
        return not any(0 < count < self._k for count in counts)

    def _mend(self, sets: Sets) -> None:
        people = self._groups.pop(sets)
        main = max(sorted(sets), key=self._sizes.__getitem__)
        partners = [other for other in self._groups if main in other]
        partner = max(partners, key=lambda other: (len(other & sets), -len(other)), default=None)
        if partner is not None and partner < sets:
            self._add(partner, people)
        elif partner is None or (len(people) < self._k and self._like(partner - sets, main)):
            self._add(
                max((s for s in self._groups if s < sets), key=len, default=frozenset()), people
            )
        else:
            # A subgroup gives up people at random, so that the wider analysis keeps all of its own.
            common, donors = partner & sets, self._random.permutation(self._groups[partner])
            people = np.append(people, self._groups.pop(common, people[:0]))
            taken = next(
                (
                    n
                    for n in range(len(donors))
                    if self._safe(common, np.append(people, donors[:n]))
                ),
                len(donors),
            )
            self._add(common, np.append(people, donors[:taken]))
            del self._groups[partner]
            self._add(partner, donors[taken:])

    def _like(self, others: Sets, main: int) -> bool:
        """Whether any of the other sets is of the main one's population, and no subgroup."""
        populations = self._overlaps.populations
        return any(populations[each] == populations[main] for each in others)

    def _whole_populations(self, sets: Sets) -> bool:
        populations = self._overlaps.populations
        own = {populations[each] for each in sets}
        return all(each in sets for each, population in enumerate(populations) if population in own)

    def _add(self, sets: Sets, people: Integers) -> None:
        if sets and len(people):
            self._groups[sets] = np.append(self._groups.get(sets, people[:0]), people)
