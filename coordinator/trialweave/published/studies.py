"""From a published table's rows to its studies, each with its estimates and moderators."""

import re
from unicodedata import normalize

import numpy as np
import pandas as pd

from trialweave.published.effects import POISSON, Sheet, row_effects, shared_rows
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import InputError
from trialweave_protocol.layout import OVERALL, TREATMENT, Centres, key_of
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.meta import Aggregate, MetaAnalysis, Regression, TwoStage
from trialweave_protocol.plan.published import Published, Study
from trialweave_protocol.sections import parse, suggest
from trialweave_protocol.variables import Covariate
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_tables.cells import fold
from trialweave_tables.coding import covariate_matrix
from trialweave_tables.column import Objects

# As the software of systematic reviews names the diamonds of a forest plot.
_SUMMARY = re.compile(
    r"(sub[ -]?total|total|overall|summary|combined|pooled|all (studies|trials)|[rf]e model"
    r"|(random|fixed|common)[ -]effects?)( (effect|estimate|model|result))?( ?\(.*\))?:?"
)
_COMBINED = (
    "Published rows that share a control group have their treated arms combined, so that it counts "
    "once (a `control_group` column overrides this)"
)
_DOUBTFUL = (
    "Published rows with equal control figures are taken for separate trials. If they share one "
    "control group, give them one name or one label in a `control_group` column"
)
_TWICE = (
    "If its rows are arms that share controls, give each arm's counts or means, or use method = "
    '"network". Otherwise name the column that tells them apart as `term` or `subgroup`, or give '
    "separate trials names of their own"
)


def read_studies(sheet: Sheet, options: MetaAnalysis, plan: Plan) -> Published:
    rows = options.rows(plan) if isinstance(options, Regression) else None
    effects = row_effects(sheet, rows.measure if rows else getattr(options, "measure", None))
    usable = ~np.isnan(effects.values + effects.variances)
    if not usable.any():
        raise InputError(f"{sheet.table.name}: no study has a usable effect. Check `columns`.")
    names, keys = sheet.studies, _keys(sheet, rows)
    require_studies(sheet, usable)
    lost = ", ".join(dict.fromkeys(filter(None, names[~usable])))
    notes = [f"Published rows with a blank cell, or no events to compare, are left out: {lost}"]
    notes, names, combined = notes * bool(lost), names.copy(), shared_rows(effects.shared)
    if poisson := ", ".join(dict.fromkeys(names[usable & effects.poisson])):
        notes.append(f"{POISSON}: {poisson}")
    for own in combined:
        names[own] = " + ".join(dict.fromkeys(names[own]))
        usable[own[1:]] = False
        notes.append(f"{_COMBINED}: {names[own[0]]}")
    for own in effects.shared.doubtful if effects.shared else ():
        notes += [f"{_DOUBTFUL}: {', '.join(dict.fromkeys(names[own]))}"] * int(usable[own].any())
    repeated = pd.DataFrame({"study": names, "key": keys})[usable].duplicated()
    twice = np.isin(np.arange(len(names)), repeated.index[repeated])
    sheet.refuse(twice, "study", f"it is listed twice. {_TWICE}")
    if isinstance(options, Aggregate):
        terms, at, means = _study_level(sheet, options, plan)
    else:
        terms, at, means = {}, {}, _participant_means(sheet, options, rows or CohortDefinition())
    for own in combined if isinstance(options, Aggregate) else ():
        if any(np.ptp(values[own]) > 0 for values in means.values()):
            problem = "rows that share controls differ in a moderator, so cannot be combined"
            cure = 'Keep one of them, or use method = "network"'
            sheet.refuse(names == names[own[0]], "study", f"{problem}. {cure}")
    if sheet.has("subgroup"):
        levels = [key for key in dict.fromkeys(keys) if key != TREATMENT]
        terms[sheet.column("subgroup")] = tuple(key.partition(":")[2] for key in levels)

    studies = {}
    for name in dict.fromkeys(names[usable]):
        every = np.flatnonzero(names == name)
        own, kept = every[usable[every]], usable[every]
        covariance = _covariance(sheet, every, effects.variances)[np.ix_(kept, kept)]
        if np.linalg.eigvalsh(covariance / np.sqrt(np.outer(*[np.diag(covariance)] * 2)))[0] <= 0:
            sheet.refuse(names == name, "study", "its `covariances` are impossible. Correct them")
        labels, contrasts = _contrasts(list(keys[own]), covariance, sheet.has("subgroup"))
        if rows and not rows.moderators and TREATMENT not in labels and OVERALL in labels:
            contrasts = np.vstack([contrasts, contrasts[labels.index(OVERALL)]])
            labels.append(TREATMENT)
        sizes = np.nan_to_num(effects.sizes[own])
        studies[name] = Study(
            n=int(sizes.sum() if sheet.has("subgroup") else sizes.max()),
            estimates=dict(zip(labels, (contrasts @ effects.values[own]).tolist(), strict=True)),
            covariance=(contrasts @ covariance @ contrasts.T).tolist(),
            means={t: float(v[own[0]]) for t, v in means.items() if not np.isnan(v[own[0]])},
        )
    terms = {name: own for name, own in terms.items() if own}
    return Published(
        measure=effects.measure,
        studies=studies,
        terms=terms,
        at=at,
        notes=tuple(dict.fromkeys(notes)),
        corrected=len(set(names[usable & effects.corrected])),
    )


def require_studies(sheet: Sheet, usable: Flags) -> None:
    names = sheet.studies
    sheet.refuse(usable & (names == ""), "study", "the study has no name. Fill it in")
    summing = np.array([bool(_SUMMARY.fullmatch(fold(name))) for name in names])
    cure = "Delete the row or, if it is a study, rename it"
    sheet.refuse(usable & summing, "study", f"the row seems to sum up other studies. {cure}")


