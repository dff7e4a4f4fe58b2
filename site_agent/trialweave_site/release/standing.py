"""Whether a trial can answer a plan's regressions alone, and whether it can anchor a pool."""

from contextlib import suppress

import numpy as np

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.layout import pooled_rows
from trialweave_protocol.messages import Trial
from trialweave_protocol.operations.regress import FAMILY
from trialweave_protocol.operations.standing import Role, Standing, Withheld
from trialweave_site.checks.harmonised import harmonised
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.context import Context
from trialweave_site.operations.products import clear_design
from trialweave_site.operations.regress import fit_models
from trialweave_site.release.cells import (
    require_cells,
    require_rows_for,
    takes_one_arm,
)
from trialweave_site.release.ledger import Book
from trialweave_site.release.policy import SMALLEST_WIDE_ROSTER, Policy
from trialweave_site.release.routes import across_plans, earlier_routes
from trialweave_site.release.study import Study
from trialweave_site.release.terms import with_splines_clamped, withheld_terms

_BY_NEED: list[Role] = ["alone", "either", "pooled"]
_SHARES_OF_A_HORIZON = (1, 0.9, 0.75, 0.5, 0.25, 0.1, 0.05, 0.01, 0)


def standing(study: Study, label: str, book: Book) -> Standing:
    trial, policy = study.trials[label], study.policy
    absent = {rows: refusal.code for rows, refusal in trial.absent.items()}
    horizons = {}
    for rows in sorted(trial.usable.keys() - absent.keys()):
        cohort, everyone = study.cohort(label, rows), trial.usable[rows]
        # In a tiny trial, "one arm only" would tell each person's arm.
        sayable = len(everyone) >= policy.smallest_cell
        if everyone.one_armed and sayable and not takes_one_arm(cohort.rows, policy):
            absent[rows] = Code.ONE_ARM
        elif (shorter := shorter_horizon(cohort, policy)) is not None:
            horizons[rows] = shorter

    summed = {permit.rows.digest() for permit in study.permits if permit.masked}
    pooled = set(pooled_rows(study.permits))
    anchors, sizes = {}, {}
    for rows in sorted(summed - absent.keys()):
        if policy.guarded or rows not in pooled:
            with suppress(Refusal):
                cohort = study.anchor_cohort(label, rows)
                anchors[rows] = _as_anchor(cohort, policy, regression=rows in pooled)
                sizes[rows] = len(cohort)

    needs = {rows: role_in(study, label, rows) for rows in sorted(pooled - absent.keys())}
    earlier_pool: tuple[Trial, ...] = ()
    for rows in sorted(pooled):
        left_clear, roster = earlier_routes(across_plans(FAMILY, study.rows[rows]), label, book)
        earlier_pool = earlier_pool or roster
        if left_clear:
            needs = {}
    largest = max((len(study.cohort(label, rows)) for rows in anchors), default=0)
    wide = any(
        anchors[rows].width(study.rows[rows]) > policy.most_columns(sizes[rows])
        for rows in pooled & anchors.keys()
    )
    return Standing(
        policy=policy.name,
        role=max(needs.values(), key=_BY_NEED.index, default="alone"),
        needs={rows: need for rows, need in needs.items() if need != "alone"},
        absent=dict(sorted(absent.items())),
        anchors=anchors,
        horizons=horizons,
        size=2 ** largest.bit_length() // 2,
        smallest_pool=max(study.site.smallest_pool, SMALLEST_WIDE_ROSTER * wide),
        earlier_pool=earlier_pool,
        harmonised=harmonised(study.site.dataset, study.rows.values()),
    )


def role_in(study: Study, label: str, rows: str) -> Role:
    """The role that one regression asks of a trial."""
    if not study.policy.guarded:
        return "alone"
    context = study.context(label, rows, study.clear_cohort(label, rows))
    try:
        require_cells(context.cohort, study.policy)
        lost = withheld_alone(context).lost_moderators(study.rows[rows])
    except Refusal:
        return "pooled"
    return "either" if study.cohort(label, rows).varying(lost) else "alone"


def withheld_alone(context: Context) -> Withheld:
    """What a regression in the clear would leave out. Raises if it would be refused."""
    if context.cohort.rows.model.one_stage:
        return context.remember(clear_design).withheld
    return context.remember(fit_models, True).withheld


def shorter_horizon(cohort: Cohort, policy: Policy) -> float | None:
    """A horizon that the trial's follow-up reaches, if a restricted mean's is beyond it.

    It is a fixed share of the plan's, with k people followed that far, so it is nobody's time.
    """
    horizon, k = cohort.rows.model.horizon, policy.smallest_cell
    if horizon is None or cohort.rows.family != "linear" or np.sum(~cohort.event) < 2 * k:
        return None
    reached = np.sort(cohort.outcome)[-k]
    share = next(share for share in _SHARES_OF_A_HORIZON if share * horizon <= reached)
    return None if share == 1 else share * horizon


def _as_anchor(cohort: Cohort, policy: Policy, regression: bool) -> Withheld:
    require_cells(cohort, policy)
    if not regression:
        return Withheld()
    withheld = withheld_terms(with_splines_clamped(cohort, policy), policy, anchoring=True)
    return _narrowed(withheld, cohort, policy)


def _narrowed(withheld: Withheld, cohort: Cohort, policy: Policy) -> Withheld:
    """Less the last moderators' interactions, and then the last terms, until its people suffice."""
    rows = cohort.rows
    sacrifices = [("interactions", name) for name in reversed(rows.moderators)]
    for kind, name in sacrifices + [("main", name) for name in reversed(rows.covariates)]:
        with suppress(Refusal):
            require_rows_for(withheld.width(rows), cohort, policy)
            return withheld
        gone = {*getattr(withheld, kind), *rows.terms_of([name])}
        withheld = withheld.model_copy(update={kind: tuple(t for t in rows.terms if t in gone)})
    return withheld
