"""From a table of covariate profiles to the same table with effects."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from trialweave.analyses import method_module
from trialweave.analyses.results import AnalysisResult
from trialweave.analyses.risks import CHANCES, with_treatment
from trialweave_numerics.cores import usable_cores
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import InputError
from trialweave_protocol.variables import Covariate, Outcome, Range
from trialweave_protocol.wire import Floats, Integers
from trialweave_tables import Table, read_table
from trialweave_tables.coding import covariate_matrix

SITE = "site"
BASELINE = "baseline_risk"  # a profile's own chance in the control arm, if it is known
NOTE = "cate_note"  # why a profile has no effect; there only if one needs it
_PART_CELLS = 10_000_000  # profiles × covariates that a thread holds as numbers at a time
_BLOCK = 16_384  # profiles at a time, which bounds the memory of a wide basis


def predict_profiles(
    result: AnalysisResult,
    rows: CohortDefinition,
    profiles: pd.DataFrame | str | PathLike[str],
    sheet: str | None = None,
    bounded: bool = True,
) -> pd.DataFrame:
    """With `bounded`, effects stay within the outcome's range, and come with each arm's risk."""
    if not hasattr(result, "by_comparison"):
        return _predicted(result, rows, profiles, sheet, bounded)
    # A network gives each profile a row for each arm.
    frames = [
        _predicted(each, rows, profiles, sheet, bounded, comparison=key)
        for key, each in result.by_comparison().items()
    ]
    places = np.arange(len(frames) * len(frames[0])).reshape(len(frames), -1)
    return pd.concat(frames).iloc[places.T.ravel()]


def _predicted(
    result: AnalysisResult,
    rows: CohortDefinition,
    profiles: pd.DataFrame | str | PathLike[str],
    sheet: str | None,
    bounded: bool,
    **labels: str,
) -> pd.DataFrame:
    measure, bound = profile_measure(result), (bounded and bound_of(result, rows)) or np.inf
    chance = chance_of(result, rows.outcome) if bounded else None
    # A regression's effect depends on its moderators alone.
    rows = getattr(result, "profile_rows", rows)
    expected = [*rows.covariates, SITE]
    if isinstance(profiles, str | PathLike):
        table = read_table(Path(profiles), expected, sheet=sheet)
        frame = table.to_frame()
    else:
        table = read_table(profiles, expected, name="the profiles")
        frame = profiles if len(profiles) == len(table) else table.to_frame()

    names = list(dict.fromkeys([*result.trials, *result.sites_used, *result.sites_left_out]))
    settings = np.full(len(table), -1)
    # A covariate called "site", such as a tumour's, is not the name of a trial.
    if table.has(SITE) and SITE not in map(str.casefold, rows.covariates):
        cure = "Name a site of this analysis, or leave the cell blank for a new setting."
        settings = table.classify(SITE, [[name] for name in names], unlisted=cure)

    given = _baselines(table) if chance and table.has(BASELINE) else None
    control = np.full(len(table), np.nan)
    predict = method_module(result.method).predict
    treats = getattr(method_module(result.method), "treats", None)
    treat = np.zeros(len(table), dtype=bool)
    effect, se, margin = np.empty((3, len(table)))
    notes = np.full(len(table), None)

    def fill(part: Integers) -> None:
        covariates = covariate_matrix(table.take(part), rows.covariates)
        for setting, people in pd.Series(part).groupby(settings[part]).indices.items():
            for block in np.split(people, range(_BLOCK, len(people), _BLOCK)):
                chosen = covariates.T.take(block, axis=1).T  # each covariate's values stay together
                trial, places = names[setting] if setting >= 0 else None, part[block]
                effect[places], variance, multiple = predict(result, chosen, trial)
                treat[places] = treats(result, chosen) if treats else False
                se[places] = np.sqrt(variance)
                margin[places] = multiple * se[places]
                if chance and (prognosis := result.prognosis(trial)):
                    control[places] = prognosis.control(chosen, effect[places].clip(-1, 1))
                elif chance and (average := result.control_risk(trial)) is not None:
                    control[places] = average
        for row, note in _implausible(covariates, rows.covariates).items():
            effect[part[row]] = se[part[row]] = control[part[row]] = np.nan
            notes[part[row]] = note

    cores = usable_cores()
    parts = cores * (len(table) * len(rows.covariates) // (cores * _PART_CELLS) + 1)
    with threadpool_limits(1), ThreadPoolExecutor(cores) as threads:
        list(threads.map(fill, np.array_split(np.arange(len(table)), parts)))
    frame = frame.assign(**labels)
    cate, lower, upper = np.clip([effect, effect - margin, effect + margin], -bound, bound)
    frame = frame.assign(cate=cate, se=se, lower=lower, upper=upper)
    if treats:
        undecided = notes.astype(bool)
        frame["treat"] = pd.arrays.BooleanArray(treat, undecided) if undecided.any() else treat
    known = chance and (result.prognosis(None) or result.control_risk(None) is not None)
    if given is not None or known:
        own = np.full(len(table), False) if given is None else ~np.isnan(given)
        basis = np.where(own, BASELINE, "covariates" if result.prognosis(None) else "average")
        control = control if given is None else np.where(own, given, control)
        frame[f"{chance}_basis"] = np.where(np.isnan(control), "", basis)
        frame[f"{chance}_control"] = control
        frame[f"{chance}_treated"] = with_treatment(measure, control, cate)
    # Profiles may be an earlier answer, corrected, whose notes no longer hold.
    return frame.assign(**{NOTE: notes}) if NOTE in frame or notes.any() else frame


def profile_measure(result: AnalysisResult) -> str:
    """An analysis of odds ratios may predict risk differences."""
    return (getattr(result, "effect_models", None) or result).measure


def bound_of(result: AnalysisResult, rows: CohortDefinition) -> float | None:
    """The largest effect that the outcome's range allows, if it has one."""
    bounds: dict[str, float] = {rows.scale.measure: rows.scale.bound, "risk-difference": 1}
    bound = bounds.get(profile_measure(result), np.inf)
    return bound if bound < np.inf else None


