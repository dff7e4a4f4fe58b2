"""A model from each trial. Left as they are, they are the aggregation "none"."""

from collections.abc import Mapping

import numpy as np

from trialweave.analyses.cate.result import CateTrial, Result
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import Estimate, alterations, difference_measure, nobody_left
from trialweave.analyses.steps import Steps, ask
from trialweave_protocol.messages import Statement
from trialweave_protocol.operations.base import Request
from trialweave_protocol.operations.learn import FitEffect, LocalEffect
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.variables import Rows


def aggregate(options: Cate, rows: Rows, federation: Federation) -> Steps[Result]:
    return (yield from fit_locally(options, rows, federation))[0]


def fit_locally(
    options: Cate, rows: Rows, federation: Federation, request: Request[LocalEffect] | None = None
) -> Steps[tuple[Result, dict[str, Statement]]]:
    """The result of no pooling, and the models as the trials signed them."""
    present, left_out = federation.taking_part(rows, options.trial_sites)
    request = request or FitEffect(rows=rows, learner=options.learner)
    fits = yield from ask(dict.fromkeys(present, request))
    return result_of(options, rows, federation, fits.given, left_out | fits.reasons), fits.signed


def result_of(
    options: Cate,
    rows: Rows,
    federation: Federation,
    fits: Mapping[str, LocalEffect],
    left_out: dict[str, str],
) -> Result:
    if not fits:
        raise nobody_left(left_out)
    sizes = np.array([fit.participants.n for fit in fits.values()])
    shares = sizes / sizes.sum()
    overall = Estimate.of(
        shares @ [fit.average for fit in fits.values()],
        np.square(shares) @ [fit.variance for fit in fits.values()],
    )
    return Result(
        method=options.method,
        aggregation=options.aggregation,
        learner=next(iter(fits.values())).learner,
        measure=difference_measure(rows),
        n=sizes.sum(),
        sites_used=federation.sites_of(fits),
        sites_left_out=left_out,
        warnings=alterations({name: fit.participants for name, fit in fits.items()}),
        estimates={"overall": overall},
        trials={name: _trial(fit) for name, fit in fits.items()},
        models={name: fit.model for name, fit in fits.items()},
        new_setting=[fit.model for fit in fits.values()],
        new_setting_df=len(fits) - 2,
    )


def _trial(fit: LocalEffect) -> CateTrial:
    estimates = {"overall": Estimate.of(fit.average, fit.variance)} if fit.variance else {}
    return CateTrial.of(fit.participants, estimates=estimates, learner=fit.learner)
