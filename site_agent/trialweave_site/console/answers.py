"""The screens for held answers, and for a request that came as a file."""

from pathlib import Path
from tempfile import TemporaryDirectory

from starlette.responses import Response

from trialweave_protocol.charter import REPLY
from trialweave_protocol.errors import Code, InputError
from trialweave_site.console.desk import Desk, Form, download
from trialweave_site.membership import news
from trialweave_site.release import review
from trialweave_site.serve.mailbox import Draft, Unanswered
from trialweave_site.views.answers import ALREADY_TOLD, kept_back
from trialweave_site.views.blocks import counted


def held(desk: Desk, form: Form) -> Response:
    waiting, refused = kept_back(desk.ledger)
    return desk.page("answers", held=waiting, refused=refused, review=desk.settings.review)


def decide(desk: Desk, form: Form) -> Response:
    """By code and never `all`, so that an answer which came after the page is not released."""
    if undone := form.all("undo"):
        review.undo_refusals(desk.ledger, undone, desk.by)
        return desk.go("answers", f"The answer is held again. {ALREADY_TOLD}")
    release, refuse = form["release"].split(), form["refuse"].split()
    answers = counted(review.decide(desk.ledger, release, refuse, desk.by), "answer")
    if refuse:
        return desk.go("answers", f"Refused {answers}. You can undo that below.")
    return desk.go("answers", f"Released {answers}, to leave when the analyst next asks.")


def mailbox(desk: Desk, form: Form) -> Response:
    name, draft = desk.letter or ("", None)
    return desk.page("mailbox", name=name, draft=draft, reply=desk.reply and desk.reply[0])


def open_request(desk: Desk, form: Form) -> Response:
    desk.letter = desk.reply = desk.unanswered = None
    with form.file("file") as path:
        try:
            desk.letter = path.with_suffix(REPLY).name, Draft(desk.folder, path)
        except Unanswered as refusal:
            if refusal.code == Code.OTHER_MANIFEST and news(desk.folder, desk.settings.name):
                return desk.go(
                    "federation", "Decide on this manifest, then open the request again."
                )
            with desk.ledger.transaction() as transaction:
                if not (refusal.needs_approval and transaction.knows(refusal.plan)):
                    raise
            desk.unanswered = refusal.plan, path.name, path.read_bytes()
            return desk.go("plan", "This request needs your approval first.", plan=refusal.plan)
    return desk.go("mailbox")


def resume(desk: Desk, plan: str) -> bool:
    """Take up the request that was waiting for this plan's approval, if one was."""
    if desk.unanswered is None or desk.unanswered[0] != plan:
        return False
    (_, name, content), desk.unanswered = desk.unanswered, None
    with TemporaryDirectory() as scratch:
        (path := Path(scratch, name)).write_bytes(content)
        desk.letter = path.with_suffix(REPLY).name, Draft(desk.folder, path)
    return True


def write_reply(desk: Desk, form: Form) -> Response:
    if desk.letter is None or desk.letter[1].mark != form["request"]:
        raise InputError("That request is no longer open. Open its file again.")
    (name, draft), desk.letter = desk.letter, None
    try:
        letter = draft.release(desk.by, form.all("refuse"))
    except InputError as error:
        raise InputError(f"{error} Open the request's file again.") from None
    desk.reply = name, letter.model_dump_json(indent=2).encode()
    return desk.go("mailbox", "The reply is ready.")


def reply(desk: Desk, form: Form) -> Response:
    if desk.reply is None:
        raise InputError("No reply is ready. Open the request's file under Mailbox.")
    return download(*desk.reply)
