"""Trials' effects regressed on what is known of each trial as a whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trialweave.analyses.meta.pooling import PooledModel, Trials, having, pool_alone, pool_jointly
from trialweave.analyses.meta.result import MetaRegression
from trialweave.analyses.results import grouped
from trialweave.analyses.steps import Failure
from trialweave_numerics.likelihoods import independent_columns
from trialweave_protocol.layout import OVERALL, TREATMENT, key_of
from trialweave_protocol.plan.meta import Pooling


@dataclass(frozen=True)
class Regressed:
    model: PooledModel
    summary: MetaRegression
    warnings: list[str]


def meta_regress(
    trials: Trials,
    keys: Sequence[str],
    values: Mapping[str, Mapping[str, float]],
    terms: Sequence[str],
    options: Pooling,
) -> Regressed:
    """`values` has each trial's terms. The summary is of the first key."""
    trials = having(trials, *keys)
    known = {name: trials[name] for name in trials if values.get(name, {}).keys() >= set(terms)}
    design = {name: np.array([1, *(values[name][term] for term in terms)]) for name in known}
    kept = np.ones(1 + len(terms), dtype=bool)
    for key in keys:
        rows = np.array([design[name] for name in having(known, key)]).reshape(-1, len(kept))
        # Less the first row, so that a large constant such as a year does not hide the variation.
        rows[:, 1:] -= rows[:1, 1:]
        kept &= independent_columns(rows.T @ rows)
        if len(rows) <= kept.sum():
            raise Failure(
                f"Only {len(rows)} trials have {key} and every trial-level moderator, which is too "
                "few for a meta-regression. Use fewer moderators, or fill in their values."
            )
    slopes = [term for term, varies in zip(terms, kept[1:], strict=True) if varies]
    names = [TREATMENT if key == OVERALL else f"{key}:intercept" for key in keys]
    names += [key_of(t) if key == OVERALL else f"{key}:{t}" for t in slopes for key in keys]
    model = pool_jointly(known, keys, options, {t: row[kept] for t, row in design.items()}, names)

    first, before = model.estimates[names[0]], pool_alone(known, keys[0], options).tau2
    tau2 = first.tau2 or 0
    r2 = max(1 - tau2 / before, 0) if before else None
    lacking = "Left out of the meta-regression, with no value of a trial-level moderator"
    notes = [(name, lacking) for name in trials if name not in known]
    constant = "The trials do not differ in, or the other moderators determine"
    notes += [(term, constant) for term in terms if term not in slopes]
    summary = MetaRegression(trials=len(known), tau2=tau2, i2=first.i2 or 0, r2=r2)
    return Regressed(model, summary, grouped(notes))
