"""Fusion's first two rounds: how the covariates lie, and what each source finds by itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trialweave.analyses.cate.pooled_regressions import SMALLEST_ROSTER
from trialweave.analyses.federation import Federation
from trialweave.analyses.fusion.sources import Observational, Sources, Trials, unusable
from trialweave.analyses.pools import Pool, widest_pool
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Failure, Steps, ask, together
from trialweave_numerics.hierarchical.axes import pool_axis
from trialweave_numerics.hierarchical.reference import reference_of
from trialweave_numerics.hierarchical.vocabulary import vocabulary_of
from trialweave_protocol.axes import Axis
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.base import Participants
from trialweave_protocol.operations.observational import (
    MOST_HIDDEN_UNITS,
    FitObservational,
)
from trialweave_protocol.operations.surfaces import Describe, Marginals, Propose
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.fusion import Fusion
from trialweave_protocol.variables import Rows

ROOMY = 200  # people; where three or more trials include a smaller one, a masked sum holds more


def gather(options: Fusion, plan: Plan, federation: Federation) -> Steps[Sources]:
    rows, own_rows = options.rows(plan), options.observational_rows(plan)
    name = _observational_name(options, own_rows, federation)
    present, absent = federation.taking_part(rows, options.trial_sites)
    described, own = yield from together(
        ask(dict.fromkeys(present, Describe(rows=rows))), ask({name: Describe(rows=own_rows)})
    )
    for reason in own.reasons.values():
        raise unusable(name, reason)
    left_out = absent | described.reasons
    if not described.given:
        raise nobody_left(
            left_out, "Fusion needs a randomised trial beside the observational site."
        )
    participants = {trial: each.participants for trial, each in described.given.items()}
    willing = present if options.small_sites == "pool" else list(participants)
    pool = _pool(federation, rows, willing, participants)
    here, axes = _axes(described.given, rows), _axes(own.given, own_rows)
    # A number that is constant in the trials has no axis there, yet the other site's models use it.
    filled = (a if a.levels or a.quantiles else b for a, b in zip(here, axes, strict=True))
    reference = reference_of(vocabulary_of(tuple(filled)))
    trials = Trials(federation, rows, here, reference, participants, left_out, pool)

    units = min(max(trials.room // 2 - 1, 1), MOST_HIDDEN_UNITS)
    fitting = FitObservational(
        rows=own_rows,
        axes=axes,
        propensity="propensity-strata" in options.fitted,
        hidden_units=units * ("cornet" in options.fitted),
    )
    proposing = Propose(rows=rows, axes=trials.axes, runners_up=True)
    proposals, fitted = yield from together(
        ask(dict.fromkeys(participants, proposing)), ask({name: fitting})
    )
    for reason in fitted.reasons.values():
        raise unusable(name, reason)
    proposed = [list(each.effect.terms[1:]) for each in proposals.given.values()]
    site = Observational(name, own_rows, axes, own.given[name].participants, fitted.given[name])
    return Sources(options, replace(trials, proposed=proposed), site)


def _observational_name(options: Fusion, rows: Rows, federation: Federation) -> str:
    present, absent = federation.taking_part(rows, options.observational_sites)
    if len(present) > 1:
        raise Failure(
            f"{options.observational} holds several cohorts ({', '.join(present)}). Choose one "
            "with the analysis's `cohort`, or have its steward remove `trial` from site.toml."
        )
    if not present:
        raise unusable(options.observational, next(iter(absent.values()), Code.NOT_A_TRIAL.meaning))
    return present[0]


def _axes(described: Mapping[str, Marginals], rows: Rows) -> tuple[Axis, ...]:
    sizes = [each.participants.n for each in described.values()]
    return tuple(
        pool_axis([each.marginals[place] for each in described.values()], sizes, levels)
        for place, levels in enumerate(rows.levels)
    )


def _pool(
    federation: Federation, rows: Rows, present: Sequence[str], sizes: Mapping[str, Participants]
) -> Pool | None:
    """Only where it gains people or columns, since it hides each trial's own effect."""
    pool = widest_pool(federation, rows, present)
    if pool is None or len(pool.members) < 2 or pool.anchor not in sizes:
        return None
    able = [name for name in sizes if rows.digest() in federation.standings[name].anchors]
    if not set(able).issuperset(pool.members):
        return pool
    cramped = min(sizes[name].n for name in pool.members) < ROOMY
    return pool if cramped and len(pool.members) >= SMALLEST_ROSTER else None
