"""The screens of the site as a whole: its state, its log, its federation and its settings."""

from contextlib import nullcontext, suppress
from pathlib import Path

from starlette.responses import PlainTextResponse, Response

from trialweave_protocol.charter import MANIFEST, Enrolment
from trialweave_protocol.errors import InputError
from trialweave_site import membership, recovery
from trialweave_site.console.desk import Desk, Form, download
from trialweave_site.console.editing import Edit, as_number
from trialweave_site.plans import awaiting
from trialweave_site.serve.health import SERVING, trouble
from trialweave_site.settings import SETTINGS
from trialweave_site.site import found, has_history, site_keys, unprotected
from trialweave_site.views import records
from trialweave_site.views.blocks import Grid
from trialweave_tables import SUFFIXES
from trialweave_tables.drafts import assignment
from trialweave_tables.stored import path_from

_PAGE = 100  # entries of the log
_LIMITS = "budget", "privacy_budget", "smallest_pool", "fewest_sites"


def home(desk: Desk, form: Form) -> Response:
    if not has_history(desk.folder):
        files = [each.name for each in desk.folder.glob("*") if each.suffix.lower() in SUFFIXES]
        return desk.page(
            "set-up",
            folder=desk.folder,
            files=sorted(files),
            typed=form,
            has_settings=(desk.folder / SETTINGS).exists(),
        )
    own = desk.settings
    with desk.ledger.transaction() as transaction:
        backed_up = [each.time for each in transaction.verify() if each.event == "backup"]
        approvals, table = records.approvals(transaction)
        budgets, held = list(records.budgets(transaction, own)), len(transaction.held())
        waiting = awaiting(transaction)
    charter = None
    with suppress(InputError):
        charter = membership.joined(desk.folder, own.name, site_keys(desk.folder))
    linked = charter and own.name in charter.nodes
    current = [row for each, row in zip(approvals, table.rows, strict=True) if each.current]
    return desk.page(
        "home",
        settings=own,
        held=held,
        waiting=waiting,
        news=membership.news(desk.folder, own.name),
        joined=charter is not None,
        agent=(trouble(desk.folder) or SERVING) if linked else None,
        serving=SERVING,
        warnings=unprotected(desk.folder),
        backed_up=max(backed_up, default=None),
        approvals=Grid("", table.header, current),
        budgets=budgets,
    )


def set_up(desk: Desk, form: Form) -> Response:
    # Windows copies a path with quotation marks around it.
    data = form["data"].strip('"')
    if not (data or (desk.folder / SETTINGS).exists()):
        raise InputError("Say where the data file is.")
    path = desk.folder / data if data else None
    try:
        found(desk.folder, form["name"], path)
    except InputError:
        if not (path and path.is_file()) or (desk.folder / SETTINGS).exists():
            raise
        # The cure may be a sheet or an encoding, for which the next screen has fields.
        found(desk.folder, form["name"], None)
        edit = Edit(desk.folder)
        edit.put("data", {"file": path_from(desk.folder, path)})
        edit.save()
    membership.write_enrolment(desk.folder, desk.settings.name)
    desk.by = form["by"] or desk.by
    return desk.go("data", "The site is set up. Untick any column that no plan should use.")


def log(desk: Desk, form: Form) -> Response:
    with desk.ledger.transaction() as transaction:
        table, verdict = records.log(transaction, form["search"])
    start = int(form["from"][:9]) if form["from"].isdecimal() else 0
    newest = table.rows[::-1]
    return desk.page(
        "log",
        table=Grid("", table.header, newest[start : start + _PAGE]),
        verdict=verdict,
        search=form["search"],
        older=start + _PAGE if start + _PAGE < len(newest) else None,
    )


def federation(desk: Desk, form: Form) -> Response:
    name, keys, charter = desk.settings.name, site_keys(desk.folder), None
    if (desk.folder / MANIFEST).exists():
        try:
            charter = membership.joined(desk.folder, name, keys)
        except InputError as error:
            desk.complain(error)
    own = Enrolment.of(name, keys)
    news = membership.news(desk.folder, name)
    return desk.page("federation", enrolment=own, charter=charter, news=news, typed=form)


def enrolment(desk: Desk, form: Form) -> Response:
    own = Enrolment.of(desk.settings.name, site_keys(desk.folder))
    return download(membership.enrolment_name(own.name), own.model_dump_json(indent=2).encode())


def join(desk: Desk, form: Form) -> Response:
    with nullcontext() if form["waiting"] else form.file("file") as path:
        membership.accept(desk.folder, desk.settings.name, path, form["fingerprint"], desk.by)
    return desk.go("federation", "You have joined the federation.")


def settings(desk: Desk, form: Form) -> Response:
    return desk.page("settings", settings=desk.settings)


def save_policy(desk: Desk, form: Form) -> Response:
    before, edit = desk.settings, Edit(desk.folder)
    chosen: dict[str, object] = {name: as_number(form[name]) for name in _LIMITS}
    chosen |= {"policy": form["policy"], "review": bool(form["review"])}
    chosen["published"] = tuple(form.all("published"))
    changes = {name: new for name, new in chosen.items() if new != getattr(before, name)}
    edit.put(None, changes)
    after = edit.settings()
    if changes:
        with desk.ledger.transaction() as transaction:
            now = ", ".join(assignment(name, getattr(after, name)) for name in changes)
            transaction.audit.append("settings changed", detail=f"{now}, by {desk.by}")
            edit.save()
    again = "Plans that this affects must be approved again."
    return desk.go("settings", "Saved.", *[again] * bool(changes.keys() & {"policy", "published"}))


def sign(desk: Desk, form: Form) -> Response:
    desk.by = form["by"] or desk.by
    return desk.go("settings", f"The log will name {desk.by}.")


def backups(desk: Desk, form: Form) -> Response:
    return desk.page("backup", typed=form)


def back_up(desk: Desk, form: Form) -> Response:
    target = Path(form["target"].strip('"'))
    if not (target.is_absolute() and target.is_dir()):
        raise InputError("Give the whole path of a folder that exists.")
    return desk.go("backup", f"Wrote {recovery.back_up(desk.folder, target, desk.by)}.")


def close(desk: Desk, form: Form) -> Response:
    desk.stop()
    return PlainTextResponse("The console is closed. You can close this tab.")
