"""The hierarchical learner's steered sums: what to ask within the budget, and how to read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Steps
from trialweave_numerics.hierarchical.looks import DIGITS, Figures, Looks, next_columns
from trialweave_numerics.hierarchical.surface import Surface
from trialweave_numerics.hierarchical.working_model import Crowd, Function, Model, Trial
from trialweave_numerics.scores import largest_contrast, shortened
from trialweave_protocol.bases import Term
from trialweave_protocol.operations.losses import Losses
from trialweave_protocol.operations.scores import Coefficients, Fitted, Scores
from trialweave_protocol.permits import Permit
from trialweave_protocol.policies import POLICIES, Policy
from trialweave_protocol.wire import Floats

# Columns are as many as keep the noise at this share of their scores' sampling variance. An error
# in the prognosis only adds noise to the effect, so it can bear more.
TOLERATED = {False: 1.0, True: 0.3}
MOST_COLUMNS = 70
PEOPLE_PER_COLUMN = 30  # whatever the policy
SPREAD = 0.12  # of a person's length, for each of the two figures about their residual
KNOWN_TO = 0.2  # how well the last estimate predicts the log of the residuals' variance
REACHES = (0.3, 0.5, 0.7, 0.85, 0.95, 1.0)  # as quantiles of people's lengths
NOVEL_IN_A_TRIAL = 0.15


class Residuals(NamedTuple):
    """Huber's estimator, as the last sum showed it. A binary outcome's are never clipped."""

    scale: float = 1.0
    clip: float = 1.0
    inside: float = 1.0  # the share of people within the clip
    held: bool = False  # whether the clip stays put, since one long tail would draw it in

    @property
    def squares(self) -> float:
        """The clipped residuals' mean square."""
        return self.inside**2


