"""Keeping out the computer's other users, and the browser's other pages."""

import secrets

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp

from trialweave_tables.stored import MOST_BYTES

COOKIE = "trialweave"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_CLOSED = (
    "This console is open in one browser only, and its address works once. To get a new address, "
    "stop the console and start it again."
)


def same(given: object, secret: str) -> bool:
    return isinstance(given, str) and secrets.compare_digest(given.encode(), secret.encode())


class Pass:
    """The secrets of one run of the console."""

    def __init__(self, host: str) -> None:
        self.host, self.origin = host, f"http://{host}"
        self.token: str | None = secrets.token_urlsafe(32)
        self.cookie, self.csrf = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
        # Browsers send a cookie to every port of a host, so it is confined to a secret path.
        self.base = f"/{secrets.token_hex(12)}"

    @property
    def address(self) -> str:
        return f"{self.origin}/?token={self.token}"


class Guard(BaseHTTPMiddleware):
    def __init__(self, app: ASGIApp, secret: Pass) -> None:
        super().__init__(app)
        self._pass = secret

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        response = self._stop(request) or await call_next(request)
        response.headers.update(_HEADERS)
        return response

    def _stop(self, request: Request) -> Response | None:
        own, headers = self._pass, request.headers
        # Another site's name can be made to lead here, but the browser still sends that name.
        foreign = headers.get("host") != own.host
        if foreign or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            return PlainTextResponse("Paste the console's address into the address bar.", 403)
        if own.token and same(request.query_params.get("token"), own.token):
            own.token = None
            welcome = RedirectResponse(f"{own.base}/", 303)
            welcome.set_cookie(COOKIE, own.cookie, path=own.base, httponly=True, samesite="strict")
            return welcome
        if not same(request.cookies.get(COOKIE), own.cookie):
            return PlainTextResponse(_CLOSED, 403)
        if request.method in ("GET", "HEAD"):
            return None
        if headers.get("origin") != own.origin:
            return PlainTextResponse("That came from another page, so nothing was done.", 403)
        length = headers.get("content-length", "")
        if not length.isdecimal() or int(length) > MOST_BYTES:
            limit = f"{MOST_BYTES // 10**6} MB"
            return PlainTextResponse(f"That file is over the limit of {limit}. Go back.", 413)
        return None
