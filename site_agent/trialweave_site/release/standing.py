"""What a trial says of itself once a plan is approved."""

from collections.abc import Collection

from trialweave_protocol.errors import Code
from trialweave_protocol.operations.standing import Standing
from trialweave_protocol.roster import members_digest
from trialweave_site.checks.harmonised import harmonised
from trialweave_site.release.study import Study


def standing(study: Study, label: str, members: Collection[str]) -> Standing:
    absent = {rows: refusal.code for rows, refusal in study.absent[label].items()}
    absent |= dict.fromkeys(lonely_rows(study, members), Code.TOO_FEW_SITES)
    return Standing(
        policy=study.policy.name,
        members=members_digest(filter(study.contract.permits_of, members)),
        trials=len(study.trials),
        cohorts={r: each.overview for r, each in study.trials[label].items() if r not in absent},
        absent=dict(sorted(absent.items())),
        smallest_pool=study.site.smallest_pool,
        harmonised=harmonised(study.site.dataset, study.rows.values()),
    )


def lonely_rows(study: Study, members: Collection[str]) -> set[str]:
    """The rows that no analysis reads beside as many sites as the steward demands."""
    if (fewest := study.site.fewest_sites) == 1:
        return set()

    def sites_read(analysis: str) -> int:
        permits = study.contract.permits_in(analysis)
        return sum(any(permit.sites.includes(site) for permit in permits) for site in members)

    accompanied = {p.rows.digest() for p in study.permits if sites_read(p.analysis) >= fewest}
    return study.rows.keys() - accompanied
