"""Each request for a meta-analysis's scores, from the trials' rows and the totals so far."""

from typing import Any, cast

import numpy as np

from trialweave_numerics.derivations import derive
from trialweave_numerics.follow_up import judged_together
from trialweave_numerics.meta.evidence import Evidence
from trialweave_numerics.meta.model import Model
from trialweave_numerics.meta.solution import Solution
from trialweave_numerics.meta.solving import solve
from trialweave_numerics.meta.units import Units
from trialweave_protocol.layout import REGRESSED, model_names, visit_models
from trialweave_protocol.noise import total_noise
from trialweave_protocol.operations.products import Gauge, Point, RegressionScores
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import OVERALL_FIGURES
from trialweave_protocol.record import Record


def gauge(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    """A model of all trials starts from a rough one, if there are people enough to give that."""
    rows, roster = permit.rows, record.roster
    room = roster.policy(permit).room(roster.without_largest_site(permit)) + OVERALL_FIGURES
    figures = Gauge(rows=rows, slopes=True).about_outcome()
    # Who had any event says little of a count's or a level's effect.
    wanted = bool(rows.terms) or (rows.kind.is_whole and rows.family != "linear")
    return {"slopes": wanted and figures <= room}


def regression_scores(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    evidence, points = Evidence.of(record), list[Point]()
    for name, model in totalled(record).items():
        fit, overdispersion = model.start, None
        if step:
            latest = solutions(record, step - 1)[name]
            fit, overdispersion = latest.fit, latest.overdispersion
        point = Units(model, overdispersion).point(fit)
        points.append(point.model_copy(update={"own_slopes": not step and model.lacks_slopes}))
    return {
        "means": evidence.means,
        "spreads": evidence.spreads,
        "points": points,
        "small": judged_together(record, permit),
        "restored": evidence.restored,
    }


def models(record: Record) -> dict[str, Model]:
    if models not in record.memory:
        evidence = Evidence.of(record)
        regressed = bool(evidence.method.trial_values or evidence.rows.model.averaged)
        names = [*model_names(evidence.rows), *[REGRESSED] * regressed]
        own = {name: Model(evidence, name) for name in names}
        every = own | {
            name: Model(evidence, name)
            for name in visit_models(evidence.rows)
            if _attended(evidence, name)
        }
        # Too few people for an effect at every visit still give the one that was chosen.
        roster, permit = record.roster, evidence.permit
        room = roster.policy(permit).room(roster.people_in(permit))
        figures = sum(len(model.stack.fixed) for model in every.values())
        record.memory[models] = every if figures <= room + OVERALL_FIGURES else own
    return cast(dict[str, Model], record.memory[models])


def _attended(evidence: Evidence, visit: str) -> bool:
    """Unless the trials have shown that none has an effect there."""
    given = [evidence.effects(name, visit) for name in evidence.trials]
    return any(each is None or each.covariance.any() for each in given)


def totalled(record: Record) -> dict[str, Model]:
    """The models that need a total. Under `open` the rows alone often give the answer."""
    return {
        name: model
        for name, model in models(record).items()
        if model.evidence.guarded
        or not (model.stack.own_fits or (model.exact and model.linear and not model.stack.robust))
    }


def solutions(record: Record, step: int) -> dict[str, Solution]:
    """By model, once a step's total is in the record."""
    if (key := (solutions, step)) not in record.memory:
        permit = record.permit(RegressionScores)
        request = derive(record, permit, step)
        figures = np.array(
            [record.total(permit, step), total_noise(request, permit, record.roster)]
        )
        ends = np.cumsum([sum(map(len, point.parts(False))) for point in request.points])
        earlier = solutions(record, step - 1) if step else {}
        record.memory[key] = {
            name: solve(models(record)[name], point, own[0], own[1], earlier.get(name))
            for point, own in zip(request.points, np.split(figures, ends, axis=1), strict=False)
            for name in [point.form.name]
        }
    return cast(dict[str, Solution], record.memory[key])
