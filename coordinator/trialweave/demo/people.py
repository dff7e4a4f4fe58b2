"""Made-up people, with the columns, codes and scales that a plan's analyses read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.outcomes.stand_ins import rounded
from trialweave_protocol.variables import Covariate, Outcome, Range, Selection, Value
from trialweave_protocol.wire import Floats, Integers

_FEWEST, _MOST = 400, 3000  # people in a trial
_LARGEST = 20_000
_CLUSTER = 10  # people
_LOST = 0.03


@dataclass(frozen=True)
class Design:
    read: Sequence[CohortDefinition]
    target: Mapping[str, float]  # a published table's means, which the trials must reach
    observational: bool
    cuts: Sequence[Mapping[str, Sequence[float]]] = ()  # of each analysis of subgroups


def synthetic_site(design: Design, random: Generator) -> pd.DataFrame:
    """Large enough that each analysis's filters leave a few hundred people."""
    n = int(_FEWEST * random.uniform(1, 1.5)) * (4 if design.observational else 1)
    n += min(20 * max(len(rows.terms) for rows in design.read), _MOST)
    frame = _people(design, n, random)
    kept = min(_passing(frame, rows.cohort).mean() for rows in design.read)
    return frame if kept > 0.7 else _people(design, int(min(n / max(kept, 1e-3), _LARGEST)), random)


def _people(design: Design, n: int, random: Generator) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    scores = []
    for name, covariate in {
        n: c for rows in design.read for n, c in rows.covariates.items()
    }.items():
        score = random.normal(random.normal(0, 0.15), 1, n)
        if covariate.levels:
            levels = random.integers(len(covariate.levels), size=n)
            columns[name], score = _coded(covariate.levels, levels), 2.0 * (levels % 2) - 1
        else:
            columns[name] = _measured(name, covariate, score, design)
        scores.append(score)
    first = scores[0] if scores else np.zeros(n)
    risk = sum((0.5 * each / place for place, each in enumerate(scores, 1)), np.zeros(n))

    groups = np.arange(n) // _CLUSTER
    clustered = [rows.cluster for rows in design.read if rows.cluster]
    columns |= dict.fromkeys(clustered, groups + 1)
    trials = [rows for rows in design.read if rows.treatment and rows.outcome]
    if trials and (treatment := trials[0].treatment):
        units = groups if clustered else np.arange(n)
        chance = expit(0.8 * first) if design.observational else treatment.probability or 0.5
        arm = (random.random(n)[units] < chance).astype(np.intp)
        # Analyses may compare different arms. A network has them all, in the plan's order.
        every = [rows.treatment.codes for rows in trials if rows.treatment]
        every.sort(key=len, reverse=True)
        if len(codes := tuple(dict.fromkeys(each for arms in every for each in arms))) > 2:
            arm = random.integers(len(codes), size=n)[units]
        columns[treatment.column] = _coded(codes, arm)
        for column in treatment.strata:
            columns.setdefault(column, random.integers(1, 3, n)[units])
        effect = random.normal(0.4, 0.1) + 0.25 * first
        signal = risk + (arm > 0) * effect + bool(clustered) * random.normal(0, 0.2, n)[groups]
        # A time comes first, since another analysis may take its status for a binary outcome.
        for rows in sorted(trials, key=lambda rows: not rows.kind.has_follow_up):
            assert rows.outcome
            people = _Synthetic(rows.outcome, design, signal, random)
            columns = rows.kind.stand_ins(rows.outcome, people) | columns
    for column in dict.fromkeys(column for rows in design.read for column in rows.cohort):
        filters = [rows.cohort[column] for rows in design.read if column in rows.cohort]
        if column not in columns:
            columns[column] = random.choice(np.hstack([_among(f, n, random) for f in filters]), n)
    return pd.DataFrame(columns)


@dataclass
class _Synthetic:
    """As an outcome's class takes it."""

    outcome: Outcome
    design: Design
    signal: Floats
    random: Generator

    def horizon(self, column: str) -> float:
        same = [rows for rows in self.design.read if rows.outcome and rows.outcome.column == column]
        return max(rows.model.horizon or 0 for rows in same)

    def measured(self, column: str, scores: Floats) -> Floats:
        return _measured(column, self.outcome, scores, self.design)

    def among(self, allowed: Selection | None) -> Any:
        return _among(allowed or (), len(self.signal), self.random)

    def with_losses(self, values: Any) -> Any:
        lost = self.random.random(len(values)) < _LOST
        return np.where(lost, np.nan if values.dtype.kind == "f" else None, values)


def _measured(name: str, variable: Covariate | Outcome, score: Floats, design: Design) -> Floats:
    """On the scale that the plan's centres, ranges, knots, cuts and filters suggest."""
    filters = [rows.cohort[name] for rows in design.read if name in rows.cohort]
    marks = [knot for rows in design.read for knot in rows.model.knots.get(name, ())]
    marks += [mark for each in filters if isinstance(each, Range) for mark in _bounds(each)]
    marks += [cut for each in design.cuts for cut in each.get(name, ())]
    marks += [design.target[name]] if name in design.target else []
    if isinstance(variable, Covariate):
        marks += [] if variable.center is None else [variable.center]
        limits, sd = _bounds(variable.range), variable.scale
    else:
        limits, sd = _bounds(variable.range) or list(variable.clip or ()), 1.0
    if len(limits) == 2:
        sd, marks = (limits[1] - limits[0]) / 8, marks or limits
    elif limits and not marks:
        marks = [limits[0] + (3 * sd if variable.range and variable.range.max is None else -3 * sd)]
    centre = (min(marks) + max(marks)) / 2 if marks else 0.0
    spread = 0 if marks is limits or not marks else (max(marks) - min(marks)) / 2
    values = rounded(centre + max(sd, spread) * score)
    listed = [value for each in filters if not isinstance(each, Range) for value in each]
    if exact := [value for value in listed if isinstance(value, int | float)]:
        values = np.array(exact, dtype=float)[np.argsort(np.argsort(score)) % len(exact)]
    low, high = (variable.range.min, variable.range.max) if variable.range else (None, None)
    return np.clip(values, -np.inf if low is None else low, np.inf if high is None else high)


def _bounds(allowed: Range | None) -> list[float]:
    return [each for each in (allowed.min, allowed.max) if each is not None] if allowed else []


def _coded(groups: Sequence[Sequence[Value]], which: Integers) -> Any:
    return np.array([group[0] for group in groups], dtype=object)[which]


def _among(allowed: Selection, n: int, random: Generator) -> Any:
    if not isinstance(allowed, Range):
        return _coded([[each] for each in allowed], random.integers(len(allowed), size=n))
    bounds = _bounds(allowed)
    low = bounds[0] - 10 * (allowed.min is None)
    high = bounds[-1] + 10 * (allowed.max is None)
    whole = np.round(random.uniform(low, high, n))
    return np.clip(whole, low, high).astype(object)


def _passing(frame: pd.DataFrame, cohort: Mapping[str, Selection]) -> Floats:
    passes = np.ones(len(frame))
    for column, allowed in cohort.items():
        if isinstance(allowed, Range):
            values = pd.to_numeric(frame[column], errors="coerce")
            low = -np.inf if allowed.min is None else allowed.min
            passes *= values.between(low, np.inf if allowed.max is None else allowed.max).to_numpy()
        else:
            passes *= frame[column].isin(allowed).to_numpy()
    return passes
