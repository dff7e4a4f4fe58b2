"""The steps towards transport's weights, and the score by which overlap is judged."""

from typing import Any

import numpy as np

from trialweave_numerics.transport.setting import Setting, setting_of
from trialweave_numerics.transport.tilting import tilt_request
from trialweave_numerics.transport.uncollected import shared_fields
from trialweave_protocol.operations.base import FixedRequest
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record

_FEWEST = 10  # people, by whom each share is drawn towards both populations' share together


def setting_for(record: Record, permit: Permit) -> Setting:
    setting = setting_of(record, permit.settings.get("within"))
    if not setting.enough:
        raise ValueError("the trials or the target have too few people")
    return setting


def fields_of(request: FixedRequest[Any]) -> dict[str, Any]:
    return {name: getattr(request, name) for name in request.derived}


def tilt(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    return fields_of(tilt_request(setting_for(record, permit), not permit.rows.treatment, step))


def relate(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    fields = shared_fields(setting_for(record, permit), not permit.rows.treatment, related=False)
    if not fields["relations"]:
        raise ValueError("no site lacks a covariate")
    return fields


def tally(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    """The log density ratio if terms were independent, with normal measurements."""
    setting = setting_for(record, permit)
    comparison, features, parts = setting.comparison, setting.features, []
    # Where a term's own 0 and 1 lie, once it is standardised.
    origin = comparison.in_own_units(features.centres)
    unit = comparison.in_own_units(features.scales, centred=False)
    zero, one = -origin / unit, (1 - origin) / unit
    sides = comparison.target, comparison.trials
    both = np.average([comparison.in_own_units(p.means) for p in sides], 0, [p.n for p in sides])
    for people in sides:
        deviations = np.maximum(people.deviations, 0.1 * comparison.spreads) / features.scales
        means, precision = (people.means - features.centres) / features.scales, deviations**-2
        normal = [(np.log(precision) - precision * means**2) / 2, precision * means, -precision / 2]
        shares = people.n * comparison.in_own_units(people.means) + _FEWEST * both
        shares = (shares / (people.n + _FEWEST)).clip(1e-3, 1 - 1e-3)
        slopes = np.log(shares / (1 - shares)) / (one - zero)
        indicated = [np.log(1 - shares) - slopes * zero, slopes, 0 * one]
        parts.append(np.where(comparison.measured, normal, indicated))
    # Rare levels' shares differ by chance, which is no failure of overlap.
    constants, slopes, bends = np.nan_to_num(parts[0] - parts[1]) * ~setting.rare
    shared = shared_fields(setting, not permit.rows.treatment, related=False)
    return shared | {"constant": constants.sum(), "slopes": slopes, "bends": bends}
