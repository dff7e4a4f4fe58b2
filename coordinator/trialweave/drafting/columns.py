"""A column across all the sample files."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from trialweave.drafting import words
from trialweave_tables.cells import Value, fold, fold_name, number_of
from trialweave_tables.summaries import MOST_LEVELS, Kind, Summary

_MOST_CODES = 5  # a number with more values than this is a measurement
_ENOUGH = 30  # rows, below which a file may lack a code or a spread by chance
_OTHER_SCALE = 7
_MOST_CODINGS = 3  # more sets of levels than this come from chance, not from habit
_MOST_NAMED = 4

Level = tuple[str, ...]  # the spellings of one value


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    files: Mapping[str, Summary]

    @cached_property
    def words(self) -> str:
        return words.words_of(self.name)

    @cached_property
    def filled(self) -> dict[str, Summary]:
        return {site: each for site, each in self.files.items() if each.kind != "blank"}

    @property
    def n(self) -> int:
        return sum(each.n for each in self.files.values())

    @property
    def kinds(self) -> set[Kind]:
        return {each.kind for each in self.filled.values()}

    @property
    def varies(self) -> bool:
        return any(each.n_distinct > 1 for each in self.files.values())

    @property
    def all_differ(self) -> bool:
        return all(each.n == each.n_distinct for each in self.files.values())

    @cached_property
    def counts(self) -> dict[Level, int]:
        """The people at each value, in order. Empty where there are too many to list."""
        if not all(each.counts for each in self.filled.values()):
            return {}
        spellings: dict[str | float, dict[str | float, str]] = {}
        counts: Counter[str | float] = Counter()
        for each in self.filled.values():
            for label, count in each.counts.items():
                counts[meaning := self._meaning(label)] += count
                spellings.setdefault(meaning, {}).setdefault(_key(label), label)
        order = sorted(spellings, key=lambda meaning: (isinstance(meaning, str), meaning))
        levels = {tuple(spellings[meaning].values()): counts[meaning] for meaning in order}
        return levels if len(levels) <= MOST_LEVELS else {}

    def _meaning(self, label: str) -> str | float:
        """F is Female only where no file has both."""
        word = words.SHORT_FOR.get(fold(label))
        both = any({word, fold(label)} <= set(map(fold, e.counts)) for e in self.files.values())
        return word if word and not both else _key(label)

    @cached_property
    def levels(self) -> list[Level]:
        """The values that are no missing code, with any that says "no" first."""
        codes = sorted(key for level in self.counts if isinstance(key := _key(level[0]), float))
        usual = [code for code in codes if code not in words.MISSING_NUMBERS]
        apart = set(codes) - set(usual) if usual and max(usual) < 7 else set()
        answers = sum(
            words.says(words.NO, level) or words.says(words.YES, level) for level in self.counts
        )
        levels = [
            level
            for level in self.counts
            if _key(level[0]) not in apart
            and not words.says(words.UNKNOWN, level)
            and not (answers > 1 and fold(level[0]) == "u")
        ]
        return sorted(levels, key=lambda level: not words.says(words.NO, level))

    @property
    def is_number(self) -> bool:
        if self.kinds == {"number"}:
            return not self.counts or len(self.levels) > _MOST_CODES
        # A small file may hold nothing but a missing code's word.
        worded = {
            label
            for each in self.files.values()
            if each.kind == "text"
            for label in each.counts or [""]
        }
        numeric = any(each.kind == "number" and not each.counts for each in self.files.values())
        return numeric and self.kinds == {"number", "text"} and worded <= set(self._stray)

    @property
    def is_score(self) -> bool:
        """As an outcome, a few numbers in order are better kept in order than cut in two."""
        return self.is_number or (self.kinds == {"number"} and len(self.levels) > 2)

    @property
    def is_category(self) -> bool:
        return not self.is_number and len(self.levels) > 1

    @property
    def _stray(self) -> list[Value]:
        # What lies far out in one file may be an ordinary value in another.
        large = [each for each in self.files.values() if each.n >= _ENOUGH]
        found: list[Value] = [
            value
            for each in self.files.values()
            for value in each.missing
            if isinstance(value, str) or not any(o.least <= value <= o.most for o in large)
        ]
        found += [
            label
            for each in self.files.values()
            if each.kind == "text"
            for label in each.counts
            if words.says(words.UNKNOWN, [label])
        ]
        return list(dict.fromkeys(found))

    @property
    def missing(self) -> list[Value]:
        if self.is_number:
            return self._stray
        return values_of(level for level in self.counts if level not in self.levels)

    def differences(self) -> list[str]:
        """How the files disagree about it."""
        notes = []
        if blank := [site for site in self.files if site not in self.filled]:
            notes.append(f"{self.name} is blank in {named(blank)}.")
        large = {site: each for site, each in self.filled.items() if each.n >= _ENOUGH}
        if self.is_number and (spreads := {s: e.spread for s, e in large.items() if e.spread}):
            low, high = (pick(spreads, key=spreads.__getitem__) for pick in (min, max))
            if (ratio := spreads[high] / spreads[low]) >= _OTHER_SCALE:
                notes.append(
                    f"{self.name} is {ratio:.0f} times as spread in {high} as in {low}. If their "
                    "units differ, convert them with `multiply` in a site.toml. If they do not, "
                    "add scales_differ = true."
                )
        elif self.is_category and self.codes_differ:
            listed = (
                f"{', '.join(level[0] for level in own)} in {named(sites)}"
                for own, sites in self._codings.items()
            )
            notes.append(
                f"The codes of {self.name} differ: {'; '.join(listed)}. Where they mean the "
                "same, list them together or `recode` them in a site.toml."
            )
        return notes

    @cached_property
    def _codings(self) -> dict[tuple[Level, ...], list[str]]:
        """The sites that have each set of levels, unless another set contains it."""
        sites: dict[tuple[Level, ...], list[str]] = {}
        for site, each in self.filled.items():
            keys = set(map(_key, each.counts))
            own = tuple(level for level in self.levels if keys & set(map(_key, level)))
            sites.setdefault(own, []).append(site)
        return {own: sites[own] for own in sites if not any(set(own) < set(o) for o in sites)}

    @property
    def codes_differ(self) -> bool:
        """Whether files seem to use other codes, and not just to lack a rare level."""
        codings = [set(own) for own in self._codings if len(own) > 1]
        apart = any(len(own & other) < 2 for own in codings for other in codings)
        return apart and len(codings) <= _MOST_CODINGS


def columns_of(samples: Mapping[str, Mapping[str, Summary]]) -> list[Column]:
    """In the order of the widest file, under the first spelling met."""
    found: dict[str, tuple[str, dict[str, Summary]]] = {}
    for site in sorted(samples, key=lambda site: -len(samples[site])):
        spellings = Counter(map(fold_name, samples[site]))
        for name, summary in samples[site].items():
            key = fold_name(name) if spellings[fold_name(name)] == 1 else name
            found.setdefault(key, (name, {}))[1][site] = summary
    return [Column(name, dict(sorted(files.items()))) for name, files in found.values()]


def values_of(levels: Iterable[Level]) -> list[Value]:
    """As a plan lists them: whole numbers bare, and anything else in quotation marks."""
    whole = re.compile(r"0|-?[1-9][0-9]{0,14}")
    return [int(label) if whole.fullmatch(label) else label for level in levels for label in level]


def named(names: Iterable[str]) -> str:
    listed = list(names)
    more = f" and {len(listed) - _MOST_NAMED} more" if listed[_MOST_NAMED + 1 :] else ""
    return ", ".join(listed[:_MOST_NAMED] if more else listed) + more


def _key(label: str) -> str | float:
    number = number_of(label, ".")
    return number if abs(number) < 2**53 else fold(label)
