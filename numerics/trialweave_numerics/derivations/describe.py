"""What follows from the trials' overviews and descriptions: public axes and the outcome's scale."""

from collections.abc import Iterable

import numpy as np

from trialweave_numerics.terms.axes import pool_axes
from trialweave_protocol.axes import Axis
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record


def public_axes(record: Record, described: Permit | None = None) -> tuple[Axis, ...]:
    """From the answers to one `describe` permit, by default the analysis's first."""
    described = described or record.permit(Describe)
    answers = record.answers(Describe, described)
    return pool_axes(tuple(answers.values()), tuple(described.rows.levels))


def outcome_sd(rows: CohortDefinition, overviews: Iterable[Overview]) -> float | None:
    """The typical SD within arms: the upper median, which one trial cannot shrink."""
    if part := rows.scale.part:
        return part / 2
    levels = (rows.kind.levels(rows, each) for each in overviews if each.large)
    sds = sorted(float(np.sqrt(np.mean(np.square(each.sds)))) for each in levels)
    return (sds[len(sds) // 2] or 1.0) if sds else None


def outcome_centre(rows: CohortDefinition, overviews: Iterable[Overview]) -> float:
    """The median of the large trials' means."""
    means = [
        np.average(rows.kind.levels(rows, each).means, weights=np.maximum(each.people, 1e-9))
        for each in overviews
        if each.large
    ]
    return float(np.median(means or 0))


def weighting(overviews: Iterable[Overview]) -> float:
    """How many people each outcome stands for in the typical trial: the upper median."""
    weights = sorted(each.weighting() for each in overviews) or [1.0]
    return weights[len(weights) // 2]


def smaller_arm(overviews: Iterable[Overview]) -> float:
    """The smaller arm's typical share of a trial, of at least a twentieth."""
    shares = sorted(
        min(each.people) / sum(each.people) for each in overviews if min(each.people) > 0
    )
    return max(shares[(len(shares) - 1) // 2], 0.05) if shares else 0.5
