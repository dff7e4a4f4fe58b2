"""The steward's decisions: approving a plan, and revoking it."""

from datetime import datetime

from trialweave_protocol.errors import Code, InputError, Refusal
from trialweave_protocol.permits import Contract
from trialweave_protocol.policies import tightest
from trialweave_site.release.exposure import PEOPLE_PER_FIGURE_UNASKED, disclosed, exposures
from trialweave_site.release.ledger import Approval, ApprovedCohort, Book, Ledger
from trialweave_site.release.study import Study
from trialweave_site.site import Site

DETAIL = (
    f"That is more than one figure per {PEOPLE_PER_FIGURE_UNASKED} people. Someone who knew every "
    "participant's covariates and arm could then guess their outcomes better than the manual "
    "promises. To agree to that, approve with --more-than-one-figure-per-five-people."
)


def prepare(site: Site, contract: Contract) -> Study:
    """The plan on the site's data as they are now."""
    return Study(site, contract, tightest(site.policy, contract.policy))


def approve(
    site: Site, contract: Contract, approver: str, expires: datetime, *, detailed: bool = False
) -> Study:
    """Reserve the plan's whole budget, so that no run stops halfway.

    With `detailed`, the steward has agreed to more than one figure for every five people.
    """
    study = prepare(site, contract)
    with site.ledger.transaction() as book:
        book.verify()
        if problem := obstacle(study, book):
            raise InputError(problem)
        detail = f"{contract.title!r}, by {approver}, until {expires:%Y-%m-%d}"
        if fine := [
            each for each in exposures(study, book) if each.detailed and study.policy.guarded
        ]:
            if not detailed:
                raise InputError(f"{fine[0]} {DETAIL}")
            detail += f", agreeing to more than one figure per {PEOPLE_PER_FIGURE_UNASKED} people"
        earlier = book.approvals().get(study.digest)
        if earlier is None:
            book.store_contract(study.digest, contract)
        if study.policy.guarded and (earlier is None or earlier.data_hash != study.data_hash):
            _remember(study, book)
        approval = Approval(
            contract=study.digest,
            title=contract.title,
            approver=approver,
            expires=expires,
            data_hash=study.data_hash,
            policy=study.policy.name,
            reserved=study.calls,
            mu_squared=study.mu_squared,
        )
        book.store_approval(approval, "approved", detail)
    return study


def obstacle(study: Study, book: Book) -> str | None:
    """Why the site's budgets do not allow this plan, if they do not."""
    site, taken = study.site, book.budget_taken({study.digest: study.calls})
    if site.budget is not None and taken > site.budget:
        return (
            f"This plan needs {study.calls} answers, which would make {taken} of the site's budget "
            f"of {site.budget}. Revoke a plan, or raise `budget` in site.toml."
        )
    mu = book.mu_taken(reserving={study.digest: study.mu_squared})
    if study.mu_squared and site.privacy_budget is not None and mu > site.privacy_budget + 1e-9:
        return (
            f"With this plan a trial's steered answers could add up to μ = {mu:.2f}, above the "
            f"site's {site.privacy_budget:g}. Revoke a plan, or raise `privacy_budget` in "
            "site.toml."
        )
    return None


def _remember(study: Study, book: Book) -> None:
    for disclosure in disclosed(study):
        book.store_disclosure(disclosure)
    # A simulation's ledger serves one plan, so it need not recognise people in a later one.
    for label, trial in study.trials.items() if study.site.ledger.durable else ():
        for each in {p.cohort.rows.definition: p for p in trial.values()}.values():
            book.store_cohort(ApprovedCohort(study.digest, label, each.cohort.rows, each.hashes))


def revoke(ledger: Ledger, plan: Contract | str, by: str) -> str:
    """Revoke a plan, given whole or by the start of its approval code, and return its title.

    Each version of trialweave may give a plan other permits, so it can have several approvals.
    """
    with ledger.transaction() as book:
        approvals = book.approvals()
        plans = {digest: book.contract(digest).plan_hash for digest in approvals}
        if isinstance(plan, str):
            named = {plans[digest] for digest in plans if digest.startswith(plan)}
        else:
            named = {plan.plan_hash}.intersection(plans.values())
        if len(named) != 1:
            raise InputError(
                f"{plan if isinstance(plan, str) else plan.title!r} is not the file or code of one "
                "approved plan. `trialweave-site log` lists the approvals, each with its code."
            )
        matches = [each for digest, each in approvals.items() if plans[digest] in named]
        for each in matches:
            revoked = each.model_copy(update={"revoked": True})
            book.store_approval(revoked, "revoked", f"{each.title!r}, by {by}")
    return matches[0].title


def require_approval(book: Book, contract: str) -> Approval:
    approval = book.approvals().get(contract)
    if approval is None:
        raise Refusal(Code.NOT_APPROVED, "the plan has not been approved")
    if approval.mu_squared is None:
        raise Refusal(Code.NOT_APPROVED, "approvals given with version 0.1.0 have lapsed")
    if not approval.current:
        ended = "was revoked" if approval.revoked else "has expired"
        raise Refusal(Code.NOT_APPROVED, f"the approval {ended}")
    return approval
