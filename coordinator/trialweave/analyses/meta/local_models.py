"""The first stage: each trial's regressions, with the small trials' pool as one more trial."""

from dataclasses import dataclass, field

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.pools import Pool, masked_sum, regression_pool
from trialweave.analyses.steps import Failure, Steps, ask, together
from trialweave_numerics.regression import NotEstimable, Quadratic
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.base import Participants
from trialweave_protocol.operations.regress import Effects, Regress, Regressions, Score
from trialweave_protocol.operations.standing import Withheld
from trialweave_protocol.plan.meta import TwoStage
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

POOL = "(pool)"


@dataclass
class LocalModels:
    fits: dict[str, Regressions] = field(default_factory=dict)
    pooled: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)


def local_models(options: TwoStage, rows: Rows, federation: Federation) -> Steps[LocalModels]:
    present, absent = federation.taking_part(rows, options.trial_sites)
    robust, pool = options.variance == "robust", regression_pool(federation)
    members = [name for name in present if pool and name in pool.members]
    parts = []
    if (
        pool
        and options.small_sites == "pool"
        and rows.digest() in federation.standings[pool.anchor].anchors
    ):
        parts.append(_pooled(pool, members, rows, robust, federation))
    elif pool:
        # The plan's other regressions pool these trials, so they cannot answer this one alone.
        members = [name for name in members if name != pool.anchor]
        absent |= dict.fromkeys(members, Code.TOO_SMALL.meaning)
    alone = [name for name in present if name not in members]
    answers, *pools = yield from together(
        ask(dict.fromkeys(alone, Regress(rows=rows, robust=robust))), *parts
    )
    rest: LocalModels = pools[0] if pools else LocalModels()
    left_out = dict(sorted((absent | answers.reasons | rest.left_out).items()))
    return LocalModels(answers.given | rest.fits, rest.pooled, left_out)


def _pooled(
    pool: Pool, members: list[str], rows: Rows, robust: bool, federation: Federation
) -> Steps[LocalModels]:
    withheld = federation.standings[pool.anchor].anchors[rows.digest()]
    try:
        sums = yield from masked_sum(Score, pool, federation, rows=rows)
        return LocalModels({POOL: _solve(sums, rows, withheld, robust)}, members)
    except (Failure, NotEstimable) as error:
        return LocalModels(left_out=dict.fromkeys(members, f"its pool failed ({error})"))


def _solve(sums: Floats, rows: Rows, withheld: Withheld, robust: bool) -> Regressions:
    interactions = withheld.kept_interactions(rows)
    wide = withheld.width(rows) - 1
    narrow = wide - len(interactions)
    counts, totals, overall, moderated = np.split(
        sums, np.cumsum([3, len(interactions), Quadratic.packed_size(narrow)])
    )
    n, treated, trials = map(round, counts)

    def effects(packed: Floats, width: int, terms: tuple[str, ...]) -> Effects:
        quadratic, block = Quadratic.unpack(packed, width), slice(1 + len(terms))
        coefficients, covariance = quadratic.solve(rows.binary, robust, n - trials)
        return Effects(
            terms=terms, coefficients=coefficients[block], covariance=covariance[block, block]
        )

    return Regressions(
        participants=Participants(n=n, treated=treated),
        overall=effects(overall, narrow, ()),
        moderated=effects(moderated, wide, interactions) if interactions else None,
        means=dict(zip(interactions, (totals / n).tolist(), strict=True)),
        unadjusted_for=withheld.main,
    )
