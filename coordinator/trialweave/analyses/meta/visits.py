"""A repeated outcome's pooled effects over time."""

from collections.abc import Mapping

from trialweave.analyses.meta.result import PooledEstimate
from trialweave.analyses.results import grouped
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.layout import visit_key, visit_models


def over_time(
    rows: CohortDefinition, overall: PooledEstimate, others: Mapping[str, PooledEstimate]
) -> tuple[dict[str, PooledEstimate], list[str]]:
    """By key in order of time, with the chosen visit among the `others`; and any warning."""
    lacking = {key: visit for key, visit in visit_models(rows).items() if key not in others}
    keys = [key for key in map(visit_key, rows.visits) if others and key not in lacking]
    notes = grouped((visit, "Too few people for an effect at visit") for visit in lacking.values())
    return {key: others.get(key, overall) for key in keys}, notes
