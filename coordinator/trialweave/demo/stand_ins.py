"""Synthetic sites that fit any plan, so that it can be tried before a steward is asked."""

import shutil
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w

from trialweave.demo.people import Design, synthetic_site
from trialweave.published import table_paths
from trialweave.running import read_plan
from trialweave.stored_results import REPORT
from trialweave_protocol.errors import InputError
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.meta import TwoStage
from trialweave_protocol.plan.subgroups import Subgroups
from trialweave_protocol.plan.transport import Transport

FEWEST_TRIALS = 5  # for an analysis that names none
MARK = "SYNTHETIC.txt"
_NOTE = "`trialweave demo --plan` made up every row in sites/, and replaces this folder's run.\n"
_OWN = "sites", "journal", "results.json", REPORT


def write_stand_ins(source: Path, out: Path) -> tuple[dict[str, Any], Path]:
    """The plan, with a title that says so, and the folder of its synthetic sites."""
    plan = read_plan(source)
    frames = stand_ins(plan)
    _clear(out)
    (out / "sites").mkdir(parents=True)
    (out / MARK).write_text(_NOTE, encoding="utf-8")
    for number, (name, frame) in enumerate(frames.items(), start=1):
        _write_site(out / "sites" / f"site-{number:02}", name, frame, plan)
    tables = {"analyses": {"__all__": {"published"}}}
    document = plan.model_dump(mode="json", exclude_unset=True, exclude=tables)
    for name, path in table_paths(plan, source.parent).items():
        document["analyses"][name]["table"] = str(path)
    return document | {"title": f"{plan.title} (synthetic data)"}, out / "sites"


def stand_ins(plan: Plan) -> dict[str, pd.DataFrame]:
    """By site. A site of several trials has their labels as its index."""
    permits, frames = plan.contract().permits, {}
    target = {
        name: mean
        for options in plan.analyses.values()
        if isinstance(options, Transport) and options.table
        for name, mean in options.table.means.items()
        if isinstance(mean, float)
    }
    cuts = [each.cuts for each in plan.analyses.values() if isinstance(each, Subgroups)]
    for number, (site, labels) in enumerate(_sites(plan).items()):
        read = {p.rows.digest(): p.rows for p in permits if p.sites.includes(site)}
        if read:
            random = np.random.default_rng([plan.seed, number])
            design = Design(list(read.values()), target, site in plan.observational_sites, cuts)
            trials = [synthetic_site(design, random) for _ in labels]
            frames[site] = pd.concat(trials, keys=labels).droplevel(1)
    return frames


def _sites(plan: Plan) -> dict[str, list[str]]:
    """Every site that the plan names, with its trials' labels, and enough others."""
    sites = {name: [""] for options in plan.analyses.values() for name in options.named_sites}
    published = {
        label
        for options in plan.analyses.values()
        if isinstance(options, TwoStage) and options.published
        for label in options.published.studies
    }
    valued = [
        trial
        for options in plan.analyses.values()
        if isinstance(options, TwoStage)
        for values in options.trial_moderators.values()
        for trial in values
        if trial not in published
    ]
    for trial in dict.fromkeys(valued):
        site, _, label = (trial, "", "") if trial in sites else trial.partition("/")
        sites[site] = [*filter(None, sites.get(site, [])), label]
    # A trial with no value would be left out of a meta-regression.
    if not valued:
        unnamed = [o.trial_sites for o in plan.analyses.values() if o.trial_sites.only is None]
        fewest = min((sum(map(each.includes, sites)) for each in unnamed), default=FEWEST_TRIALS)
        names = (name for n in count(1) if (name := f"synthetic_{n}") not in sites)
        sites |= {name: [""] for name in islice(names, max(FEWEST_TRIALS - fewest, 0))}
    return sites


def _write_site(folder: Path, name: str, frame: pd.DataFrame, plan: Plan) -> None:
    """With a site.toml, since a site's name need not be a file's."""
    units = {
        column: variable.unit
        for permit in plan.contract().permits
        for column, variable in [*permit.rows.covariates.items(), *permit.rows.numbers.items()]
        + [
            (name, each)
            for each in filter(None, [permit.rows.outcome])
            for name in (each.exposure or each.column, *each.visits.values())
        ]
        if variable.unit
    }
    variables = {column: {"unit": units[column]} if column in units else {} for column in frame}
    data = {"file": "synthetic.csv"}
    if frame.index.any():
        data["trial"] = "synthetic trial"
    folder.mkdir()
    labelled = {"index": "trial" in data, "index_label": data.get("trial")}
    frame.to_csv(folder / data["file"], lineterminator="\n", **labelled)
    settings = {"name": name, "data": data, "variables": variables}
    (folder / "site.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")


def _clear(out: Path) -> None:
    """A plan is tried many times, so an earlier try gives way. Nothing else does."""
    for path in (out / name for name in _OWN if (out / name).exists()):
        if not (out / MARK).exists() or not _was_synthetic(out):
            raise InputError(f"{path} is not from `demo --plan`. Choose another --out.")
    for path in (out / name for name in _OWN if (out / name).exists()):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _was_synthetic(out: Path) -> bool:
    """Real files, or a real run, may have been put there since."""
    files = {path.name for path in (out / "sites").rglob("*") if path.is_file()}
    simulated = not (out / "journal").exists() or (out / "journal" / "simulation").exists()
    return simulated and files <= {"site.toml", "synthetic.csv"}
