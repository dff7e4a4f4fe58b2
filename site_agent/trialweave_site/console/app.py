"""The console's addresses, and its server."""

import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from trialweave_protocol.errors import InputError
from trialweave_site.console import answers, data, plans, upkeep, variables
from trialweave_site.console.desk import Desk, Screen
from trialweave_site.console.guard import Guard, Pass

LOOPBACK = "127.0.0.1"

# Looking changes nothing.
_SCREENS: dict[str, Screen] = {
    "": upkeep.home,
    "data": data.overview,
    "variable": variables.editor,
    "plans": plans.listing,
    "plan": plans.reading,
    "answers": answers.held,
    "mailbox": answers.mailbox,
    "reply": answers.reply,
    "log": upkeep.log,
    "federation": upkeep.federation,
    "enrolment": upkeep.enrolment,
    "settings": upkeep.settings,
    "backup": upkeep.backups,
}
# Each with the screen that shows its mistakes.
_ACTIONS: dict[str, tuple[Screen, str]] = {
    "set-up": (upkeep.set_up, ""),
    "sign": (upkeep.sign, "settings"),
    "policy": (upkeep.save_policy, "settings"),
    "source": (data.save_source, "data"),
    "offer": (data.offer, "data"),
    "map": (variables.save, "variable"),
    "open-plan": (plans.open_file, "plans"),
    "approve": (plans.approve, "plan"),
    "revoke": (plans.revoke, "plans"),
    "decide": (answers.decide, "answers"),
    "open-request": (answers.open_request, "mailbox"),
    "write-reply": (answers.write_reply, "mailbox"),
    "join": (upkeep.join, "federation"),
    "back-up": (upkeep.back_up, "backup"),
    "close": (upkeep.close, ""),
}


def application(desk: Desk) -> Starlette:
    routes: list[BaseRoute] = [Route(f"/{p}", desk.endpoint(each)) for p, each in _SCREENS.items()]
    routes += [
        Route(f"/{path}", desk.endpoint(action, _SCREENS[screen]), methods=["POST"])
        for path, (action, screen) in _ACTIONS.items()
    ]
    routes.append(Mount("/static", StaticFiles(packages=[(__package__, "static")])))
    guard = Middleware(Guard, secret=desk.secret)
    return Starlette(routes=[Mount(desk.secret.base, routes=routes)], middleware=[guard])


def serve(folder: Path, port: int, by: str, announce: Callable[[str], None]) -> None:
    """Until the steward closes it. `announce` is given the address that works once."""
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(f"Port {port} cannot be used ({error.strerror}). Drop --port.") from None

    def stop() -> None:
        server.should_exit = True

    with listener, suppress(KeyboardInterrupt):
        # Browsers leave the default port out of the host's name.
        host = f"{LOOPBACK}:{listener.getsockname()[1]}".removesuffix(":80")
        desk = Desk(folder.resolve(), by, Pass(host), stop)
        # An access log would hold the secret path.
        config = uvicorn.Config(
            application(desk), log_config=None, access_log=False, proxy_headers=False, ws="none"
        )
        server = uvicorn.Server(config)
        announce(desk.secret.address)
        server.run([listener])
