"""Trials that give no model still count in the overall effect.

A trial is refused for having few events in an arm, so leaving it out would select on outcomes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from trialweave.analyses.cate.pooled_regressions import masking_pool
from trialweave.analyses.cate.result import Result
from trialweave.analyses.federation import Federation
from trialweave.analyses.pools import masked_sum, widest_pool
from trialweave.analyses.results import Estimate, grouped
from trialweave.analyses.steps import Failure, Steps
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

_COUNTED = "Counted in the overall effect only, and given the effect in a new setting"
_UNCOUNTED = "The overall effect may be biased, since it leaves out"


class PooledAverage(NamedTuple):
    members: Sequence[str]
    sums: Floats


def pool_small_trials(
    options: Cate, rows: Rows, federation: Federation
) -> Steps[PooledAverage | None]:
    """A trial that cannot anchor may be refused. Asking before that is known saves a round."""
    if options.small_sites == "leave-out":
        return None
    present, standings = federation.taking_part(rows, options.trial_sites)[0], federation.standings
    anchors = [name for name in present if rows.digest() in standings[name].anchors]
    # A trial joins one roster for these rows, so this is the regressions' roster too.
    pool = widest_pool(federation, rows, present)
    summed = options.aggregation == "hierarchical" and masking_pool(federation, rows, present)
    if pool is None or len(anchors) == len(present) or summed:
        return None
    try:
        sums = yield from masked_sum(SumAverage, pool, federation, rows=rows)
    except Failure:
        return None
    return PooledAverage(pool.members, sums)


def with_small_trials(result: Result, pool: PooledAverage | None, federation: Federation) -> Result:
    refused = [name for name, why in result.sites_left_out.items() if why == Code.TOO_SMALL.meaning]
    members = pool.members if pool else ()
    counted = [name for name in refused if name in members]
    alone = [trial for name, trial in result.trials.items() if name not in members]
    if pool is None or not counted or not all(trial.estimates for trial in alone):
        notes = grouped((name, _UNCOUNTED) for name in refused)
        return result.but(warnings=notes + result.warnings)

    people, effect, variance = pool.sums.tolist()
    for trial in alone:
        people += trial.n
        effect += trial.n * trial.estimates["overall"].estimate
        variance += (trial.n * trial.estimates["overall"].se) ** 2
    notes = grouped((name, _COUNTED if name in counted else _UNCOUNTED) for name in refused)
    sites = federation.sites_of(counted)
    return result.but(
        n=max(round(people), result.n),
        estimates={"overall": Estimate.of(effect / people, variance / people**2)},
        sites_used=sorted({*result.sites_used, *sites}),
        sites_pooled=sorted({*result.sites_pooled, *sites}),
        sites_left_out={t: why for t, why in result.sites_left_out.items() if t not in counted},
        warnings=notes + result.warnings,
    )
