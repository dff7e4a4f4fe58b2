"""A docker-compose.yml for any plan and folder of site files."""

import json
import posixpath
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from trialweave.deployment.rehearsal import FEDERATION, RESULTS, SITES, parties
from trialweave.published import table_paths
from trialweave.running import read_plan
from trialweave_protocol.errors import InputError
from trialweave_tables.stored import path_from, write_whole

_PLAN_FOLDER = "/plan"


def write_compose(plan_file: Path, local: Path, out: Path, source: Path) -> None:
    if out.exists():
        raise InputError(f"{out} exists. Delete it, or choose another --out.")
    if not (source / "Dockerfile").is_file():
        raise InputError(f"{source} has no Dockerfile. Give --source, trialweave's own folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_whole(out, compose_text(plan_file, local, out.parent, source).encode())


def compose_text(plan_file: Path, local: Path, folder: Path, source: Path) -> str:
    """`folder` is where the file will lie, since its paths are relative to that."""

    def on_host(path: Path) -> str:
        text = path_from(folder.resolve(), path.resolve())
        return text if Path(text).is_absolute() else f"./{text}"

    plan = read_plan(plan_file)
    if not plan.contract().permits:
        raise InputError("This plan asks nothing of any site. Use `trialweave run`.")
    # A published table must lie where the plan says, in the container too.
    plan_mounts = {f"{_PLAN_FOLDER}/plan.toml": plan_file} | {
        posixpath.normpath(within.as_posix()): table_paths(plan, plan_file.parent)[analysis]
        for analysis, within in table_paths(plan, Path(_PLAN_FOLDER)).items()
    }
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"text": _text, "on_host": on_host}
    template = (files(__package__) / "compose.yml.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        parties=parties(plan, plan_file, local),
        plan_mounts=plan_mounts,
        source=source,
        federation=f"/rehearsal/{FEDERATION}",
        sites=f"/rehearsal/{SITES}",
        results=f"/rehearsal/{RESULTS}",
    )


def _text(value: str) -> str:
    # JSON's strings are YAML's too, and Compose would read a single $ as a variable.
    return json.dumps(value.replace("$", "$$"), ensure_ascii=False)
