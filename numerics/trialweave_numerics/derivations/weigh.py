"""Transport's requests about outcomes."""

from typing import Any

import numpy as np

from trialweave_numerics.derivations.membership import fields_of, setting_for
from trialweave_numerics.follow_up import judged_together
from trialweave_numerics.transport.averages import average_request, weigh_request
from trialweave_numerics.transport.regressions import fit_request
from trialweave_numerics.transport.tilting import stated_means
from trialweave_numerics.transport.uncollected import stated_relations
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record


def fit_arms(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    return fields_of(fit_request(setting_for(record, permit), step))


def average_arms(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    return fields_of(average_request(setting_for(record, permit)))


def weigh(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    small = {"small": judged_together(record, permit)}
    return fields_of(weigh_request(setting_for(record, permit))) | small


def weigh_alone(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    """Every site checks this one, so it follows from the opening summaries alone."""
    setting = setting_for(record, permit)
    features, means = setting.features, stated_means(setting)
    known = np.isfinite(means)
    more = known[1 + len(features.centres) :]
    listed = tuple(each for each, kept in zip(features.listed, more, strict=True) if kept)
    return {
        "features": features.model_copy(update={"listed": listed}),
        # At the target's means, so that a trial is carried on the covariates that it has.
        "relations": stated_relations(setting, setting.comparison.target, of_target=False),
        "target_means": means[known],
    }
