"""Synthetic trials of any shape, and each job's folder: a plan and the sites that it reads."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
import pyreadstat

from scaling.cells import FURTHER, analyses_of

_CATEGORIES = (["no", "yes"], ["I", "II", "III"])
_MOST_OTHERS = 50_000


def covariate_types(width):
    """Of every five covariates, three are numbers and two are categories."""
    kinds = [{"type": "number"}] * 3 + [{"type": "category", "levels": c} for c in _CATEGORIES]
    return {f"x{position}": kinds[position % 5] for position in range(width)}


def people(n, width, random, shift=0.0):
    frailty, columns = random.normal(size=n), {}
    for position, (name, kind) in enumerate(covariate_types(width).items()):
        values = 0.3 * frailty + random.normal(shift * (position < 5), 1, n)
        if levels := kind.get("levels"):
            codes = np.digitize(values, np.linspace(-1, 1.5, len(levels) + 1)[1:-1])
            columns[name] = pd.Categorical.from_codes(codes, levels)
        else:
            columns[name] = (np.exp(values / 2) if position % 5 == 2 else values).round(3)
    return pd.DataFrame(columns)


def study(n, width, random, confounding=0.0):
    """People with a continuous, a binary and a survival outcome."""
    rows = people(n, width, random, random.normal(0, 0.15))
    hidden = random.normal(size=n)
    arm = random.logistic(size=n) < confounding * (rows.x0 + hidden)
    effect = random.normal(0.3, 0.1) + 0.5 * rows.x0.clip(lower=0) - 0.4 * (rows.x3 == "yes")
    signal = 0.5 * rows.x0 + np.sin(rows.x1) + 0.3 * (rows.x4 == "III") + arm * effect
    signal += 0.3 * hidden + random.normal(0, 0.3)
    death, exit_ = random.exponential(2 * np.exp(-signal / 2)), random.uniform(0.5, 4, n)
    outcomes = {
        "arm": arm * 1,
        "y": (signal + random.normal(size=n)).round(3),
        "event": (signal + random.logistic(size=n) > 1) * 1,
        "time": np.minimum(death, exit_).round(3) + 0.001,
        "died": (death < exit_) * 1,
    }
    return pd.concat([pd.DataFrame(outcomes), rows], axis=1)


def with_more(rows, random):
    """A third arm, levels, counts, visits with dropout, and a covariate with gaps."""
    n = len(rows)
    visits = rows.y.to_numpy() * np.c_[[0.5, 0.8, 1]] + random.normal(0, 0.6, (3, n))
    visits[1:][np.logical_or.accumulate(random.random((2, n)) < 0.1)] = np.nan
    return rows.assign(
        group=np.where(rows.arm, random.integers(1, 3, n), 0),
        grade=np.digitize(rows.y, [-1, 0, 1, 2]),
        episodes=random.poisson(rows.time * np.exp(rows.y / 3)),
        x2=rows.x2.mask(random.random(n) < 0.1),
        **dict(zip(("y_first", "y_second", "y_last"), visits.round(3), strict=True)),
    )


def trial_names(shape):
    return [f"trial{number:03}" for number in range(shape.sites)]


def table(name, shape, more=False):
    """The trial, the other site or the published table that has this name."""
    random, width = np.random.default_rng([*shape, *name.encode()]), shape.covariates
    others = min(4 * shape.rows, _MOST_OTHERS)
    if name in ("target", "registry"):
        return people(others if name == "target" else _MOST_OTHERS, width, random, 0.2)
    if name in ("observational", "claims"):
        return study(others if name == "observational" else 500_000, width, random, confounding=0.5)
    if name == "published":
        errors = random.uniform(0.05, 0.2, shape.sites)
        columns = {"estimate": random.normal(0.3, np.hypot(errors, 0.1)), "se": errors}
        years = random.permutation(shape.sites) % 30 + 1990
        return pd.DataFrame({"study": trial_names(shape), **columns, "year": years})
    rows = study(shape.rows, width, random)
    return with_more(rows, random) if more else rows


def profiles(n, shape):
    """Half are at one of the trials, and half in a new setting."""
    random = np.random.default_rng(0)
    settings = [""] * shape.sites + trial_names(shape)
    return people(n, shape.covariates, random).assign(site=random.choice(settings, n))


def pooled(shape):
    trials = [table(name, shape).assign(site=name) for name in trial_names(shape)]
    return pd.concat(trials, ignore_index=True)


def matrix(rows, shape):
    """The covariates as numbers, with a column for each level but the first."""
    covariates = rows[list(covariate_types(shape.covariates))]
    return pd.get_dummies(covariates, drop_first=True).to_numpy(dtype=float)


def plan_of(job, shape):
    """A regression has three moderators, and adjusts for the other covariates."""
    covariates = covariate_types(shape.covariates)
    moderators = ["x0", "x1", "x3"]
    terms = {"moderators": moderators, "adjust": [x for x in covariates if x not in moderators]}
    analyses = {
        name: options | (terms if options["method"].endswith("-stage") else {})
        for name, options in analyses_of(job).items()
    }
    for options in analyses.values():
        if "observational" in options and shape.covariates > 5:
            options["moderators"] = moderators
    treatment = {"column": "arm", "treated": 1, "control": 0}
    if job == "network":
        treatment = {"column": "group", "arms": {"control": 0, "low": 1, "high": 2}}
        analyses["only"] |= terms
    return {
        "title": f"Synthetic trials: {job}",
        "treatment": treatment,
        "outcome": {"column": "y", "type": "continuous"},
        "covariates": covariates,
        "analyses": analyses,
    }


def site_names(job, shape):
    analyses = analyses_of(job).values()
    others = [each[key] for each in analyses for key in ("target", "observational") if key in each]
    return [] if job == "aggregate" else trial_names(shape) + others


def write_job(job, shape, folder):
    """plan.toml and sites/, whose files are links to those that all jobs of a shape share."""
    (folder / "sites").mkdir(parents=True, exist_ok=True)
    lines = (f"{key} = {_toml(value)}\n" for key, value in plan_of(job, shape).items())
    (folder / "plan.toml").write_text("".join(lines))
    write(folder / "published.csv", lambda: table("published", shape))
    for name in site_names(job, shape):
        more, link = job in FURTHER, folder / "sites" / f"{name}.csv"
        shared = folder.parent / f"{name}{'-more' * more}.csv"
        write(shared, partial(table, name, shape, more))
        if not link.exists():
            link.hardlink_to(shared)


def write(path: Path, make):
    """Write a table in the format of its suffix, unless it is there."""
    if path.exists():
        return
    frame, draft = make(), path.with_stem(".draft")
    if path.suffix == ".csv":
        options = pyarrow.csv.WriteOptions(quoting_style="none")
        pyarrow.csv.write_csv(pyarrow.table(frame), draft, options)
    elif path.suffix == ".parquet":
        frame.to_parquet(draft)
    elif path.suffix == ".xlsx":
        frame.to_excel(draft, index=False)
    else:
        text = frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))
        getattr(pyreadstat, f"write_{path.suffix[1:]}".replace("xpt", "xport"))(text, draft)
    draft.rename(path)


def _toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value)