@dataclass
class Steering:
    federation: Federation
    crowd: Crowd
    trials: dict[str, Trial]  # those with a fit of their own
    allocation: Function  # that all trials share
    residuals: Residuals
    calls: int = 0

    def look(
        self, looks: Looks, shared: Model, contrasted: bool, wanted: Sequence[Term], share: float
    ) -> Steps[None]:
        """One masked total, along what is still unknown of the `wanted` terms."""
        crowd, permit = self.crowd, self.federation.permit(Scores, masked=True)
        budget = self._budget(crowd, contrasted, share, self.federation.roster.policy(permit))
        terms = list(dict.fromkeys([*looks.terms, *wanted]))
        places = {term: place for place, term in enumerate(terms)}
        design, weights = crowd.heights.design(terms), crowd.weights(contrasted)
        centred = crowd.centred(design, weights) * np.sqrt(weights / weights.sum())[:, None]
        earlier = np.pad(looks.loadings, ((0, len(terms) - len(looks.terms)), (0, 0)))
        most = _columns(crowd, budget * TOLERATED[contrasted])
        loadings = next_columns(
            centred.T @ centred, earlier, looks.blur, [places[term] for term in wanted], most
        )
        if not loadings.size:
            return
        loadings[0] = -(weights @ design[:, 1:] / weights.sum() @ loadings[1:]).round(DIGITS)
        used = loadings.any(axis=1) | (np.arange(len(terms)) < len(looks.terms))
        terms, loadings = [t for t, use in zip(terms, used, strict=True) if use], loadings[used]
        columns = _emphasised(design[:, used] @ loadings, crowd)

        reach, step, self.calls = _reach(columns, budget), self.calls, self.calls + 1
        request = self.request(permit, shared, self.trials, terms, loadings, contrasted, reach)
        spread = 0.0 if crowd.bounded else SPREAD * request.length
        length = float(np.hypot(request.length, np.sqrt(2) * spread))
        changes = {"step": step, "share": share, "spread": spread, "length": length}
        asked, count = self.residuals, loadings.shape[1]
        values, noise = yield from self.federation.steer(request.model_copy(update=changes))
        now = asked
        if spread:
            now = self.residuals = _measured(
                asked, crowd, values[count:] / spread, noise[0] / spread
            )
        unit = asked.scale / now.inside
        sums, variance = values[:count] * unit, now.scale**2
        look = crowd.look(
            shortened(columns, reach), sums, contrasted, variance, (noise[0] * unit) ** 2
        )
        looks.add(look, terms, loadings)

    def deviations(
        self, shared: Model, surface: Surface, share: float
    ) -> Steps[dict[str, Figures]]:
        """From each trial in the clear, along the columns that its own fit did not measure."""
        permit, requests, seen = self.federation.permit(Scores, masked=False), {}, {}
        for name, trial in self.trials.items():
            assert trial.own
            crowd = Crowd([trial], len(trial.chance))
            crowd.follow(shared)
            policy = POLICIES[self.federation.roster.standings[name].policy]
            budget, weights = self._budget(crowd, True, share, policy), crowd.weights(True)
            own = trial.own.effect.basis.terms
            terms, width = [*own, *surface.posterior.terms], len(surface.columns)
            spanned = np.pad(np.eye(len(own)), ((0, len(surface.loadings)), (0, width)))
            spanned[len(own) :, len(own) :] = surface.loadings
            design = trial.heights.design(terms)
            scaled = design @ spanned * np.sqrt(weights / (weights.sum() + 1e-300))[:, None]
            loadings = spanned @ next_columns(
                scaled.T @ scaled,
                np.eye(len(own) + width)[:, : len(own)],
                np.full(len(own), 1e-9),
                range(len(own) + 1, len(own) + width),
                _columns(crowd, budget * TOLERATED[False] / 2),
                NOVEL_IN_A_TRIAL,
            )
            if loadings.size:
                loadings = loadings.round(DIGITS + 1)
                reach = _reach(columns := _emphasised(design @ loadings, crowd), budget)
                request = self.request(permit, shared, {name: trial}, terms, loadings, True, reach)
                requests[name] = request.model_copy(update={"share": share})
                seen[name] = crowd, shortened(columns, reach)
        figures, unit = {}, self.residuals.scale / self.residuals.inside
        for name, (values, noise) in (yield from self.federation.steer_each(requests)).items():
            (crowd, columns), variance = seen[name], self.residuals.scale**2
            look = crowd.look(columns, values * unit, True, variance, (noise[0] * unit) ** 2)
            figures[name] = Looks(crowd.information(True), [look]).whitened(None)
        return figures

    def _budget(self, crowd: Crowd, contrasted: bool, share: float, policy: Policy) -> float:
        """The number of columns at which the noise would equal their sampling variance."""
        squares = crowd.variance / crowd.unit**2 * self.residuals.squares / self.residuals.clip**2
        if contrasted:
            squares = squares * crowd.contrast_variance / largest_contrast(crowd.chance) ** 2
        return float(min(policy.mu**2 * share, 1e9) * (crowd.people @ squares))

    def request(
        self,
        permit: Permit,
        shared: Model,
        trials: dict[str, Trial],
        leading: Sequence[Term],
        loadings: Floats,
        contrasted: bool,
        reach: float,
    ) -> Scores:
        terms, places = list(leading), {term: place for place, term in enumerate(leading)}

        def listed(function: Function) -> Coefficients:
            pairs = []
            for term, value in zip(function.terms, function.coefficients.tolist(), strict=True):
                if value:
                    if places.setdefault(term, len(terms)) == len(terms):
                        terms.append(term)
                    pairs.append((places[term], float(f"{value:.10g}")))
            return tuple(pairs)

        def fitted(
            model: Model, allocation: Function, scale: float, losses: Losses | None
        ) -> Fitted:
            prognosis, effect, shift = map(listed, (*model, allocation))
            return Fitted(
                prognosis=prognosis, effect=effect, allocation=shift, scale=scale, losses=losses
            )

        rest = next((each.losses for each in self.crowd.trials if each.own is None), None)
        own = {name: fitted(t.gap, t.allocation, t.spread, t.losses) for name, t in trials.items()}
        limits, _, log_spread, relative = self.crowd.family
        common = fitted(shared, self.allocation, self.residuals.scale, rest)
        return Scores(
            rows=permit.rows,
            masked=permit.masked,
            share=1,
            length=reach * self.residuals.clip,
            shared=common.model_copy(update={"log_spread": listed(log_spread)}),
            ceiling=limits[1] if limits and not self.crowd.bounded else None,
            relative=relative,
            own=own,
            terms=tuple(terms),
            loadings=loadings.tolist(),
            contrasted=contrasted,
            reach=reach,
            clip=self.residuals.clip,
        )


def _emphasised(columns: Floats, crowd: Crowd) -> Floats:
    return columns * crowd.emphasis[:, None]


def _columns(crowd: Crowd, affordable: float) -> int:
    return int(min(affordable, crowd.people.sum() / PEOPLE_PER_COLUMN, MOST_COLUMNS))


def _reach(columns: Floats, budget: float) -> float:
    """Shortening people's columns costs precision and saves noise. This balances the two."""
    lengths = np.linalg.norm(columns, axis=1) + 1e-9
    reaches = np.quantile(lengths, REACHES)
    kept = np.minimum(lengths, reaches[:, None])
    variances = np.mean(kept**2, axis=1) + reaches**2 * columns.shape[1] / budget
    return float(f"{reaches[np.argmin(variances / np.mean(kept * lengths, axis=1) ** 2)]:.3g}")


def _measured(asked: Residuals, crowd: Crowd, sums: Floats, noise: float) -> Residuals:
    """The scale becomes the SD that Huber's estimator has, as far as the noise lets that show."""
    people = crowd.people.sum()
    inside, squares = sums / people
    noise /= people
    inside = asked.inside + (inside - asked.inside) / (1 + (noise / 0.1) ** 2)
    inside = float(np.clip(inside, 0.3, 1))
    expected = asked.squares / asked.clip**2
    squares = expected + (squares - expected) / (1 + (noise / expected / KNOWN_TO) ** 2)
    ratio = np.sqrt(max(squares, noise, 0.01 * expected)) * asked.clip / inside
    clip = asked.clip / float(ratio) if asked.held else asked.clip
    return Residuals(asked.scale * float(ratio), clip, inside, asked.held)
