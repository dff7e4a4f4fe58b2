"""The screens on which a steward reads a plan, approves it and revokes it."""

from datetime import UTC, datetime, timedelta

from starlette.responses import Response

from trialweave_protocol.errors import InputError
from trialweave_protocol.permits import Contract
from trialweave_site.briefing import briefing
from trialweave_site.console.answers import resume
from trialweave_site.console.desk import Desk, Form
from trialweave_site.console.variables import needs
from trialweave_site.plans import awaiting, named, read_contract
from trialweave_site.release import approval
from trialweave_site.site import Site
from trialweave_site.views import records
from trialweave_tables.cells import fold_name

MOST_DAYS = 3650
_DIGEST = 64  # characters


def listing(desk: Desk, form: Form) -> Response:
    with desk.ledger.transaction() as transaction:
        transaction.verify()
        approvals, table = records.approvals(transaction)
        asked = {code: str(each) for code, each in awaiting(transaction).items()}
    decided = {each.contract for each in approvals}
    undecided = {code: each.title for code, each in desk.plans.items() if code not in decided}
    undecided |= asked
    return desk.page("plans", approvals=approvals, table=table, undecided=undecided)


def open_file(desk: Desk, form: Form) -> Response:
    with form.file("file") as path:
        contract = read_contract(path)
    desk.plans[contract.digest()] = contract
    return desk.go("plan", plan=contract.digest())


def _contract(desk: Desk, code: str) -> Contract:
    if code not in desk.plans:
        if len(code) != _DIGEST or not code.isalnum():
            raise InputError("Choose a plan under Plans.")
        desk.plans[code] = named(desk.folder, code)
    return desk.plans[code]


def reading(desk: Desk, form: Form) -> Response:
    code, settings = form["plan"], desk.settings
    contract, brief, data = _contract(desk, code), None, ""
    with desk.ledger.transaction() as transaction:
        earlier, asked = transaction.approvals().get(code), awaiting(transaction).get(code)
    try:
        study = approval.prepare(Site.open(desk.folder, desk.folder), contract)
        brief, data = briefing(study), study.data_hash
    except InputError as error:
        desk.complain(error)
    offered = {fold_name(name): name for name in settings.variables}
    variables = [
        (name, expected, offered.get(fold_name(name)))
        for name, expected in needs(contract.permits_of(settings.name)).items()
    ]
    return desk.page(
        "plan",
        code=code,
        title=contract.title,
        analysts=asked.analysts if asked else [],
        brief=brief,
        data=data,
        variables=variables,
        lacking=[name for name, _, own in variables if own is None],
        settings=settings,
        earlier=earlier,
        state=earlier and records.state_of(earlier),
        too_detailed=approval.TOO_DETAILED,
        most_days=MOST_DAYS,
    )


def approve(desk: Desk, form: Form) -> Response:
    if not (form["days"].isdecimal() and 1 <= int(form["days"][:9]) <= MOST_DAYS):
        raise InputError(f"An approval lasts from 1 to {MOST_DAYS} days.")
    if not form["by"]:
        raise InputError("Give your name, for the log.")
    site, contract = Site.open(desk.folder, desk.folder), _contract(desk, form["plan"])
    study, agreed = approval.prepare(site, contract), bool(form["detailed"])
    if study.data_hash != form["data"]:
        raise InputError("The data or the settings changed while you read. Read it again.")
    if briefing(study).detailed and not agreed:
        raise InputError("To approve this plan, tick the box that agrees to so many figures.")
    desk.by, expires = form["by"], datetime.now(UTC) + timedelta(days=int(form["days"]))
    approval.approve(site, contract, desk.by, expires, detailed=agreed)
    done = f"Approved “{contract.title}” until {expires:%Y-%m-%d}."
    return desk.go("mailbox" if resume(desk, study.digest) else "plans", done)


def revoke(desk: Desk, form: Form) -> Response:
    if not form["plan"]:
        raise InputError("Choose the plan to revoke.")
    title = approval.revoke(desk.ledger, form["plan"], desk.by)
    return desk.go("plans", f"Revoked “{title}”. No further answer will leave.")
