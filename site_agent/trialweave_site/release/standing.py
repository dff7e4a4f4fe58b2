"""What a trial says of itself once a plan is approved."""

from collections.abc import Collection

from trialweave_protocol.errors import Code, NotCollected
from trialweave_protocol.operations.standing import Standing
from trialweave_protocol.roster import members_digest
from trialweave_site.checks.harmonised import harmonised
from trialweave_site.release.study import Study


def standing(study: Study, label: str, members: Collection[str]) -> Standing:
    absent = {rows: refusal.code for rows, refusal in study.absent[label].items()}
    absent |= dict.fromkeys(lonely_rows(study, members), Code.TOO_FEW_SITES)
    return Standing(
        policy=study.policy.name,
        members=tuple(sorted({members_digest(study.contract, n, members) for n in study.analyses})),
        trials=len(study.trials),
        cohorts={r: each.overview for r, each in study.trials[label].items() if r not in absent},
        absent=dict(sorted(absent.items())),
        uncollected={
            rows: names
            for rows in sorted(study.rows)
            if (names := _uncollected(study, label, rows))
        },
        smallest_pool=study.site.smallest_pool,
        harmonised=harmonised(study.site.dataset, study.rows.values()),
    )


def _uncollected(study: Study, label: str, rows: str) -> tuple[str, ...]:
    if isinstance(refusal := study.absent[label].get(rows), NotCollected):
        return (refusal.variable,)
    return () if refusal else study.trials[label][rows].cohort.uncollected


def lonely_rows(study: Study, members: Collection[str]) -> set[str]:
    """The rows that no analysis reads beside as many sites as the steward demands."""
    if (fewest := study.site.fewest_sites) == 1:
        return set()

    sites = {name: len(study.contract.sites_in(name, members)) for name in study.analyses}
    accompanied = {each.rows.digest() for each in study.permits if sites[each.analysis] >= fewest}
    return study.rows.keys() - accompanied
