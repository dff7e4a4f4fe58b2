"""Whether a trial can answer a plan's regressions alone, and whether it can anchor a pool."""

from contextlib import suppress
from typing import Literal

import numpy as np

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.messages import Trial
from trialweave_protocol.operations.regress import Score
from trialweave_protocol.operations.standing import Standing, Withheld
from trialweave_site.operations.regress import fit_models
from trialweave_site.release.cells import require_cells, require_rows_for
from trialweave_site.release.ledger import Book
from trialweave_site.release.policy import SMALLEST_WIDE_ROSTER
from trialweave_site.release.routes import across_plans, earlier_routes
from trialweave_site.release.study import Study
from trialweave_site.release.terms import withheld_terms

Role = Literal["alone", "either", "pooled"]
_BY_NEED: list[Role] = ["alone", "either", "pooled"]


def standing(study: Study, label: str, book: Book) -> Standing:
    trial, policy = study.trials[label], study.policy
    absent = {rows: refusal.code for rows, refusal in trial.absent.items()}
    for rows in trial.usable.keys() - absent.keys():
        # In a tiny trial, "one arm only" would tell each person's arm.
        cohort = study.cohort(label, rows)
        if cohort.one_armed and len(cohort) >= policy.smallest_cell:
            absent[rows] = Code.ONE_ARM

    summed = {p.rows.digest(): p.operation for p in study.permits if p.masked}
    pooled = {p.rows.digest() for p in study.permits if p.operation == Score.operation}
    anchors = {}
    for rows in sorted(summed.keys() - absent.keys()):
        if policy.guarded or summed[rows] != Score.operation:
            with suppress(Refusal):
                anchors[rows] = _as_anchor(study, label, rows, regression=rows in pooled)

    needs = [role_in(study, label, rows)[0] for rows in pooled - absent.keys()]
    role: Role = max(needs, key=_BY_NEED.index, default="alone")
    earlier_pool: tuple[Trial, ...] = ()
    for rows in sorted(pooled):
        statistic = across_plans(str(Score.family), study.rows[rows])
        left_clear, roster = earlier_routes(statistic, label, book)
        earlier_pool = earlier_pool or roster
        if left_clear:
            role = "alone"
    largest = max((len(study.cohort(label, rows)) for rows in anchors), default=0)
    wide = any(
        anchors[rows].width(study.rows[rows])
        > policy.most_columns(len(study.anchor_cohort(label, rows)))
        for rows in pooled & anchors.keys()
    )
    return Standing(
        policy=policy.name,
        role=role,
        absent=dict(sorted(absent.items())),
        anchors=anchors,
        size=2 ** largest.bit_length() // 2,
        smallest_pool=max(study.site.smallest_pool, SMALLEST_WIDE_ROSTER * wide),
        earlier_pool=earlier_pool,
    )


def role_in(study: Study, label: str, rows: str) -> tuple[Role, str]:
    """The role that one regression asks of a trial, and the reason, which stays at the site."""
    if not study.policy.guarded:
        return "alone", ""
    context = study.context(label, rows, study.clear_cohort(label, rows))
    try:
        require_cells(context.cohort, study.policy)
        models = context.remember(fit_models)
    except Refusal as refusal:
        return "pooled", refusal.detail
    spec, covariates = study.rows[rows], study.cohort(label, rows).covariates
    varies = dict(zip(spec.covariates, np.ptp(covariates, axis=0) > 0, strict=True))
    lost = [
        name
        for name in spec.moderators
        if varies[name] and not set(spec.terms_of([name])) & set(models.interactions)
    ]
    return (
        ("either", f"too few people to show the effect by {', '.join(lost)}")
        if lost
        else ("alone", "")
    )


def _as_anchor(study: Study, label: str, rows: str, regression: bool) -> Withheld:
    cohort = study.anchor_cohort(label, rows)
    require_cells(cohort, study.policy)
    if not regression:
        return Withheld()
    withheld = withheld_terms(cohort, study.policy, anchoring=True)
    require_rows_for(withheld.width(cohort.rows), cohort, study.policy)
    return withheld
