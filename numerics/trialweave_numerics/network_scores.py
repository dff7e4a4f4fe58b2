"""From a network's total of scores to its effects, by one step of Newton's method."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trialweave_numerics.meta.solution import LONG_STRIDE
from trialweave_numerics.network_rows import SiteRows
from trialweave_numerics.networks import Contrasts, differences, is_covariance, pieces
from trialweave_numerics.triangles import symmetric
from trialweave_protocol.operations.arms import ArmScores
from trialweave_protocol.wire import Flags, Floats

_LEAST_INFORMATION = 1e-9
_PRIOR_PEOPLE = 20  # what the unit is worth, beside the small trials' own residual variance
_SLOPE_RIDGE = 0.1  # which matters only where the trials are too few to give the slopes
_LONG_STEP = 0.3  # a log ratio's step squared, in standard errors: over twice what it misses by


class Step(NamedTuple):
    """One piece's effects."""

    effects: Contrasts  # with the variance from sampling alone
    noise: Floats
    explained: float  # of the sum of squares


class Block(NamedTuple):
    """The figures of some trials, by the arms that the request has."""

    scores: Floats
    noise: Floats  # their covariance
    weights: Floats  # the information on each pair
    blur: Floats  # its noise
    squares: float

    @classmethod
    def of(cls, values: Floats, noise: Floats, has: Flags) -> "Block":
        """`has` says which arms each trial has. Without both, a pair's information is noise."""
        count = has.shape[1]
        pairs = np.zeros((2, count, count))
        pairs[:, *np.triu_indices(count, 1)] = values[count:-1], noise[count:-1]
        weights, blur = (pairs + pairs.transpose(0, 2, 1)) * (has.T @ has)
        return cls(values[:count], np.diag(noise[:count] ** 2), weights, blur, values[-1])

    def steps(self, arms: Sequence[str], at: Floats, unit: float, evident: float) -> Iterator[Step]:
        """Arms are linked by information of so many times its noise."""
        links = self.weights > np.maximum(evident * self.blur, _LEAST_INFORMATION)
        for piece in pieces([arms[a], arms[b]] for a, b in np.argwhere(links)):
            own = [place for place, arm in enumerate(arms) if arm in piece]
            among, to_first = np.ix_(own, own), differences(len(own))
            information = _laplacian(self.weights[among])
            if not is_covariance(information[1:, 1:], len(own) - 1):
                information = _laplacian((self.weights * links)[among])
            step = to_first @ np.linalg.pinv(information, 1e-12)
            change, covariance = step @ self.scores[own], step @ to_first.T
            values = to_first @ at[own] + change
            yield Step(
                Contrasts(tuple(arms[p] for p in own), unit * values, unit**2 * covariance),
                unit**2 * step @ self.noise[among] @ step.T,
                float(change @ information[1:, 1:] @ change),
            )


