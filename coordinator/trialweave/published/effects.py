"""An effect and its variance for each row of a published table."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from trialweave.published.shared_controls import Sharing, sharing
from trialweave_numerics.effect_sizes import (
    arms_from_rates,
    combined_means,
    from_counts,
    from_means,
)
from trialweave_protocol.errors import InputError
from trialweave_protocol.plan.meta import MetaAnalysis
from trialweave_protocol.plan.published import FORMS, FORMS_IN_WORDS, Columns
from trialweave_protocol.sections import suggest
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_tables import Table, read_table
from trialweave_tables.coding import selected
from trialweave_tables.column import Objects

_NORMAL_95 = 1.959963984540054
OF_COUNTS = ("log-odds-ratio", "log-risk-ratio", "risk-difference")
OF_RATES = ("log-rate-ratio",)
POISSON = (
    "Published events are taken as Poisson, so their intervals are too narrow if some people have "
    "many. Give each study's own estimate, or its `overdispersion` and sizes, for"
)
OF_MEANS = ("mean-difference", "standardised-mean-difference")
# The names that netmeta's users have in their files.
_NETMETA = {"study": "studlab", "treated": "treat1", "control": "treat2"}
_NETMETA |= {"estimate": "TE", "se": "seTE"}
_UNNAMED = "effect"
_ROUNDING = 0.02  # of an interval's width
_RATIOS = (
    "the limits are those of a ratio, and `estimate` is for its logarithm. Under `columns`, name "
    "this column as `ratio`"
)
# A count has no decimals, so this is a thousand and more whatever the file's decimal mark.
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Sheet:
    """A table whose columns go by their roles."""

    table: Table
    columns: Columns

    @classmethod
    def read(cls, source: Path | pd.DataFrame, options: MetaAnalysis, alone: bool) -> Self:
        """The `cohort` of an analysis that has its table `alone` is of the table's rows."""
        roles = {role: given for role, given in options.columns if isinstance(given, str)}
        expected = [*(roles.values() or type(options.columns).model_fields), *options.moderators]
        if options.method == "network":
            expected += [] if roles else _NETMETA.values()
        name = None if isinstance(source, Path) else "the table"
        table = read_table(source, expected, name=name, sheet=options.sheet)
        for column in [*roles.values(), *options.columns.covariances]:
            table.require(column)
        if alone:
            table = table.take(selected(table, options.cohort))
        if not len(table):
            raise InputError(f"{table.name} has no studies. Add rows, or widen the `cohort`.")
        sheet = cls(table, options.columns)
        if options.method == "network":
            usual = {r: c for r, c in _NETMETA.items() if table.has(c) and not sheet.has(r)}
            return cls(table, options.columns.model_copy(update=usual))
        return sheet

    def column(self, role: str) -> str:
        return getattr(self.columns, role) or role

    def has(self, role: str) -> bool:
        # A column that the plan gives one role cannot take another by its name alone.
        taken = {given for _, given in self.columns if isinstance(given, str)}
        return bool(getattr(self.columns, role)) or (self.table.has(role) and role not in taken)

    def numbers(self, role: str) -> Floats:
        table, column = self.table, self.column(role)
        if role.partition("_")[0] in ("n", "events", "non"):
            grouped = filter(_THOUSANDS.fullmatch, table.labels(column))
            table = table.recode(column, {text: int(text.replace(",", "")) for text in grouped})
        return table.numbers(column)

    def counts(self, role: str, least: int) -> Floats:
        counts = self.numbers(role)
        wrong = (counts < least) | (counts % 1 > 0)
        self.refuse(wrong, role, f"a count must be a whole number, {least} or more. Correct it")
        return counts

    def by_arm(self, role: str) -> Floats:
        return np.array([self.numbers(f"{role}_{arm}") for arm in ("treated", "control")])

    @property
    def studies(self) -> Objects:
        if not self.has("study"):
            return np.array([f"Study {row + 1}" for row in range(len(self.table))], dtype=object)
        return self.table.labels(self.column("study"))

    def refuse(self, faulty: Flags, role: str, problem: str) -> None:
        """`faulty` has a row per arm where `role` is by arm."""
        if faulty.any():
            *arm, row = np.argwhere(faulty)[0]
            column = self.column(f"{role}_{('treated', 'control')[arm[0]]}" if arm else role)
            place = f"study {self.studies[row]!r}" if self.studies[row] else f"data row {row + 1}"
            raise InputError(f"{self.table.name}, column {column!r}, {place}: {problem}.")


class RowEffects(NamedTuple):
    """NaN where a row gives none."""

    measure: str
    values: Floats
    variances: Floats
    sizes: Floats
    corrected: Flags | bool = False  # for an empty cell
    shared: Sharing | None = None  # rows with one control group all have their combined effect
    poisson: Flags | bool = False  # whether a rate's variance had to leave out overdispersion


def asks_for_rates(sheet: Sheet, measure: str | None) -> bool:
    """Beside sizes, a time at risk may be there only to describe a trial of a binary outcome."""
    named = any(role.startswith("exposure") for role in sheet.columns.model_fields_set)
    return measure in OF_RATES or (measure is None and named)


