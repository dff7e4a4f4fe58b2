"""What every screen shares: the site's folder, the work in hand, and the way to show a page."""

import os
import re
import shutil
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import ImmutableMultiDict, UploadFile
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from trialweave_protocol.errors import InputError, message_of
from trialweave_protocol.permits import Contract
from trialweave_protocol.text import printable
from trialweave_site.console.guard import Pass, same
from trialweave_site.release.ledger_file import Ledger
from trialweave_site.serve.mailbox import Draft
from trialweave_site.settings import Settings
from trialweave_site.site import has_history, ledger_of
from trialweave_tables.files import MOST_COLUMNS


def _visible(value: object) -> object:
    """A name must not reorder the text around it."""
    return printable(value) if type(value) is str else value


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["kind"] = lambda value: type(value).__name__


@dataclass(frozen=True)
class Form:
    """A query's fields, or a posted form's."""

    fields: ImmutableMultiDict[str, Any]

    def __getitem__(self, name: str) -> str:
        return next(iter(self.all(name)), "").strip()

    def all(self, name: str) -> list[str]:
        return [each for each in self.fields.getlist(name) if isinstance(each, str)]

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        """A chosen file, on disk for the moment. Messages about it give only its name."""
        upload = self.fields.get(name)
        if not isinstance(upload, UploadFile) or not upload.filename:
            raise InputError("Choose a file first.")
        with TemporaryDirectory() as scratch:
            path = Path(scratch, re.sub(r"[^\w .-]", "_", upload.filename[-60:]).strip(". ") or "_")
            with path.open("wb") as stream:
                shutil.copyfileobj(upload.file, stream)
            try:
                yield path
            except InputError as error:
                raise InputError(str(error).replace(scratch + os.sep, "")) from None


@dataclass
class Desk:
    folder: Path
    by: str
    secret: Pass
    stop: Callable[[], None]
    plans: dict[str, Contract] = field(default_factory=dict)  # opened, by approval code
    letter: tuple[str, Draft] | None = None  # the request in hand, with its reply's name
    unanswered: tuple[str, str, bytes] | None = None  # a request's plan, name and content
    reply: tuple[str, bytes] | None = None
    _notices: list[tuple[str, str]] = field(default_factory=list)
    _lock: Lock = field(default_factory=Lock)

    @property
    def settings(self) -> Settings:
        return Settings.read(self.folder)

    @property
    def ledger(self) -> Ledger:
        return ledger_of(self.folder)

    def url(self, path: str, **query: object) -> str:
        fields = {name: value for name, value in query.items() if value}
        return f"{self.secret.base}/{path}" + f"?{urlencode(fields)}" * bool(fields)

    def page(self, template: str, **values: Any) -> Response:
        notices, self._notices = self._notices, []
        shared = {"url": self.url, "csrf": self.secret.csrf, "by": self.by, "notices": notices}
        text = _TEMPLATES.get_template(f"{template}.html").render(
            shared, set_up=has_history(self.folder), **values
        )
        return HTMLResponse(text, 400 if any(kind == "problem" for kind, _ in notices) else 200)

    def go(self, path: str, *done: str, **query: object) -> Response:
        """To another screen, which says what was done."""
        self._notices += [("done", each) for each in done]
        return RedirectResponse(self.url(path, **query), 303)

    def complain(self, error: InputError | OSError) -> None:
        notice = "problem", message_of(error).replace(f"{self.folder}{os.sep}", "")
        if notice not in self._notices:
            self._notices.append(notice)

    def endpoint(
        self, screen: "Screen", fallback: "Screen | None" = None
    ) -> Callable[[Request], Awaitable[Response]]:
        """After bad input, `fallback` is shown with the message and what was typed."""

        def show(form: Form) -> Response:
            with self._lock:
                for attempt in filter(None, (screen, fallback)):
                    try:
                        return attempt(self, form)
                    except (InputError, OSError) as error:
                        self.complain(error)
                return self.page("problem")

        async def handle(request: Request) -> Response:
            if request.method != "POST":
                return await run_in_threadpool(show, Form(request.query_params))
            async with request.form(max_files=1, max_fields=2 * MOST_COLUMNS) as fields:
                if not same(fields.get("csrf"), self.secret.csrf):
                    return PlainTextResponse("That came from another page. Nothing was done.", 403)
                return await run_in_threadpool(show, Form(fields))

        return handle


Screen = Callable[[Desk, Form], Response]


def download(name: str, content: bytes) -> Response:
    disposition = f"attachment; filename*=utf-8''{quote(name, safe='')}"
    headers = {"Content-Disposition": disposition}
    return Response(content, media_type="application/octet-stream", headers=headers)