class Together:
    """The trials that count by their likelihoods: the small ones, and each group with few events.

    Each group has its own effects. All share the covariates' slopes and any overdispersion.
    """

    def __init__(self, sites: SiteRows, request: ArmScores, total: Floats, noise: Floats) -> None:
        self.sites, self.request, self.linear = sites, request, sites.rows.family == "linear"
        present, self.strides = list(request.arms), [0.0]
        _, *figures = request.unpack(np.array([total, noise]))
        has = [np.array([sites.sizes[name] > 0 for name in request.small])] * bool(request.small)
        has += [np.isin(sites.arms, sites.contrasts[each[0]].arms)[None] for each in request.rare]
        *own, shared = figures[not request.small : 2 + len(request.rare)]
        blocks = [Block.of(f[0], f[1], arms[:, present]) for f, arms in zip(own, has, strict=True)]

        self.slopes, self.overdispersion = np.array(request.slopes), request.overall.overdispersion
        self.dispersion = 1.0
        if request.overdispersion_parts:
            self.overdispersion, self.dispersion = sites.moments.stepped(
                self.overdispersion, *shared[:, -2:]
            )
            self.strides.append(2 * abs(np.log(self.dispersion)))
        blocks = self._at_best_slopes(blocks, shared) if request.slopes else blocks
        arms, at = [sites.arms[arm] for arm in present], np.array(request.start)[present]
        self.steps = [list(each.steps(arms, at, request.overall.unit, 0)) for each in blocks]
        if self.linear:
            sizes = np.array([sites.sizes[name] for name in request.small])
            squares = blocks[0].squares - sum(each.explained for each in self.steps[0])
            fitted = len(self.slopes) + sum(len(each.effects.values) for each in self.steps[0])
            spare = max(sizes.sum() - len(sizes) - fitted, 0)
            self.dispersion = (max(squares, 0) + _PRIOR_PEOPLE) / (spare + _PRIOR_PEOPLE)

    def _at_best_slopes(self, blocks: list[Block], shared: Floats) -> list[Block]:
        """The slopes' uncertainty counts with the scores' noise."""
        width, count = len(self.slopes), len(self.request.arms)
        ends = np.cumsum([width, width * (width + 1) // 2, len(blocks) * count * width])
        (scores, noise), (triangle, blur), (crosses, crossed), _ = np.split(shared, ends, axis=1)
        information = symmetric(triangle, width)[0]
        crosses = crosses.reshape(len(blocks), count, width)
        score, left = scores.copy(), information.copy()
        for block, cross in zip(blocks, crosses, strict=True):
            inverse = np.linalg.pinv(_laplacian(np.maximum(block.weights, block.blur)), 1e-12)
            score -= block.scores @ inverse @ cross
            left -= cross.T @ inverse @ cross
        values, vectors = np.linalg.eigh(left)
        bread = vectors / (values.clip(2 * blur[0] * np.sqrt(width)) + _SLOPE_RIDGE) @ vectors.T
        step = bread @ (score - _SLOPE_RIDGE * self.slopes)
        covariance = bread + bread * noise**2 @ bread
        # A linear model's step is exact, but for the noise in the information.
        reach = np.linalg.norm(step * noise.any() if self.linear else step + 2 * self.slopes)
        if step @ np.linalg.solve(covariance, step) > 2 * width + 2:
            self.strides.append(float(np.linalg.norm(step) * reach))
        self.slopes, further = self.slopes + step, crossed[0] ** 2 * step @ step * np.eye(count)
        return [
            block._replace(
                scores=block.scores - cross @ step,
                noise=block.noise + further + cross @ covariance @ cross.T,
                squares=block.squares - step @ (2 * scores - information @ step),
            )
            for block, cross in zip(blocks, crosses, strict=True)
        ]

    def fell_short(self, further: ArmScores) -> bool:
        """Whether that request starts so far on that its total would matter."""
        step = np.subtract(further.start, self.request.start)
        moved = [
            gap**2 > max(_LONG_STEP * variance**0.5, variance)
            for group in ([] if self.linear else self.steps)
            for effects, noise, _ in group
            for gap, variance in zip(
                effects.design(self.sites.arms) @ step,
                np.diag(effects.covariance + noise),
                strict=True,
            )
        ]
        return max(self.strides) > LONG_STRIDE or any(moved)

    def with_rows(self, rows: dict[str, Contrasts]) -> list[Contrasts]:
        """The rows, with each group as one estimate. An average has only a share of τ²."""
        sites, request, together, left = self.sites, self.request, [], dict(rows)
        for group, steps in zip(request.rare, self.steps[bool(request.small) :], strict=True):
            # Noise can take all of an arm's information, and the rows must then do.
            if steps and len(steps[0].effects.arms) == len(rows[group[0]].arms):
                people = np.array([sites.people(name).sum() for name in group])
                together.append(replace(self._average(steps[0], people), trials=len(group)))
                left = {name: each for name, each in left.items() if name not in group}
        sizes = np.array([sites.sizes[name] for name in request.small])
        for step in self.steps[0] if request.small else ():
            people = sizes[:, np.isin(sites.arms, step.effects.arms)].sum(axis=1)
            together.append(self._average(step, people))
        return [*left.values(), *together]

    def _average(self, step: Step, people: Floats) -> Contrasts:
        covariance = self.dispersion * step.effects.covariance + step.noise
        share = float(people @ people / people.sum() ** 2)
        return replace(step.effects, covariance=covariance, share=share)


def _laplacian(weights: Floats) -> Floats:
    return np.diag(weights.sum(axis=1)) - weights