def chance_of(result: AnalysisResult, outcome: Outcome | None) -> str | None:
    """What each arm has a chance of, where the effect compares two. Levels have many."""
    return None if outcome and outcome.levels else CHANCES.get(profile_measure(result))


def _baselines(table: Table) -> Floats:
    risks = covariate_matrix(table, {BASELINE: Covariate(type="number")})[:, 0]
    if len(wrong := np.flatnonzero((risks < 0) | (risks > 1))):
        raise InputError(
            f"{table.name}: {BASELINE} is {risks[wrong[0]]:.12g} in profile {wrong[0] + 1}. Give "
            "a share from 0 to 1, such as 0.25 for 25%."
        )
    return risks


def range_in_words(limits: Range) -> str:
    if limits.max is None:
        return f"{limits.min:.12g} or more"
    if limits.min is None:
        return f"{limits.max:.12g} or less"
    return f"{limits.min:.12g} to {limits.max:.12g}"


def _implausible(values: Floats, covariates: Mapping[str, Covariate]) -> dict[int, str]:
    """A message for each profile that has a value outside the plan's range."""
    notes: dict[int, str] = {}
    for column, (name, covariate) in zip(values.T, covariates.items(), strict=True):
        if limits := covariate.range:
            low = -np.inf if limits.min is None else limits.min
            high = np.inf if limits.max is None else limits.max
            complaint = f"outside the plan's range ({range_in_words(limits)})."
            for row in np.flatnonzero((column < low) | (column > high)).tolist():
                note = f"{notes.get(row, 'No estimate.')} {name} is {column[row]:.12g}"
                notes[row] = f"{note}, {complaint}"
    return notes
