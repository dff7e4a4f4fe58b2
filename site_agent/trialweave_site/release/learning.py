"""The people from whom a treatment rule is learnt. The others are held out, to judge it.

Who they are is secret, and nothing is counted of them: their overview follows from the whole
cohort's. A count of their own would be a second look at the whole's, and exact sizes would follow
from the lots, and so from the outcomes.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.policies import LEARNING_SHARE, Policy
from trialweave_site.cohort.cohort import Cohort


def learning_part(whole: Cohort, rows: CohortDefinition) -> Cohort:
    """They keep the whole cohort's chances of treatment."""
    everyone = whole.randomised()
    part = everyone.take(everyone.lot < LEARNING_SHARE).split()
    totals = tuple(np.bincount(part.arm, part.summands, rows.arms).tolist())
    return replace(part, rows=rows, totals=totals)


def expected_overview(whole: Overview, policy: Policy) -> Overview:
    """It is `large` where the whole has twice the people for that, as lots fall unevenly."""

    def part(counts: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(round(count * LEARNING_SHARE) for count in counts)

    counts = "people", "incomplete", "lost", "unobserved", "events"
    changes: dict[str, Any] = {name: part(own) for name in counts if (own := getattr(whole, name))}
    large = whole.large and min(whole.analysed(policy.guarded)) >= 2 * max(policy.smallest_arm, 5)
    changes |= {"strata": tuple(map(part, whole.strata)), "large": large}
    return whole.model_copy(update=changes | {"exact": False, "published": False})