def form_of(sheet: Sheet, measure: str | None = None) -> str | None:
    """Where the table has several, one that the plan names."""
    complete = [form for form, roles in FORMS.items() if all(map(sheet.has, roles))]
    if "events" in complete and not asks_for_rates(sheet, measure):
        complete = [form for form in complete if form != "rates"]
    named = [form for form in complete if any(getattr(sheet.columns, r) for r in FORMS[form])]
    return next(iter(named + complete), None)


def row_effects(sheet: Sheet, measure: str | None) -> RowEffects:
    if not (form := form_of(sheet, measure)):
        raise InputError(
            f"{sheet.table.name} has no effects that the plan names. Under `columns`, give "
            f"{FORMS_IN_WORDS}. Its columns are: {', '.join(sheet.table.columns)}."
        )
    if form in ("events", "non-events"):
        return _of_counts(sheet, form, chosen_measure(sheet, measure, OF_COUNTS))
    if form == "rates":
        return _of_rates(sheet, chosen_measure(sheet, measure, OF_RATES))
    if form == "means":
        return _of_means(sheet, chosen_measure(sheet, measure, OF_MEANS))
    return as_given(sheet, form, measure)


def chosen_measure(sheet: Sheet, measure: str | None, offered: tuple[str, ...]) -> str:
    if measure and measure not in offered:
        raise InputError(
            f"{sheet.table.name}: its columns give no {measure}. Give each study's estimate and "
            f"se, or change `measure`; {suggest('', offered)}."
        )
    return measure or offered[0]


def _counts(sheet: Sheet, role: str, least: int) -> Floats:
    return np.array([sheet.counts(f"{role}_{arm}", least) for arm in ("treated", "control")])


def _of_counts(sheet: Sheet, form: str, measure: str) -> RowEffects:
    events = _counts(sheet, "events", 0)
    sizes = _counts(sheet, "n", 1) if form == "events" else events + _counts(sheet, "non_events", 0)
    sheet.refuse(events > sizes, "events", "there are more events than people. Correct it")
    sheet.refuse(sizes == 0, "events", "the arm has nobody in it. Remove the study")
    shared = _sharing(sheet, np.array([events[1], sizes[1]]), events[0] + sizes[0])
    for own in shared_rows(shared):
        events[0, own], sizes[0, own] = events[0, own].sum(), sizes[0, own].sum()
    values, variances = from_counts(events, sizes, measure)
    # With no event in either arm, a ratio would come from the correction alone.
    none, every = events == 0, events == sizes
    silent = none.all(axis=0) | every.all(axis=0)
    values[silent & (measure != "risk-difference")] = np.nan
    corrected = (none | every).any(axis=0)
    return RowEffects(measure, values, variances, sizes.sum(axis=0), corrected, shared)


def rate_figures(sheet: Sheet, end: str) -> Floats:
    """One arm's events, time at risk, size and overdispersion. The last two are 0 if not given."""
    exposure = sheet.numbers(f"exposure{end}")
    sheet.refuse(exposure <= 0, f"exposure{end}", "a time at risk must be above 0. Correct it")
    sizes = alphas = np.zeros(len(exposure))
    if sheet.has(f"n{end}"):
        sizes = np.nan_to_num(sheet.counts(f"n{end}", 1))
    if sheet.has("overdispersion"):
        alphas = np.nan_to_num(sheet.numbers("overdispersion"))
        sheet.refuse(alphas < 0, "overdispersion", "it must be 0 or more. Correct it")
        sheet.refuse((alphas > 0) & (sizes == 0), "overdispersion", "it needs each arm's size")
    return np.array([sheet.counts(f"events{end}", 0), exposure, sizes, alphas])


def rates_by_arm(figures: Floats) -> tuple[Floats, Floats]:
    """Log rates and their variances, which are the negative binomial's at equal follow-up."""
    events, exposures, sizes, alphas = figures
    values, variances = arms_from_rates(events, exposures)
    return values, variances + alphas / sizes.clip(1)


def _of_rates(sheet: Sheet, measure: str) -> RowEffects:
    figures = np.stack([rate_figures(sheet, end) for end in ("_treated", "_control")], axis=1)
    shared = _sharing(sheet, figures[:2, 1], figures[:2, 0].sum(axis=0))
    for own in shared_rows(shared):
        figures[:3, 0, own] = figures[:3, 0, own].sum(axis=1, keepdims=True)
    (treated, control), variances = rates_by_arm(figures)
    none = figures[0] == 0
    values = np.where(none.all(axis=0), np.nan, treated - control)
    found = measure, values, variances.sum(axis=0), figures[2].sum(axis=0)
    return RowEffects(*found, none.any(axis=0), shared, poisson=is_poisson(sheet))


def is_poisson(sheet: Sheet) -> Flags:
    """The rows that give no overdispersion."""
    if sheet.has("overdispersion"):
        return np.isnan(sheet.numbers("overdispersion"))
    return np.ones(len(sheet.table), dtype=bool)


