"""A published network, with a row per arm or per contrast, as each study's contrasts."""

from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from trialweave.published.effects import (
    OF_COUNTS,
    OF_MEANS,
    OF_RATES,
    POISSON,
    Sheet,
    as_given,
    asks_for_rates,
    chosen_measure,
    form_of,
    is_poisson,
    rate_figures,
    rates_by_arm,
)
from trialweave.published.studies import require_studies
from trialweave_numerics.effect_sizes import arms_from_counts, combined_means, hedges_correction
from trialweave_numerics.networks import Contrasts, is_covariance
from trialweave_protocol.errors import InputError
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.network import Network
from trialweave_protocol.plan.published import Published, Study
from trialweave_protocol.variables import MOST_ARMS, Treatment
from trialweave_protocol.wire import Floats, Integers
from trialweave_tables.cells import fold
from trialweave_tables.column import Objects

_FORMS = (
    "A network's table has `study`, and a row per arm (`arm`, with `events` and `n`, with "
    "`events` and `exposure`, or with `mean`, `sd` and `n`) or a row per contrast (`treated`, "
    "`control`, `estimate` and `se`)"
)
_ROUNDING = 0.5  # standard errors, by which a study's contrasts may fail to add up

Refuse = Callable[[str], None]


def read_network(sheet: Sheet, options: Network, plan: Plan) -> Published:
    rows = options.rows(plan)
    reader = _Reader(sheet, plan.treatment, rows.measure if rows.treatment else options.measure)
    studies = dict(reader.studies())
    if not studies:
        raise InputError(f"{sheet.table.name}: no study has two arms to compare. Check `columns`.")
    notes = [f"{note}: {', '.join(names)}" for note, names in reader.notes.items()]
    return Published(
        measure=reader.measure,
        studies=studies,
        notes=tuple(notes),
        corrected=sum(each.has_an_empty_cell(reader.form != "rates") for each in studies.values()),
    )


