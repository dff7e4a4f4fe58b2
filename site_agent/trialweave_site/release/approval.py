"""The steward's decisions: approving a plan, and revoking it."""

from datetime import UTC, datetime

from trialweave_protocol.errors import InputError
from trialweave_protocol.permits import Contract
from trialweave_protocol.policies import tightest
from trialweave_protocol.public_times import crowding
from trialweave_site.release.exposure import PEOPLE_PER_FIGURE_UNASKED, disclosed, exposures
from trialweave_site.release.ledger import Approval, ApprovedCohort, Grant, LedgerTransaction
from trialweave_site.release.ledger_file import Ledger
from trialweave_site.release.study import Study
from trialweave_site.site import Site

TOO_DETAILED = (
    f"That is more than one figure per {PEOPLE_PER_FIGURE_UNASKED} people. Someone who knew every "
    "participant's covariates and arm could then guess their outcomes better than the manual "
    "promises."
)
DETAIL = f"{TOO_DETAILED} To agree to that, approve with --more-than-one-figure-per-five-people."


def prepare(site: Site, contract: Contract) -> Study:
    """The plan on the site's data as they are now."""
    return Study(site, contract, tightest(site.policy, contract.policy))


def approve(
    site: Site, contract: Contract, approver: str, expires: datetime, *, detailed: bool = False
) -> Study:
    """Reserve the budget of the plan's new analyses, so that no run stops halfway.

    With `detailed`, the steward has agreed to more than one figure for every five people.
    """
    study = prepare(site, contract)
    with site.ledger.transaction() as transaction:
        transaction.verify()
        if problem := obstacle(study, transaction):
            raise InputError(problem)
        detail = f"{contract.title!r}, by {approver}, until {expires:%Y-%m-%d}"
        if fine := [each for each in exposures(study, transaction) if each.detailed]:
            if not detailed:
                raise InputError(f"{fine[0]} {DETAIL}")
            detail += f", agreeing to more than one figure per {PEOPLE_PER_FIGURE_UNASKED} people"
        earlier = transaction.approvals().get(study.digest)
        if study.policy.guarded and (earlier is None or earlier.data_hash != study.data_hash):
            _remember(study, transaction)
        accounts = _accounts(site, contract, transaction)
        calls, mu_squared = reservation(site, contract, transaction)
        grants = {
            contract.terms[name]: Grant(
                data=study.data_of(name),
                account=accounts[name],
                given=study.digest,
                expires=expires,
            )
            for name in study.analyses
        }
        approval = _approval(study, transaction, approver, expires, grants)
        reserving = approval.model_copy(update={"reserved": calls, "mu_squared": mu_squared})
        transaction.store_approval(reserving, "approved", detail)
    return study


def granted(study: Study, transaction: LedgerTransaction) -> dict[str, Grant]:
    """By name, the analyses that the steward has approved in some plan, on the data as they are."""
    found: dict[str, Grant] = {}
    current = (each for each in transaction.approvals().values() if each.current)
    for approval in sorted(current, key=lambda each: each.expires):
        for name in study.analyses:
            grant = approval.grants.get(study.contract.terms[name])
            if grant and grant.data == study.data_of(name):
                found[name] = grant
    return found


def carried_over(study: Study, transaction: LedgerTransaction) -> Approval | None:
    """A plan whose every analysis is approved already, as under another title, needs no steward."""
    grants = granted(study, transaction)
    if not grants or len(grants) < len(study.analyses):
        return None
    by_terms = {study.contract.terms[name]: grant for name, grant in grants.items()}
    expires = min(grant.expires for grant in grants.values())
    approval = _approval(study, transaction, "earlier approvals", expires, by_terms)
    given = ", ".join(sorted({grant.given[:12] for grant in grants.values()}))
    transaction.store_approval(approval, "carried over", f"{approval.title!r}, from {given}")
    return approval


def _approval(
    study: Study,
    transaction: LedgerTransaction,
    approver: str,
    expires: datetime,
    grants: dict[str, Grant],
) -> Approval:
    if not transaction.knows(study.digest):
        transaction.store_contract(study.digest, study.contract)
    return Approval(
        contract=study.digest,
        title=study.contract.title,
        approver=approver,
        expires=expires,
        data_hash=study.data_hash,
        policy=study.policy.name,
        reserved=0,
        mu_squared=0.0,
        grants=grants,
    )


