"""A network's rows as the sites signed them, and the total that follows from them.

A member may lie in its row. Scales are therefore medians, and in the total a trial's weight and its
residuals are both held within limits.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from trialweave_numerics.networks import Contrasts, Network, differences, pieces
from trialweave_protocol.layout import OVERALL, has_pseudo_values, pseudo_part
from trialweave_protocol.operations.arms import FEWEST_IN_AN_ARM, ArmScores, CompareArms
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record
from trialweave_protocol.wire import Floats

_LEAST_VARIANCE = 0.5  # of a person in any trial, in squared units
_LARGEST_LOG = 10.0


class SiteRows:
    """Arms go by their names in the plan."""

    def __init__(self, record: Record) -> None:
        self.permit, roster = record.permit(ArmScores), record.roster
        self.rows = rows = self.permit.rows
        assert rows.treatment
        self.arms = list(rows.treatment.named)
        self.answers, self.overviews = record.answers(CompareArms), roster.answering(self.permit)
        self.guarded = {name: roster.standings[name].policy != "open" for name in self.overviews}
        self.sizes = {
            name: np.array(each.analysed(self.guarded[name]))
            for name, each in self.overviews.items()
        }
        self.shown = {name: self.overviews[name].shown for name in self.answers}
        # Their own estimates would be too rough to weigh, so they count through their scores.
        summed = self.permit.small_trials and not (rows.cluster or has_pseudo_values(rows))
        self.small = [
            name
            for name, sizes in self.sizes.items()
            if summed and np.sum(sizes > 0) > 1
            if name not in self.answers or np.sum(sizes >= FEWEST_IN_AN_ARM) < 2
        ]
        self.contrasts: dict[str, Contrasts] = {}
        for name, answer in self.answers.items():
            own, arms = answer.effects.get(OVERALL), [self.arms[a] for a in self.shown[name]]
            if own and name not in self.small and is_covariance(own.covariance, len(arms) - 1):
                self.contrasts[name] = Contrasts(tuple(arms), own.values, own.covariance)

    @property
    def blurred(self) -> list[str]:
        """The trials whose rows a total would sharpen. A lone trial's it would only repeat."""
        names = [name for name in self.contrasts if self.guarded[name]]
        return names if len(names) > 1 else []

    def people(self, name: str) -> Floats:
        return np.asarray(self.sizes[name][list(self.shown[name])], dtype=np.float64).clip(1)

    @cached_property
    def unit(self) -> float:
        """A typical trial's residual standard deviation, or 1 on a log scale."""
        if self.rows.family != "linear":
            return 1.0
        ratios = [
            np.trace(each.covariance) / np.trace(_of_means(self.people(name)))
            for name, each in self.contrasts.items()
        ]
        return float(np.sqrt(np.median(ratios)))

    @cached_property
    def part(self) -> float:
        """One person's in the outcome, in units."""
        if part := pseudo_part(self.rows):
            return max(part / self.unit, 2)
        if self.rows.kind.has_events:
            return 1 / min(self.unit, 1)
        sds = [sd for name in self.contrasts for sd in self.overviews[name].sds if sd]
        return 2 * max(float(np.median(sds or 0)) / self.unit, 1)

    def noise(self, name: str) -> Floats:
        """Roughly, the covariance of the noise in a trial's contrasts, in units."""
        people = self.people(name)
        moves = self.part / people
        if self.rows.family != "linear":
            events = np.array(self.overviews[name].events)[list(self.shown[name])].clip(1)
            others = (people - events).clip(1) if self.rows.family == "logistic" else np.inf
            moves = 1 / events + 1 / others
        return _of_means(moves**-2.0)


def _of_means(people: Floats) -> Floats:
    return Contrasts.of_arms([], np.zeros(len(people)), 1 / people).covariance


def is_covariance(matrix: Floats, width: int) -> bool:
    if matrix.shape != (width, width) or not width or np.diag(matrix).min() <= 0:
        return False
    scales = np.sqrt(np.diag(matrix))
    return bool(np.linalg.eigvalsh(matrix / np.outer(scales, scales))[0] > 1e-9)


def score_of(request: ArmScores, trial: Contrasts, people: Floats) -> tuple[Floats, Floats]:
    """A trial's score for each arm of the rows, and how it moves with the trial's contrasts."""
    assert request.rows.treatment
    design = trial.design(list(request.rows.treatment.named))
    covariance = trial.covariance / request.unit**2
    least = np.linalg.eigvals(np.linalg.solve(_of_means(people), covariance)).real.min()
    held = replace(trial, covariance=covariance * max(_LEAST_VARIANCE / least, 1))
    slopes = design.T @ held.weights(request.tau2)
    residuals = np.append(0, trial.values / request.unit - design @ request.effects)
    residuals = (residuals - np.median(residuals)).clip(-request.limit, request.limit)
    return slopes @ differences(len(residuals)) @ residuals, slopes


def arm_scores(record: Record, permit: Permit, step: int) -> dict[str, Any]:
    sites = SiteRows(record)
    effects, squares, df = dict.fromkeys(sites.arms, 0.0), 0.0, 0
    for piece in pieces(each.arms for each in sites.contrasts.values()):
        arms = [arm for arm in sites.arms if arm in piece]
        network = Network(
            [each for each in sites.contrasts.values() if each.arms[0] in piece], arms
        )
        fit, own = network.fit("reml"), network.heterogeneity.df
        effects |= dict(zip(arms, (fit.effects / sites.unit).tolist(), strict=True))
        squares, df = squares + own * fit.tau2 / sites.unit**2, df + own
    values = np.array(list(effects.values()))
    if sites.rows.family != "linear":
        values = values.clip(-_LARGEST_LOG, _LARGEST_LOG)
    tau2 = squares / max(df, 1) * bool(permit.settings["random"])
    present = {arm for name in sites.blurred for arm in sites.shown[name]}
    present |= {int(arm) for name in sites.small for arm in np.flatnonzero(sites.sizes[name])}
    return {
        "with_rows": sites.blurred,
        "small": sites.small,
        "arms": sorted(present),
        "effects": values.tolist(),
        "tau2": tau2,
        "unit": sites.unit,
        "part": sites.part,
        "limit": 2 / min(sites.part, 2) + 2 * tau2**0.5,
    }
