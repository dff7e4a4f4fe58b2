"""Whether the plan of a query is approved now. If it is new, it is kept for the steward."""

from pydantic import ValidationError

from trialweave_protocol.errors import Code, InputError, Refusal
from trialweave_protocol.messages import Query
from trialweave_protocol.permits import Contract
from trialweave_protocol.plan import Plan
from trialweave_site.release.approval import carried_over, over_budget, prepare
from trialweave_site.release.ledger import Approval, LedgerTransaction
from trialweave_site.release.study import Study
from trialweave_site.site import Site

MOST_PROPOSALS = 50  # that wait at once, so that a coordinator cannot fill the ledger


def approved(
    query: Query, site: Site, transaction: LedgerTransaction, last: Study | None
) -> tuple[Approval, Study]:
    """Each refusal has its own code, so that the analyst knows who must do what.

    `last` saves reading the data again if it is of the same plan.
    """
    approvals = transaction.approvals()
    approval = approvals.get(query.contract)
    if approval and approval.revoked:
        raise Refusal(Code.REVOKED)
    if approval and approval.mu_squared is None:
        raise Refusal(Code.NOT_APPROVED, "approvals given with version 0.1.0 have lapsed")
    if last and last.digest == query.contract:
        contract = last.contract
    else:
        last = None
        contract = (
            transaction.contract(query.contract)
            if transaction.knows(query.contract)
            else _proposed(query)
        )
    terms = {contract.terms[permit.analysis] for permit in contract.permits_of(site.name)}
    # Nothing that the rows hold may shape the refusal of an analysis that was never approved.
    if approval or terms <= {t for each in approvals.values() if each.current for t in each.grants}:
        try:
            study = last or prepare(site, contract)
        except InputError as error:
            raise Refusal(Code.DATA_CHANGED, str(error)) from None
        if approval and approval.current and approval.data_hash == study.data_hash:
            return approval, study
        if carried := carried_over(study, transaction):
            return carried, study
        code = Code.EXPIRED if approval and not approval.current else Code.DATA_CHANGED
    else:
        code = Code.SPENT if over_budget(site, contract, transaction) else Code.NOT_APPROVED
    if not transaction.knows(query.contract) and len(transaction.proposals()) < MOST_PROPOSALS:
        transaction.store_contract(query.contract, contract)
        transaction.audit.append(
            "proposed", contract=query.contract, detail=repr(contract.title[:200])
        )
    raise Refusal(code)


def _proposed(query: Query) -> Contract:
    """The permits are worked out here, so they are those of a plan and of nobody's own making."""
    try:
        contract = Plan.model_validate_json(query.plan).contract()
    except ValidationError:
        raise Refusal(Code.NOT_APPROVED, "the plan has not been approved") from None
    if contract.digest() != query.contract:
        raise Refusal(Code.NOT_APPROVED, "the coordinator runs another version of trialweave")
    return contract