def _keys(sheet: Sheet, rows: CohortDefinition | None) -> Objects:
    """What each row estimates. A subgroup goes by its interaction, the first by `treatment`."""
    table = sheet.table
    if sheet.has("subgroup"):
        column = sheet.column("subgroup")
        covariate = rows.covariates.get(column) if rows else None
        if covariate and covariate.levels:
            cure = f"Add it to the `levels` of {column} in the plan."
            positions = table.classify(column, covariate.levels, unlisted=cure)
            levels = covariate.level_names
        else:
            labels = table.labels(column)
            positions, levels = pd.factorize(pd.Series(labels).where(labels != ""))
        sheet.refuse(positions < 0, "subgroup", "the subgroup is blank. Fill it in")
        keys = [TREATMENT, *(key_of(f"{column}[{level}]") for level in levels[1:])]
        return np.array(keys, dtype=object)[positions]
    if not sheet.has("term"):
        return np.full(len(table), OVERALL, dtype=object)
    given = [label or OVERALL for label in table.labels(sheet.column("term"))]
    if rows:
        known = [OVERALL, TREATMENT, *map(key_of, rows.moderating_terms)]
        given = [key_of(label) if key_of(label) in known else label for label in given]
        for label in set(given) - set(known):
            problem = f"{label!r} is no estimate of this analysis; {suggest(label, known)}"
            sheet.refuse(np.array(given) == label, "term", problem.rstrip("."))
    return np.array(given, dtype=object)


def _covariance(sheet: Sheet, own: Integers, variances: Floats) -> Floats:
    """Of one study's rows. Where the table gives none, they are independent."""
    columns = sheet.columns.covariances
    if not columns:
        return np.diag(variances[own])
    faulty = np.isin(np.arange(len(variances)), own)
    sheet.refuse(faulty & (len(own) > len(columns)), "study", "it has more rows than `covariances`")
    given = np.column_stack([sheet.table.take(own).numbers(c) for c in columns[: len(own)]])
    given = np.nan_to_num(np.where(np.isnan(given), given.T, given))
    if not np.allclose(given, given.T, rtol=1e-3, atol=0):
        sheet.refuse(faulty, "study", "its `covariances` are not symmetric. Check their order")
    np.fill_diagonal(given, variances[own])
    return (given + given.T) / 2


def _contrasts(keys: list[str], covariance: Floats, subgroups: bool) -> tuple[list[str], Floats]:
    """Subgroups' effects give the overall one, and differences that are within the study."""
    contrasts = np.eye(len(keys))
    if not subgroups:
        return keys, contrasts
    precisions = 1 / np.diag(covariance)
    overall = precisions[None] / precisions.sum()
    if TREATMENT not in keys:
        return [OVERALL], overall
    contrasts[:, keys.index(TREATMENT)] = np.where(np.array(keys) == TREATMENT, 1, -1)
    return [OVERALL, *keys], np.vstack([overall, contrasts])


def _study_level(
    sheet: Sheet, options: Aggregate, plan: Plan
) -> tuple[dict[str, tuple[str, ...]], Centres, dict[str, Floats]]:
    """Each moderator's terms, its centre, and each term's values about that centre."""
    terms, at, means = {}, Centres(), dict[str, Floats]()
    for name in options.moderators:
        covariate = plan.covariates.get(name) or _guessed(sheet, name)
        values = covariate_matrix(sheet.table, {name: covariate})[:, 0]
        if np.isnan(values).all():
            raise InputError(f"{sheet.table.name}, column {name!r} is blank. Fill it in.")
        if not covariate.levels and covariate.center is None:
            covariate = covariate.model_copy(update={"center": float(np.nanmean(values))})
        at[name] = covariate.level_names[0] if covariate.levels else covariate.center or 0.0
        terms[name] = tuple(covariate.terms(name))
        means |= dict(zip(terms[name], covariate.expand(values).T, strict=True))
    return terms, at, means


def _guessed(sheet: Sheet, name: str) -> Covariate:
    """A moderator that is not under [covariates] is a number unless most of its cells are words."""
    labels = [label for label in sheet.table.labels(name) if label]
    if 2 * sum(any(map(str.isalpha, label)) for label in labels) <= len(labels):
        return Covariate(type="number")
    levels = sorted({label.casefold(): label for label in labels}.values())
    source = f"{sheet.table.name}, column {name!r}"
    # "open." beside "open" would silently be a level of its own.
    letters = ["".join(filter(str.isalnum, normalize("NFKC", each).casefold())) for each in levels]
    if alike := [each for each, own in zip(levels, letters, strict=True) if letters.count(own) > 1]:
        raise InputError(
            f"{source}: {' and '.join(map(repr, alike))} look like one level. Spell them alike, or "
            "list the `levels` under [covariates]."
        )
    return parse(Covariate, {"type": "category", "levels": levels}, source)


def _participant_means(
    sheet: Sheet, options: MetaAnalysis, rows: CohortDefinition
) -> dict[str, Floats]:
    """From columns named like the terms: AGE for a mean, and SEX[M] for a share."""
    table, means = sheet.table, {}
    for name in (*rows.moderators, *rows.model.averaged):
        covariate = rows.covariates[name]
        for term in filter(table.has, covariate.terms(name)):
            means[term] = table.numbers(term)
            if not covariate.levels:
                means[term] = covariate.expand(means[term])[:, 0]
            elif ((means[term] < 0) | (means[term] > 1)).any():
                raise InputError(f"{table.name}, column {term!r}: give shares from 0 to 1.")
    if isinstance(options, TwoStage):
        given = [name for name, values in options.trial_moderators.items() if values]
        means |= {name: table.numbers(name) for name in filter(table.has, given)}
    return means