class _Reader:
    def __init__(self, sheet: Sheet, treatment: Treatment | None, measure: str | None) -> None:
        self.sheet, self.treatment = sheet, treatment
        self.notes: dict[str, dict[str, None]] = {}
        by_arm = sheet.has("arm") and not sheet.columns.model_fields_set & {"treated", "control"}
        roles = ["arm"] if by_arm else ["control", "treated"]
        paired = all(map(sheet.has, roles)) and form_of(sheet, measure)
        self.form = self._arms_form(measure) if by_arm else paired
        if not (self.form and sheet.has("study")):
            columns = ", ".join(sheet.table.columns)
            raise InputError(
                f"{sheet.table.name}: {_FORMS}. Name them under `columns`. Its own are: {columns}."
            )
        self.labels = np.array([sheet.table.labels(sheet.column(role)) for role in roles])
        self.arms = self._arms(roles)
        self.given = self.form not in ("events", "non-events", "rates", "means")
        if self.given:
            effects = as_given(sheet, self.form, measure)
            self.measure, self.sizes = effects.measure, np.nan_to_num(effects.sizes)
            self.figures = np.array([effects.values, effects.variances])[:, None]
        else:
            offered = {"means": OF_MEANS, "rates": OF_RATES}.get(self.form, OF_COUNTS)
            self.measure = chosen_measure(sheet, measure, offered)
            self.figures = np.stack([self._figures(role) for role in roles], axis=1)

    def _arms_form(self, measure: str | None) -> str | None:
        forms = {"events": ["events", "n"], "means": ["mean", "sd", "n"]}
        complete = [form for form, roles in forms.items() if all(map(self.sheet.has, roles))]
        timed = self.sheet.has("events") and self.sheet.has("exposure")
        if timed and (asks_for_rates(self.sheet, measure) or not complete):
            return "rates"
        named = self.sheet.columns.model_fields_set
        return max(complete, key=lambda form: forms[form][0] in named, default=None)

    def _arms(self, roles: list[str]) -> Objects:
        """By role and row: the plan's name for a label, or its first spelling; "" if ignored."""
        sheet, arms = self.sheet, self.labels.copy()
        named = self.treatment.named if self.treatment else {}
        spellings = {fold(name): name for name in named}
        for own, role in zip(arms, roles, strict=True):
            is_name = np.array([fold(label) in {*map(fold, named)} for label in own])
            if self.treatment:
                groups = [*self.treatment.codes, self.treatment.ignore]
                places = sheet.table.classify(sheet.column(role), groups, unlisted=None)
                coded = (places >= 0) & (places < len(groups)) & ~is_name
                own[coded] = np.array([*named, ""], dtype=object)[places[coded]]
            own[:] = [spellings.setdefault(fold(label), label) for label in own]
        if len({*spellings} - {""}) > MOST_ARMS:
            raise InputError(
                f"{sheet.table.name} has more than the limit of {MOST_ARMS} arms. Check `columns`, "
                "or merge doses under `arms` in [treatment]."
            )
        return arms

    def _figures(self, role: str) -> Floats:
        """Events and size; or mean, standard deviation and size; or `rate_figures`."""
        sheet, end = self.sheet, "" if role == "arm" else f"_{role}"
        if self.form == "rates":
            return rate_figures(sheet, end)
        if self.form == "means":
            deviations = sheet.numbers(f"sd{end}")
            problem = "a standard deviation must be above 0. Correct it"
            sheet.refuse(deviations <= 0, f"sd{end}", problem)
            return np.array([sheet.numbers(f"mean{end}"), deviations, sheet.counts(f"n{end}", 2)])
        events = sheet.counts(f"events{end}", 0)
        if self.form == "events":
            sizes = sheet.counts(f"n{end}", 1)
        else:
            sizes = events + sheet.counts(f"non_events{end}", 0)
        sheet.refuse(
            events > sizes, f"events{end}", "there are more events than people. Correct it"
        )
        sheet.refuse(sizes == 0, f"events{end}", "the arm has nobody in it. Remove it")
        return np.array([events, sizes])

    def _note(self, note: str, study: str) -> None:
        self.notes.setdefault(note, {})[study] = None

    def studies(self) -> Iterator[tuple[str, Study]]:
        sheet, names = self.sheet, self.sheet.studies
        usable = ~np.isnan(self.figures).any(axis=(0, 1))
        require_studies(sheet, usable)
        unnamed = usable & (self.labels == "").any(axis=0)
        sheet.refuse(unnamed, "study", "an arm has no name. Fill it in")
        for name in filter(None, names[~usable]):
            self._note("Published rows with a blank cell are left out", name)
        spelt = {fold(name): name for name in reversed(names)}
        places = np.flatnonzero(usable)
        groups = pd.Series(places).groupby([spelt[fold(n)] for n in names[usable]], sort=False)
        for name, own in groups.indices.items():
            rows = places[own]

            def refuse(problem: str, row: int = rows[0]) -> None:
                sheet.refuse(np.arange(len(names)) == row, "study", problem)

            read = self._of_contrasts if self.given else self._of_arms
            if study := read(str(name), rows, refuse):
                yield str(name), study

    def _of_arms(self, name: str, rows: Integers, refuse: Refuse) -> Study | None:
        seen: dict[str, dict[str, Floats]] = {}
        for row in rows:
            for side, label in enumerate(map(fold, self.labels[:, row])):
                same, figures = (
                    seen.setdefault(self.arms[side, row], {}),
                    self.figures[:, side, row],
                )
                if label in same and (len(self.labels) == 1 or (same[label] != figures).any()):
                    refuse(
                        f"the arm {self.labels[side, row]!r} is listed twice. Keep one, or give "
                        "each arm its own label and merge them under `arms` in [treatment]"
                    )
                same[label] = figures
        seen.pop("", None)
        if len(seen) < 2:
            self._note("Published studies with only one of the network's arms are left out", name)
            return None
        arms, groups = list(seen), [np.array([*each.values()]).T for each in seen.values()]
        if self.form == "means":
            means, deviations, sizes = np.array([combined_means(*each) for each in groups]).T
            return _study(_of_means(arms, means, deviations, sizes, self.measure), sizes)
        events, sizes, *_ = totals = np.array([each.sum(axis=1) for each in groups]).T
        full = self.form != "rates" and (events == sizes).all()
        if (not events.any() or full) and self.measure != "risk-difference":
            self._note("Published studies with no events to compare are left out", name)
            return None
        if self.form == "rates":
            if is_poisson(self.sheet)[rows].any():
                self._note(POISSON, name)
            totals[3] = [each[3].mean() for each in groups]
            return _study(Contrasts.of_arms(arms, *rates_by_arm(totals)), totals[2], events)
        trial = Contrasts.of_arms(arms, *arms_from_counts(events, sizes, self.measure))
        return _study(trial, sizes, events)

    def _of_contrasts(self, name: str, rows: Integers, refuse: Refuse) -> Study | None:
        labels = [frozenset(map(fold, self.labels[:, row])) for row in rows]
        if len({*labels}) < len(rows) or min(map(len, labels)) < 2:
            refuse("a contrast is listed twice, or sets an arm against itself. Correct it")
        rows = rows[(self.arms[:, rows] != "").all(axis=0)]
        arms = list(dict.fromkeys(self.arms[:, rows].T.ravel()))
        if len(arms) < len({*map(fold, self.labels[:, rows].ravel().tolist())}):
            refuse("the plan merges two of its arms, which needs a row per arm. Keep them apart")
        if len(arms) < 2:
            self._note("Published studies with only one of the network's arms are left out", name)
            return None
        values, variances = np.zeros((2, len(arms), len(arms)))
        controls, treated = ([arms.index(arm) for arm in side] for side in self.arms[:, rows])
        values[treated, controls], variances[treated, controls] = self.figures[:, 0, rows]
        values, variances = values - values.T, variances + variances.T
        if len(rows) < len(arms) * (len(arms) - 1) // 2:
            self._complete(values, variances, rows, refuse)
        covariance = (variances[1:, :1] + variances[:1, 1:] - variances[1:, 1:]) / 2
        if not is_covariance(covariance, len(arms) - 1):
            refuse(
                "its contrasts' standard errors cannot come from one trial, since no two may add "
                "up to less than the third. Correct them, or give a row per arm"
            )
        trial = Contrasts(tuple(arms), _reconciled(values, covariance), covariance)
        for a, b in combinations(range(len(arms)), 2):
            gap = trial.pair(arms[a], arms[b])[0] - values[a, b]
            if abs(gap) > _ROUNDING * variances[a, b] ** 0.5:
                refuse("its contrasts do not add up. Check each one's sign, and its arms' order")
        # Contrasts count people twice. Where every pair is given, each arm is in all but one.
        whole = len(rows) == len(arms) * (len(arms) - 1) // 2
        return _study(
            trial, np.zeros(len(arms)), n=self.sizes[rows].sum() / (len(arms) - 1) * whole
        )

    def _complete(self, values: Floats, variances: Floats, rows: Integers, refuse: Refuse) -> None:
        """Fills in the pairs that contrasts with one control leave out."""
        sheet = self.sheet
        errors = sheet.numbers("se_control")[rows] if sheet.has("se_control") else np.zeros(0)
        errors = np.unique(errors[~np.isnan(errors)])
        if not variances[0, 1:].all() or len(rows) >= len(values) or len(errors) != 1:
            refuse(
                "its contrasts share people, and the table does not say how many. Give a row for "
                "every pair of its arms, or a row per arm, or set all against one control and give "
                "that arm's standard error as `se_control`"
            )
        values[1:, 1:] = values[1:, :1] + values[:1, 1:]
        variances[1:, 1:] = variances[1:, :1] + variances[:1, 1:] - 2 * errors[0] ** 2
        np.fill_diagonal(variances, 0)


