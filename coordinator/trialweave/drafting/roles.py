"""Guessing which column is the treatment, which the outcome, and which came before both."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from trialweave.drafting import words
from trialweave.drafting.columns import Column, Level
from trialweave_protocol.errors import InputError
from trialweave_protocol.outcomes.repeated import MOST_VISITS
from trialweave_protocol.sections import spelt, suggest
from trialweave_tables.cells import fold
from trialweave_tables.summaries import MOST_LEVELS

_MOST_ARMS = 6
_MOST_STATUSES = 3  # censored, the event and one that competes with it
_LAST_VISIT = 60  # a larger number in a name is likelier a year, which may be before the trial
_LEADING = 3  # a file may open with ids, the arm and the outcome, and then list covariates


class Guess(NamedTuple):
    column: Column
    reason: str  # empty where the user named the column
    rivals: Sequence[Column] = ()
    status: Column | None = None  # of a survival outcome


def why_unusable(column: Column) -> str | None:
    """The end of "left out because it"."""
    if not column.filled:
        return "is blank"
    numbers_rows = column.all_differ and words.ROW_NUMBER.search(column.words)
    if (words.ID.search(column.words) or numbers_rows) and not column.is_category:
        return "looks like an id"
    if not column.varies:
        return "is the same throughout each file"
    if "date" in column.kinds:
        return "holds dates"
    if "unclear" in column.kinds:
        return "has marks that may be decimal marks or thousands separators"
    if words.PLACE.search(column.words):
        return "seems to name a place or a trial (see `trial` in site.toml)"
    if not (column.is_number or column.is_category):
        mixed = column.kinds == {"number", "text"}
        return "is text in only some files" if mixed else "has too many or too few values to list"
    return None


def treatment_among(columns: Sequence[Column]) -> Guess | None:
    def clues(column: Column) -> float:
        named = 2 if words.TREATMENT.search(column.words) else 0
        hinted = bool(words.PERHAPS_TREATMENT.search(column.words))
        valued = 2 * any(words.says(words.CONTROL, level) for level in column.levels)
        others = (words.BASELINE, words.OUTCOME, words.PERHAPS_OUTCOME)
        return (named or hinted) + valued - 1.5 * any(p.search(column.words) for p in others)

    def balance(column: Column) -> float:
        sizes = [column.counts[level] for level in column.levels]
        return round(min(sizes) / sum(sizes), 1)

    usable = [each for each in columns if not why_unusable(each)]
    able = [each for each in usable if each.is_category and len(each.levels) <= _MOST_ARMS]
    ranked = sorted(able, key=lambda column: (-clues(column), -balance(column)))
    if not ranked:
        return None
    reason = "its name or values" if clues(ranked[0]) > 0 else "nothing but its even split"
    return Guess(ranked[0], reason, [each for each in ranked[1:] if clues(each) > 0])


def arms_of(column: Column) -> tuple[list[Level], list[Level], list[Level]]:
    """The treated, the controls and any others."""
    arms = [level for level in column.levels if not words.says(words.NOT_AN_ARM, level)]
    arms = arms if len(arms) > 1 else column.levels
    plain = [arm for arm in arms if words.says(words.CONTROL, arm) or words.says(words.NO, arm)]
    # Of "usual care" and "usual care + leaflet", the first is the control.
    control = [
        arm for arm in plain if not any(other != arm and other[0] in arm[0] for other in plain)
    ] or arms[:1]
    treated = [arm for arm in arms if arm not in plain + control]
    treated = treated or [arm for arm in arms if arm not in control] or [control.pop()]
    return treated, control, [level for level in column.levels if level not in treated + control]


def outcome_among(columns: Sequence[Column], treatment: Column) -> Guess | None:
    others = [each for each in columns if each is not treatment and not why_unusable(each)]
    if survival := _survival(others):
        return survival

    def clues(column: Column) -> int:
        named = 2 * (bool(words.OUTCOME.search(column.words)) or _is_late_count_or_scale(column))
        hinted = bool(words.PERHAPS_OUTCOME.search(column.words))
        return (named or hinted) or -bool(words.BASELINE.search(column.words))

    able = [
        each
        for each in others
        if each.is_number or len(each.levels) == 2 or (each.is_score and clues(each) > 1)
    ]
    if not able:
        return None
    position = columns.index(treatment)
    later = [each for each in able if columns.index(each) > position]
    # Files run from baseline to outcomes, and a treatment near the start does not divide them.
    order = later if 3 * position >= len(columns) else later[::-1]
    order += [each for each in able[::-1] if each not in order]
    ranked = sorted(
        order,
        key=lambda c: (-clues(c), -len(c.filled.keys() & treatment.filled.keys()), not c.is_number),
    )
    reason = "its name" if clues(ranked[0]) > 0 else "nothing but its place in the file"
    return Guess(ranked[0], reason, [c for c in ranked[1:] if clues(c) >= min(clues(ranked[0]), 1)])


def is_count(column: Column) -> bool:
    return bool(
        words.COUNT.search(column.words)
        and column.kinds == {"number"}
        and min(each.least for each in column.filled.values()) == 0
    )


def _is_late_count_or_scale(column: Column) -> bool:
    named = is_count(column) or words.SCALE.search(column.words)
    return bool(named and not words.BASELINE.search(column.words))


def exposure_of(outcome: Guess, columns: Sequence[Column]) -> Column | None:
    """The time at risk of a count."""
    times = [
        each
        for pattern in (words.EXPOSURE, words.TIME)
        for each in columns
        if each is not outcome.column and each.kinds == {"number"} and pattern.search(each.words)
        if not words.AGE_OR_SEX.search(each.words)
        if pattern is words.EXPOSURE or not words.BASELINE.search(each.words)
        if min(summary.least for summary in each.filled.values()) > 0
    ]
    return times[0] if times and is_count(outcome.column) and not outcome.status else None


def _survival(columns: Sequence[Column]) -> Guess | None:
    times = [
        each
        for each in columns
        if each.is_number
        and words.TIME.search(each.words)
        and not words.BASELINE.search(each.words)
        and all(summary.least >= 0 for summary in each.files.values())
    ]
    statuses = [
        each
        for each in columns
        if each.is_category
        and not words.BASELINE.search(each.words)
        and (
            words.CENSORED.search(each.words)
            or (
                len(each.levels) <= _MOST_STATUSES
                and (words.STATUS.search(each.words) or any(_marks(each, time) for time in times))
            )
        )
    ]
    if not (times and statuses) or any(each.words == "outcome" for each in columns):
        return None
    paired = [(time, status) for time in times for status in statuses if _marks(status, time)]
    time, status = paired[-1] if paired else (times[-1], statuses[-1])
    rivals = [each for each in times if each is not time]
    return Guess(time, "the names of the time and the status", rivals, status)


def _marks(status: Column, time: Column) -> bool:
    """Whether they are named as a pair, like SURVIND and surv, or os_stat and os_months."""
    stem = words.TIME_ENDING.sub("", time.words.replace(" ", ""))
    name = status.words.replace(" ", "")
    return bool(stem and words.STATUS_ENDING.sub("", name) == stem)


def events_of(column: Column) -> tuple[list[Level], list[Level]]:
    """The values that mark an event, and those that mark none."""
    first, rest = column.levels[:1], column.levels[1:]
    # In CDISC's CNSR, 0 is the event and any other value a reason for censoring.
    reversed_ = words.CENSORED.search(column.words) and fold(first[0][0]) != "censored"
    return (first, rest) if reversed_ else (rest, first)


def seems_baseline(column: Column, columns: Sequence[Column], roles: Sequence[Guess]) -> bool:
    """`roles` are the treatment and the outcome. Adjusting for a later variable biases both."""
    if words.OUTCOME.search(column.words) or words.PERHAPS_OUTCOME.search(column.words):
        return False
    if words.BASELINE.search(column.words):
        return True
    if _is_sibling(column, roles[1].column):
        return False
    if words.TREATMENT.search(column.words) or words.TIME.search(column.words):
        return False
    # Such as a dose, which only restates the arm.
    if _splits(column) == _splits(roles[0].column):
        return False
    treatment, outcome = (columns.index(role.column) for role in roles)
    if max(treatment, outcome) <= _LEADING:
        return True
    # Only a file that runs from baseline to outcomes tells by its order.
    ends = [end for end in (treatment, outcome) if 3 * end >= len(columns)]
    return treatment < outcome and bool(ends) and columns.index(column) < ends[0]


def _is_sibling(column: Column, outcome: Column) -> bool:
    """Whether it is named as the outcome is but for a number, as pasi90 is beside pasi75."""
    stems = [re.sub(r"\d+", "0", each.words) for each in (column, outcome)]
    return stems[0] == stems[1] and not re.search(r"\b0+$", column.words)


def visits_of(outcome: Guess, columns: Sequence[Column]) -> dict[str, Column]:
    """Measurements that are named as the outcome is but for a number, by that number."""

    def stem(column: Column) -> str:
        return re.sub(r"\d+(?=\D*$)", "#", column.words)

    if outcome.status or not outcome.column.is_number or "#" not in stem(outcome.column):
        return {}
    alike = [each for each in columns if each.is_number and stem(each) == stem(outcome.column)]
    numbered = {int(re.findall(r"\d+", each.words)[-1]): each for each in alike}
    # Visit 0 is the baseline, and x1 to x9 are no visits.
    visits = {str(n): numbered[n] for n in sorted(numbered) if n}
    usable = 1 < len(visits) <= MOST_VISITS and not words.BASELINE.search(outcome.column.words)
    usable &= max(numbered) <= _LAST_VISIT or bool(words.VISIT.search(outcome.column.words))
    return visits if usable and outcome.column in visits.values() else {}


def _splits(column: Column) -> dict[str, list[int]]:
    return {site: sorted(each.counts.values()) for site, each in column.files.items()}


def as_told(columns: Sequence[Column], name: str, role: str) -> Guess:
    """The column that the user names."""
    by_name = {column.name: column for column in columns}
    column = by_name.get(spelt(name, by_name))
    if column is None:
        raise InputError(f"No file has the {role} {name!r}; {suggest(name, by_name)}")
    if not (column.is_category or (role == "outcome" and column.is_number)):
        raise InputError(
            f"The {role} {name!r} must hold 2 to {MOST_LEVELS} values"
            f"{', or numbers' * (role == 'outcome')}. Name another column."
        )
    timed = role == "outcome" and _survival([c for c in columns if c is column or not c.is_number])
    return Guess(column, "", status=timed.status if timed else None)
