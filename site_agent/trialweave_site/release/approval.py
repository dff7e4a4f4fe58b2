"""The steward's decisions: approving a plan, and revoking it."""

from collections.abc import Collection
from datetime import datetime

from trialweave_protocol.errors import Code, InputError, Refusal
from trialweave_protocol.operations import requests
from trialweave_protocol.permits import Contract
from trialweave_protocol.variables import Rows
from trialweave_site.release.ledger import Approval, Book, Ledger
from trialweave_site.release.policy import tightest
from trialweave_site.release.study import Study
from trialweave_site.site import Site


class Changed(InputError):
    """A plan's approval was for other data, or another policy."""


def prepare(site: Site, contract: Contract, book: Book) -> Study:
    """The plan on the site's data, with the row sets that it has or would get. Stores nothing."""
    for permit in contract.permits:
        if permit.operation not in requests():
            raise InputError(
                f"The plan needs the operation {permit.operation!r}; upgrade trialweave."
            )
    study = Study(site, contract, tightest(site.policy, contract.policy))
    study.shares_site = book.shares_site(study.digest)
    earlier = book.approvals().get(study.digest)
    if earlier is None:
        study.fix_rows(book)
    elif (earlier.data_hash, earlier.policy) == (study.data_hash(), study.policy.name):
        study.load_rows(book)
    else:
        raise Changed(
            f"{site.dataset.table.name}: the data or the policy changed after this plan was "
            "approved. Restore them, or give the plan a new title and start it afresh."
        )
    return study


def approve(site: Site, contract: Contract, approver: str, expires: datetime) -> Study:
    """Fix the plan's rows and reserve its whole budget, so that no run stops halfway."""
    with site.ledger.transaction() as book:
        study = prepare(site, contract, book)
        earlier = book.approvals().get(study.digest)
        approval = Approval(
            contract=study.digest,
            title=contract.title,
            approver=approver,
            expires=expires,
            data_hash=study.data_hash(),
            policy=study.policy.name,
            reserved=study.calls,
        )
        if earlier is None:
            book.store_contract(study.digest, contract)
            study.store_rows(book)
        detail = f"{contract.title!r}, by {approver}, until {expires:%Y-%m-%d}"
        if study.set_aside:
            detail += f"; {study.set_aside} people set aside to keep it apart from earlier plans"
        book.store_approval(approval, "approved", detail)
        if site.budget is not None and (taken := book.budget_taken()) > site.budget:
            raise InputError(
                f"This plan needs {approval.reserved} answers, which would make {taken} of the "
                f"site's budget of {site.budget}. Revoke a plan, or raise `budget` in site.toml."
            )
    return study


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


def require_approval(book: Book, contract: str) -> None:
    approval = book.approvals().get(contract)
    if approval is None:
        raise Refusal(Code.NOT_APPROVED, "the plan has not been approved")
    if not approval.current:
        raise Refusal(
            Code.NOT_APPROVED,
            f"the approval {'was revoked' if approval.revoked else 'has expired'}",
        )


def require_company(study: Study, members: Collection[str], rows: Rows | None = None) -> None:
    """Some analysis of this site's people, or of these rows, must read enough of the members."""
    if (fewest := study.site.fewest_sites) == 1:
        return
    own = {
        permit.analysis
        for permit in study.permits
        if permit.sites.includes(study.site.name) and rows in (None, permit.rows)
    }

    def sites_read(analysis: str) -> int:
        permits = [permit for permit in study.contract.permits if permit.analysis == analysis]
        return sum(any(permit.sites.includes(site) for permit in permits) for site in members)

    if own and max(map(sites_read, own)) < fewest:
        raise Refusal(Code.TOO_FEW_SITES, f"the steward demands {fewest} sites")
