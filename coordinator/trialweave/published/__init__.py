"""Tables of published results, read once and kept in the coordinator's copy of the plan."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from trialweave.published.effects import Sheet
from trialweave.published.networks import read_network
from trialweave.published.studies import read_studies
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.meta import MetaAnalysis
from trialweave_protocol.plan.network import Network
from trialweave_protocol.plan.published import Published


def without_frames(plan: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, pd.DataFrame]]:
    """A dictionary plan with text for each `table`, and the data frames that were there."""
    analyses, frames = plan.get("analyses"), {}
    if not isinstance(analyses, Mapping):
        return plan, {}
    analyses = dict(analyses)
    for name, options in analyses.items():
        table = options.get("table") if isinstance(options, Mapping) else None
        if isinstance(table, pd.DataFrame):
            frames[name], analyses[name] = table, {**options, "table": "the table"}
        elif isinstance(table, Path):
            analyses[name] = {**options, "table": str(table)}
    return {**plan, "analyses": analyses}, frames


def table_paths(plan: Plan, folder: Path) -> dict[str, Path]:
    """By analysis. `folder` is the plan's."""
    return {
        name: folder / options.table
        for name, options in plan.analyses.items()
        if isinstance(options, MetaAnalysis) and options.table
    }


def _read(source: Path | pd.DataFrame, options: MetaAnalysis, plan: Plan) -> Published:
    sheet = Sheet.read(source, options, alone=options.rows(plan).treatment is None)
    if isinstance(options, Network):
        return read_network(sheet, options, plan)
    return read_studies(sheet, options, plan)


def with_tables(plan: Plan, sources: Mapping[str, Path | pd.DataFrame]) -> Plan:
    analyses = dict(plan.analyses)
    for name, options in plan.analyses.items():
        if isinstance(options, MetaAnalysis):
            published = None
            if name in sources:
                published = _read(sources[name], options, plan)
            analyses[name] = options.model_copy(update={"published": published})
    return plan.model_copy(update={"analyses": analyses})
