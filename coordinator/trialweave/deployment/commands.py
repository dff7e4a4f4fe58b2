"""The operator's commands, under `trialweave federation`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trialweave_protocol.text import printable

if TYPE_CHECKING:
    from trialweave_protocol.charter import Charter, Enrolment

UNHEALTHY = 1
CERTIFICATE_DAYS = 365

app = typer.Typer(help="Set up and run a federation: keys, manifest, link.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The federation's folder.")]
Analyst = Annotated[str, typer.Argument(help="As stewards see it.")]
Days = Annotated[int, typer.Option(min=1, max=3650, help="Until the link's certificate expires.")]
PlanFile = Annotated[Path, typer.Argument(metavar="PLAN", help="The plan, a TOML file.")]
Sites = Annotated[Path, typer.Option(help="A folder of site files, as for `run --local`.")]


@app.command()
def init(
    folder: Folder,
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE...]", help="Sites' enrolment files.")
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(help="HOST:PORT, where sites reach the link. Without it, all use a mailbox."),
    ] = None,
    days: Days = CERTIFICATE_DAYS,
) -> None:
    """Write the coordinator's keys, the link's certificate and a manifest of these sites."""
    from trialweave.deployment.folder import create

    # A bad file must come to light before there are keys.
    _enrolments(files or [])
    create(folder, address, days)
    _show(
        f"The federation is set up in {folder}"
        + (f", with a link at {address}." if address else ", with no link: sites exchange files."),
    )
    if files:
        add(folder, files)
    else:
        _show(
            "Ask each steward for their enrolment, then run: trialweave federation add DIR FILE..."
        )


@app.command()
def add(
    folder: Folder,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Sites' enrolment files.")],
    mailbox: Annotated[bool, typer.Option("--mailbox", help="They exchange files.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="They have new keys.")] = False,
) -> None:
    """Enrol sites. A running link admits them at once."""
    from trialweave.deployment.folder import add

    enrolments = _enrolments(files)
    charter = add(folder, enrolments, mailbox=mailbox, replace=replace)
    for each in enrolments:
        _show(
            f"Enrolled {each.name}, for the {'link' if each.name in charter.nodes else 'mailbox'}. "
            f"Confirm its fingerprint with its steward: {each.fingerprint}"
        )
    _announce(folder, charter)


@app.command()
def remove(folder: Folder, site: Annotated[str, typer.Argument(help="Its name.")]) -> None:
    """Remove a site. A running link refuses it at once."""
    from trialweave.deployment.folder import remove

    charter = remove(folder, site)
    _show(f"Removed {site}.")
    _announce(folder, charter)


@app.command()
def add_analyst(
    folder: Folder,
    name: Analyst,
    out: Annotated[Path, typer.Option(help="A new folder, for that analyst alone.")],
) -> None:
    """Give an analyst keys of their own, and a name that stewards see."""
    from trialweave.deployment.folder import add_analyst

    charter = add_analyst(folder, name, out)
    _show(f"Give {out} to {name} privately, and keep no copy. It is their --federation DIR.")
    _announce(folder, charter)


@app.command()
def remove_analyst(folder: Folder, name: Analyst) -> None:
    """Revoke an analyst: at a running link at once, and at each site when it is told."""
    from trialweave.deployment.folder import remove_analyst

    charter = remove_analyst(folder, name)
    _show(
        f"Revoked {name}. Each site refuses them once the manifest reaches it. To tell the "
        "link's sites now, run: trialweave federation send DIR"
    )
    _announce(folder, charter)


@app.command()
def send(
    folder: Folder,
    wait: Annotated[float, typer.Option(min=1, help="The most seconds to wait for a site.")] = 60,
) -> None:
    """Send the manifest over the link now. The status is 1 if one of its sites was not reached."""
    from trialweave.deployment.carrier import send_manifest
    from trialweave.deployment.folder import read_charter

    outcomes = send_manifest(folder, wait)
    _show(*(f"{site}: {why or 'it has the manifest'}." for site, why in outcomes.items()))
    raise typer.Exit(UNHEALTHY if any(map(outcomes.get, read_charter(folder).nodes)) else 0)


@app.command()
def serve(
    folder: Folder,
    listen: Annotated[
        str | None, typer.Option(help="HOST:PORT to listen on; by default the link's address.")
    ] = None,
) -> None:
    """Run the link, over TLS. It needs only DIR/link, and sees only sealed bytes."""
    from trialweave.deployment.serving import serve

    serve(folder, listen)


@app.command()
def status(folder: Folder) -> None:
    """Show who is attached. The status is 1 if the link or one of its sites is down."""
    from trialweave.deployment.status import status

    lines, all_up = status(folder)
    _show(*lines)
    raise typer.Exit(0 if all_up else UNHEALTHY)


@app.command()
def health(folder: Folder) -> None:
    """Check that the link answers, with a valid certificate. It needs only DIR/link."""
    from trialweave.deployment.folder import link_of, read_charter
    from trialweave.deployment.serving import link_folder
    from trialweave.deployment.status import require_healthy
    from trialweave.exchange.grid import LinkError

    try:
        require_healthy(link_of(read_charter(link_folder(folder))))
    except (ConnectionError, LinkError) as error:
        _show(str(error))
        raise typer.Exit(UNHEALTHY) from None
    _show("The link is up.")


@app.command()
def renew(folder: Folder, days: Days = CERTIFICATE_DAYS) -> None:
    """Give the link a new certificate and key. Sites need do nothing."""
    from trialweave.deployment.folder import renew

    renew(folder, days)
    _show(f"The new certificate lasts {days} days. Restart the link to use it.")


@app.command()
def rotate(
    folder: Folder,
    address: Annotated[str | None, typer.Option(help="A new HOST:PORT for the link.")] = None,
    days: Days = CERTIFICATE_DAYS,
) -> None:
    """Replace every key of the coordinator and the link. Each site must then join again."""
    from trialweave.deployment.folder import rotate

    charter = rotate(folder, address, days)
    _show(
        "The keys are replaced. Restart the link, and give each steward and analyst the new "
        "manifest.json as a file. Keep keys.json, authority.key and link/ to yourself."
    )
    _announce(folder, charter)


@app.command()
def compose(
    plan: PlanFile,
    local: Sites,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("docker-compose.yml"),
    source: Annotated[Path, typer.Option(help="The folder with trialweave's Dockerfile.")] = Path(),
) -> None:
    """Write a docker-compose.yml that runs a plan with a container for each site."""
    from trialweave.deployment.compose import write_compose

    write_compose(plan, local, out, source)
    _show(f"Wrote {out}. In its folder, run: docker compose up")


@app.command(hidden=True)
def rehearse(
    plan: PlanFile,
    local: Sites,
    out: Annotated[Path, typer.Option(help="For each party's keys.")],
    address: Annotated[str, typer.Option(help="The link's HOST:PORT.")],
    user: Annotated[str, typer.Option(help="The UID:GID that is to own the keys.")],
) -> None:
    """Do the operator's and every steward's set-up, for the containers that `compose` lists."""
    from trialweave.deployment.rehearsal import set_up_everyone

    charter = set_up_everyone(plan, local, out, address, user, CERTIFICATE_DAYS)
    _show(f"{len(charter.members.sites)} sites have joined and approved the plan.")


def _enrolments(files: list[Path]) -> list["Enrolment"]:
    from trialweave_protocol.charter import Enrolment
    from trialweave_tables.stored import read_stored

    return [read_stored(Enrolment, file, "a site's enrolment") for file in files]


def _announce(folder: Path, charter: "Charter") -> None:
    from trialweave_protocol.charter import MANIFEST

    _show(
        f"Send {folder / MANIFEST} to each analyst, and each site that is new or has new keys.",
        "The next run brings it to the others. Tell every steward this by another way.",
        f"Fingerprint: {charter.fingerprint}",
    )


def _show(*lines: str) -> None:
    typer.echo(printable("\n".join(lines)))