def _reconciled(pairs: Floats, covariance: Floats) -> Floats:
    """The contrasts with the first arm that best fit those of all pairs, which are rounded."""
    if len(pairs) == 2:
        return pairs[1:, 0]
    precision = np.linalg.inv(covariance)
    weights = np.column_stack([precision.sum(axis=1), -precision])
    return np.asarray(covariance @ (weights * pairs[1:]).sum(axis=1))


def _of_means(
    arms: list[str], means: Floats, deviations: Floats, sizes: Floats, measure: str
) -> Contrasts:
    if measure == "mean-difference":
        return Contrasts.of_arms(arms, means, np.square(deviations) / sizes)
    # One deviation for all arms, so that the contrasts add up. Its error is shared by them.
    df = sizes.sum() - len(sizes)
    scale = hedges_correction(df) / np.sqrt((sizes - 1) @ np.square(deviations) / df)
    plain = Contrasts.of_arms(arms, means * scale, 1 / sizes)
    shared = np.outer(plain.values, plain.values) / (2 * sizes.sum())
    return Contrasts(plain.arms, plain.values, plain.covariance + shared)


def _study(trial: Contrasts, sizes: Floats, events: Floats | None = None, n: float = 0) -> Study:
    return Study(
        n=round(n or sizes.sum()),
        estimates=dict(zip(trial.arms[1:], trial.values.tolist(), strict=True)),
        covariance=trial.covariance.tolist(),
        arms=dict(zip(trial.arms, map(round, sizes), strict=True)),
        events={} if events is None else dict(zip(trial.arms, map(round, events), strict=True)),
    )