def _of_means(sheet: Sheet, measure: str) -> RowEffects:
    sizes, deviations = _counts(sheet, "n", 2), sheet.by_arm("sd")
    sheet.refuse(deviations <= 0, "sd", "a standard deviation must be above 0. Correct it")
    figures = np.array([sheet.by_arm("mean"), deviations, sizes])
    shared = _sharing(sheet, figures[:, 1], figures[:, 0].sum(axis=0))
    for own in shared_rows(shared):
        figures[:, 0, own] = np.array(combined_means(*figures[:, 0, own]))[:, None]
    effects = from_means(figures[0], figures[1], figures[2], measure)
    return RowEffects(measure, *effects, figures[2].sum(axis=0), shared=shared)


def shared_rows(shared: Sharing | None) -> list[Integers]:
    """Each set of several rows that have one control group."""
    into = shared.into if shared else np.arange(0)
    return [np.flatnonzero(into == first) for first in np.flatnonzero(np.bincount(into) > 1)]


def _sharing(sheet: Sheet, controls: Floats, treated: Floats) -> Sharing:
    """`treated` is NaN where a row's treated arm has a blank."""
    role = next(filter(sheet.has, ["subgroup", "term"]), None)
    keys = list(sheet.table.labels(sheet.column(role))) if role else [""] * len(treated)
    controls = np.where(np.isnan(treated), np.nan, controls)
    if not sheet.has("control_group"):
        shared = sharing(list(sheet.studies), keys, controls)
    else:
        labels, firsts = sheet.table.labels(sheet.column("control_group")), dict[object, int]()
        known = ~np.isnan(controls.sum(axis=0)) & (labels != "")
        into = [
            firsts.setdefault((labels[row], key), row) if known[row] else row
            for row, key in enumerate(keys)
        ]
        shared = Sharing(np.array(into), [])
        differ = known & (controls != controls[:, into]).any(axis=0)
        cure = "Correct them, or give the row another label"
        sheet.refuse(differ, "control_group", f"its rows' control figures differ. {cure}")
    arms = pd.DataFrame({"into": shared.into, "name": sheet.studies, "treated": treated})
    twice = arms.duplicated().to_numpy()
    sheet.refuse(twice, "study", "it is listed twice. Delete the row, or name each arm's apart")
    return shared


def _are_ratios(given: Floats) -> Flags:
    """All rows, if their limits lie evenly about the estimates only once logarithms are taken."""
    known: Flags = ~np.isnan(given.sum(axis=0))
    if not known.any() or (given[:, known] <= 0).any():
        return np.zeros_like(known)

    def lopsidedness(estimates: Floats, lower: Floats, upper: Floats) -> float:
        return float(np.abs(upper + lower - 2 * estimates).sum() / (upper - lower).sum())

    plain, logged = lopsidedness(*given[:, known]), lopsidedness(*np.log(given[:, known]))
    return known if plain > 3 * logged + _ROUNDING else np.zeros_like(known)


def as_given(sheet: Sheet, form: str, measure: str | None) -> RowEffects:
    measure = measure or ("log-ratio" if form == "ratio" else _UNNAMED)
    given = np.array([sheet.numbers(role) for role in FORMS[form]])
    if form in ("se", "variance"):
        sheet.refuse(given[1] <= 0, form, "it must be above 0. Correct it, or leave it blank")
        variances = given[1] ** (2 if form == "se" else 1)
    else:
        outside = (given[1] > given[0]) | (given[0] > given[2]) | (given[1] == given[2])
        sheet.refuse(
            outside, "lower", "the limits must lie either side of the effect. Correct them"
        )
        if form == "ratio":
            if not measure.startswith("log-"):
                raise InputError(f"{sheet.table.name}: a ratio is no {measure}. Change `measure`.")
            sheet.refuse(given[1] <= 0, "lower", "a ratio must be above 0. Use `estimate` for logs")
            given = np.log(given)
        elif measure.startswith("log-") or measure == _UNNAMED:
            sheet.refuse(_are_ratios(given), "estimate", _RATIOS)
        variances = np.square((given[2] - given[1]) / (2 * _NORMAL_95))
    if sheet.has("control_group"):
        labels = pd.Series(sheet.table.labels(sheet.column("control_group")))
        apart = any(map(sheet.has, ["term", "subgroup"]))
        others = labels.duplicated() & ~(apart & (labels + sheet.studies).duplicated())
        cure = 'Give each arm\'s counts or means, keep one row, or use method = "network"'
        faulty = (others & (labels != "")).to_numpy()
        sheet.refuse(faulty, "control_group", f"estimates cannot share controls. {cure}")
    sizes = np.zeros(len(variances))
    if sheet.has("n"):
        sizes = sheet.numbers("n")
    elif sheet.has("n_treated") and sheet.has("n_control"):
        sizes = sheet.by_arm("n").sum(axis=0)
    return RowEffects(measure, given[0], variances, sizes)