def _accounts(site: Site, contract: Contract, transaction: LedgerTransaction) -> dict[str, str]:
    """An analysis that a current approval has reserved for stays on that plan's account."""
    approvals = transaction.approvals()
    reserved = {
        terms: grant.account
        for approval in approvals.values()
        for terms, grant in approval.grants.items()
        if approvals[grant.account].current
    }
    names = (permit.analysis for permit in contract.permits_of(site.name))
    return {name: reserved.get(contract.terms[name], contract.digest()) for name in names}


def reservation(
    site: Site, contract: Contract, transaction: LedgerTransaction
) -> tuple[int, float]:
    """The answers and the μ² that approving this plan would set aside for a trial."""
    accounts, policy = (
        _accounts(site, contract, transaction),
        tightest(site.policy, contract.policy),
    )
    own = [p for p in contract.permits_of(site.name) if accounts[p.analysis] == contract.digest()]
    steering = len({permit.analysis for permit in own if permit.steered})
    return sum(permit.calls for permit in own), steering * policy.mu**2 if policy.guarded else 0.0


def obstacle(study: Study, transaction: LedgerTransaction) -> str | None:
    """Why the plan cannot be approved, if it cannot."""
    crowded = study.policy.guarded and crowding(study.permits)
    return crowded or over_budget(study.site, study.contract, transaction)


def over_budget(site: Site, contract: Contract, transaction: LedgerTransaction) -> str | None:
    """Why the site's budgets do not allow this plan, if they do not."""
    calls, mu_squared = reservation(site, contract, transaction)
    taken = transaction.budget_taken({contract.digest(): calls})
    if calls and site.budget is not None and taken > site.budget:
        return (
            f"This plan needs {calls} answers, which would make {taken} of the site's budget of "
            f"{site.budget}. Revoke a plan, or raise `budget` in site.toml."
        )
    mu = transaction.mu_taken(reserving={contract.digest(): mu_squared})
    if mu_squared and site.privacy_budget is not None and mu > site.privacy_budget + 1e-9:
        return (
            f"With this plan a trial's private sums could add up to μ = {mu:.2f}, above the "
            f"site's {site.privacy_budget:g}. Revoke a plan, or raise `privacy_budget` in "
            "site.toml."
        )
    return None


def _remember(study: Study, transaction: LedgerTransaction) -> None:
    for disclosure in disclosed(study):
        transaction.store_disclosure(disclosure)
    # A simulation's ledger serves one plan, so it need not recognise people in a later one.
    for label, trial in study.trials.items() if study.site.ledger.durable else ():
        for each in {p.cohort.rows.definition: p for p in trial.values()}.values():
            transaction.store_cohort(
                ApprovedCohort(study.digest, label, each.cohort.rows, each.hashes)
            )


def _declined(contract: Contract) -> Approval:
    """A plan that only waits is turned down as an approval that never held."""
    return Approval(
        contract=contract.digest(),
        title=contract.title,
        approver="nobody",
        expires=datetime.now(UTC),
        data_hash="",
        policy=contract.policy,
        reserved=0,
        mu_squared=0.0,
    )


def revoke(ledger: Ledger, plan: Contract | str, by: str) -> str:
    """Revoke a plan, given whole or by the start of its approval code, and return its title.

    Each version of trialweave may give a plan other permits, so it can have several approvals. The
    plans that it was carried over from, or to, are revoked with it, or it could return renamed.
    """
    with ledger.transaction() as transaction:
        waiting = {code: _declined(each) for code, each in transaction.proposals().items()}
        approvals = transaction.approvals() | waiting
        plans = {digest: transaction.contract(digest).plan_hash for digest in approvals}
        if isinstance(plan, str):
            named = {plans[digest] for digest in plans if digest.startswith(plan)}
        else:
            named = {plan.plan_hash}.intersection(plans.values())
        if len(named) != 1:
            raise InputError(
                f"{plan if isinstance(plan, str) else plan.title!r} is not the file or code of one "
                "approved or waiting plan. `trialweave-site approvals` lists their codes."
            )
        matches = [each for digest, each in approvals.items() if plans[digest] in named]
        given = {grant.given for each in matches for grant in each.grants.values()}
        kin = [
            each
            for digest, each in approvals.items()
            if plans[digest] not in named and given & {g.given for g in each.grants.values()}
        ]
        for each in matches + kin:
            revoked = each.model_copy(update={"revoked": True})
            transaction.store_approval(revoked, "revoked", f"{each.title!r}, by {by}")
    return matches[0].title
