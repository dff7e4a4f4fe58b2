"""The first stage: each trial's regressions, with the small trials' pool as one more trial."""

from contextlib import suppress

import numpy as np

from trialweave.analyses.meta.seating import Seating
from trialweave.analyses.pools import masked_sum
from trialweave.analyses.steps import Failure, Steps, ask, together
from trialweave_numerics import small_trials
from trialweave_numerics.regression import NotEstimable
from trialweave_protocol.layout import Tally, has_differences, kept_columns
from trialweave_protocol.operations.base import Participants
from trialweave_protocol.operations.regress import Effects, Regress, Regressions, Score
from trialweave_protocol.operations.standing import Withheld
from trialweave_protocol.regression_models import Family
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats


def local_models(rows: Rows, robust: bool, seating: Seating) -> Steps[dict[str, Regressions]]:
    """By trial. Those that give none are left out of the seating."""
    requests = dict.fromkeys(seating.alone, Regress(rows=rows, robust=robust))
    answers, pool = yield from together(ask(requests), _pooled(rows, robust, seating))
    seating.leave_out(answers.reasons)
    return answers.given | pool


def _pooled(rows: Rows, robust: bool, seating: Seating) -> Steps[dict[str, Regressions]]:
    if seating.pool:
        try:
            sums = yield from masked_sum(Score, seating.pool, seating.federation, rows=rows)
            seating.require_own_members(Tally.unpack(sums, rows)[0].trials)
            return {seating.pool_name: solve_pool(sums, rows, seating.withheld, robust)}
        except (Failure, NotEstimable) as error:
            seating.lose_pool(error)
    return {}


def solve_pool(sums: Floats, rows: Rows, withheld: Withheld, robust: bool) -> Regressions:
    tally, pairs = Tally.unpack(sums, rows)
    own, linear = np.split(pairs, [small_trials.node_count(rows.family)])
    interactions = withheld.kept_interactions(rows)

    def effects(total: Floats, family: Family, terms: tuple[str, ...], robust: bool) -> Effects:
        columns, block = kept_columns(rows, withheld, bool(terms)), slice(1 + len(terms))
        values, covariance = small_trials.solve(
            total, columns, family, robust, tally.n - tally.trials
        )
        return Effects(terms=terms, coefficients=values[block], covariance=covariance[block, block])

    # Residuals of tiny trials say less about the variance than the model's own law does.
    robust = robust and (rows.family not in ("logistic", "cox") or rows.cluster is not None)
    overall, moderated, differences = effects(own, rows.family, (), robust), None, None
    with suppress(NotEstimable):
        moderated = effects(own, rows.family, interactions, robust) if interactions else None
        if has_differences(rows):
            differences = effects(linear, "linear", interactions, robust=True)
    return Regressions(
        participants=Participants(n=tally.n, treated=tally.treated),
        overall=overall,
        moderated=moderated,
        differences=differences,
        means={term: mean for term, mean in tally.means(rows).items() if term in interactions},
        unadjusted_for=withheld.main,
        clusters=tally.clusters if rows.cluster else None,
    )
