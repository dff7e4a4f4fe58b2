"""One covariate's shapes, their near variants and their prior weights, from its public axis."""

from collections.abc import Iterable
from functools import cached_property
from itertools import combinations
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from trialweave_numerics.terms.axes import typical_values
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Curve, Factor, Levels, Ramp, Term
from trialweave_protocol.wire import Floats

CUTS = (0.07, 0.15, 0.27, 0.38, 0.5, 0.62, 0.73, 0.85, 0.93)
BENDS = (0.15, 0.32, 0.5, 0.68, 0.85)
SLOPES = ((0.05, 0.35), (0.2, 0.5), (0.35, 0.65), (0.5, 0.8), (0.65, 0.95), (0.15, 0.85))
WINDOWS = ((0.12, 0.88), (0.25, 0.75), (0.37, 0.63), (0.15, 0.5), (0.5, 0.85))
CURVE_KNOTS = (0, 0.02, 0.06, 0.12, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.88, 0.94, 0.98, 1)
HUMPS, HUMP_WIDTH = (0.25, 0.37, 0.5, 0.63, 0.75), 0.25  # an effect may peak in mid-range
TAIL = 1.5  # where a long one starts, in spans of the middle 70%: three SDs of a normal covariate
# An end of the range is a spike if this share has it, and so many times those at the next value.
SPIKE_SHARE, SPIKE_HEIGHT = 0.1, 3
WINDOW = (0.0, 1.0, 1.0, 0.0)
# A shape's share of its covariate's prior weight.
LINE_WEIGHT, CURVE_WEIGHT, BLANK_WEIGHT = 0.3, 0.04, 0.1
STEP_WEIGHT, BEND_WEIGHT, RAMP_WEIGHT = 0.03, 0.02, 0.008


class Shapes:
    """One covariate's shapes: `lines` and `bows` are the plainest, `catalogue` has them all."""

    def __init__(self, covariate: int, axis: Axis) -> None:
        self.covariate, self.axis = covariate, axis
        self.typical = typical_values(axis)
        self.knots: list[float] = sorted(set(axis.quantiles))
        self.lines: list[Factor] = []
        self.bows: list[Factor] = []
        self.scores: list[Factor] = []  # normal scores, for a number with a long tail
        self.humps: list[Factor] = []  # not in the catalogue, since they mislead a stepwise search
        self.spikes: list[Ramp] = []  # steps that set apart a crowded end, such as "none"
        self._variants: dict[Factor, list[Factor]] = {}
        self._ramps: dict[tuple[float, float, bool], Ramp] = {}
        others = self._category_shapes() if axis.levels else self._number_shapes()
        if axis.blanks:
            others.append(Levels(covariate=covariate, levels=(), blank=True))
        plainest = [*self.lines, *self.scores, *self.bows]
        self.catalogue = list(dict.fromkeys([*plainest, *others, *self.spikes]))

    def catalogue_at(self, values: Floats) -> NDArray[np.float32]:
        """Every shape, less its mean. All are straight between the knots, so one search serves."""
        grid, heights, rises = self._table
        held = values.clip(grid[1], grid[-1])
        piece = np.searchsorted(grid, held)  # a missing value comes after the last
        back = (grid.take(piece, mode="clip") - held) / np.diff(grid).take(piece - 1, mode="clip")
        back = np.nan_to_num(back).astype(np.float32)
        design = heights.take(piece, axis=0) - back[:, None] * rises.take(piece, axis=0)
        design -= np.ones_like(back) @ design / max(len(design), 1)
        return design

    @cached_property
    def _table(self) -> tuple[Floats, NDArray[np.float32], NDArray[np.float32]]:
        """The knots and a point beyond each end; the heights there, and the rises up to there."""
        knots = self.knots or list(range(self.axis.levels)) or [0]
        margin = 1 + max(map(abs, knots))
        grid = np.array([knots[0] - margin, *knots, knots[-1] + margin], dtype=np.float64)
        points = np.r_[grid, np.nan, grid[0], grid[:-1] + np.diff(grid) / 2, np.nan]
        table = np.reshape([each.evaluate(points) for each in self.catalogue], (-1, len(points)))
        heights, halfway = np.split(table.T, 2)
        return (
            grid,
            heights.astype(np.float32, "C"),
            (2 * (heights - halfway)).astype(np.float32, "C"),
        )

    def _category_shapes(self) -> list[Factor]:
        count = self.axis.levels
        if count == 2:
            self.lines = [Curve(covariate=self.covariate, knots=(0, 1), heights=(-1, 1))]
            return [self.levels([1])]
        self.lines = [self.levels([level]) for level in range(count if count > 1 else 0)]
        # Levels are often listed in order, so runs of them are worth a look.
        groups = [tuple(range(end)) for end in range(2, count - 1)]
        groups += list(combinations(range(count), 2)) if 3 < count <= 7 else []
        return [self.levels(group) for group in groups]

    def _number_shapes(self) -> list[Factor]:
        if not self.knots:
            return []
        ends = np.array([self.knots[0], self.knots[-1]])
        self.lines = [self._curve(ends, ends)]
        spans = [(cut, cut) for cut in CUTS]
        if len(np.unique(self.typical)) <= 2:
            cut = max(
                (knot for knot in self.knots if knot < self.typical[-1]), default=self.knots[0]
            )
            return [self.ramp(cut, cut)]
        shares = np.unique(self.typical, return_counts=True)[1] / len(self.typical)
        for end, beside, cut in ((0, 1, self.knots[0]), (-1, -2, self.knots[-2])):
            if shares[end] >= max(SPIKE_SHARE, SPIKE_HEIGHT * shares[beside]) and not (
                self.spikes and self.spikes[0].low == cut
            ):
                self.spikes += [self.ramp(cut, cut)]
        spans += [*SLOPES, *((bend, 1) for bend in BENDS), *((0, bend) for bend in BENDS)]
        ramps = [self.ramp(self._at(low), self._at(high)) for low, high in spans]
        knots = np.unique([self._at(share) for share in CURVE_KNOTS])
        ranks = np.interp(knots, self.typical, np.linspace(0, 1, len(self.typical)))
        centred = knots - self.typical.mean()
        # Powers of a skewed number would describe only its few largest values.
        reach = TAIL * (self._at(0.85) - self._at(0.15)) or np.inf
        if np.abs(np.quantile(self.typical, [0.02, 0.98]) - self._at(0.5)).max() > reach:
            normal = NormalDist().inv_cdf
            heights = [normal(rank) for rank in np.clip(ranks, 0.005, 0.995)]
            self.scores = [self._curve(knots, np.array(heights))]
        tempered = np.clip(centred, -reach, reach)
        self.bows = [self._curve(knots, tempered**2)]
        curves = [ranks, np.abs(centred), tempered**3, np.sin(2 * np.pi * ranks)]
        curves += [np.cos(waves * np.pi * ranks) for waves in (2, 3, 4)]
        humps = [np.exp(-np.square((ranks - peak) / HUMP_WIDTH)) for peak in HUMPS]
        self.humps = [self._curve(knots, each) for each in (*humps, np.sin(3 * np.pi * ranks))]
        if self.typical[0] > 0:
            curves.append(np.log(np.maximum(knots, self.typical[0])))
        edges = np.searchsorted(self.knots, [[self._at(end) for end in ends] for ends in WINDOWS])
        windows = [each for start, end in edges.tolist() for each in self._window(start, end)]
        return [*ramps, *(self._curve(knots, heights) for heights in curves), *windows]

    def _window(self, start: int, end: int) -> list[Factor]:
        """1 between two knots and 0 beyond their neighbours, if there is room for that."""
        if not 0 < start < end < len(self.knots) - 1:
            return []
        knots = tuple(self.knots[place] for place in (start - 1, start, end, end + 1))
        return [Curve(covariate=self.covariate, knots=knots, heights=WINDOW)]

    def _window_variants(self, window: Curve) -> list[Factor]:
        start, end = np.searchsorted(self.knots, window.knots[1:3]).tolist()
        moves = [way * move for move in self._moves() for way in (-1, 1)]
        edges = [
            each
            for move in moves
            for each in ((start + move, end), (start, end + move), (start - move, end + move))
        ]
        return [each for edge in edges for each in self._window(*edge)]

    def _moves(self) -> list[int]:
        return sorted({max(round(len(self.knots) * share), 1) for share in (0.012, 0.04, 0.1)})

    def _at(self, share: float) -> float:
        return self.axis.quantiles[round(share * (len(self.axis.quantiles) - 1))]

    def levels(self, levels: Iterable[int], blank: bool = False) -> Levels:
        return Levels(covariate=self.covariate, levels=tuple(sorted(levels)), blank=blank)

    def _curve(self, knots: Floats, heights: Floats) -> Curve:
        centred = heights - np.interp(self.typical, knots, heights).mean()
        scaled = np.round(centred / (np.abs(centred).max() or 1.0), 4)
        return Curve(
            covariate=self.covariate, knots=tuple(knots.tolist()), heights=tuple(scaled.tolist())
        )

    def ramp(self, low: float, high: float, falling: bool = False) -> Ramp:
        """A missing number gets the ramp's mean height."""
        if (low, high, falling) not in self._ramps:
            ramp = Ramp(covariate=self.covariate, low=low, high=high, falling=falling)
            mean = round(float(ramp.evaluate(self.typical).mean()), 2)
            self._ramps[low, high, falling] = ramp.model_copy(update={"missing": mean})
        return self._ramps[low, high, falling]

    def comb(self) -> list[Term]:
        """Steps at ever finer quantiles, with the catalogue among them."""
        coarse: list[Term] = [(shape,) for shape in self.catalogue]
        if not self.knots:
            return coarse
        fine = [self._at(share) for share in np.linspace(0, 1, 41)[1:-1]]
        steps: list[Term] = [(self.ramp(at, at),) for at in (*fine[1::2], *fine[::2])]
        return [*steps[:19], *coarse, *steps[19:]]

    def quartile_cuts(self) -> list[Factor]:
        """Steps at the median and then near the quartiles; none for a category."""
        cuts = [self._at(share) for share in (0.5, 0.27, 0.73) if self.knots]
        return [self.ramp(cut, cut) for cut in dict.fromkeys(cuts)]

    def sign(self, cut: float) -> list[Factor]:
        """−1 up to a knot and 1 from the next, if there is room for that.

        A product of two is an effect that reverses, for which steps would need three terms.
        """
        place = int(np.searchsorted(self.knots, cut))
        if not 0 < place < len(self.knots) - 2:
            return []
        knots = tuple(self.knots[place : place + 2])
        return [Curve(covariate=self.covariate, knots=knots, heights=(-1, 1))]

    def signs_near(self, factor: Factor) -> list[Factor]:
        """Those that a factor of a product may stand for."""
        if not self.knots or isinstance(factor, Levels) or self._is_sign(factor):
            return []
        if isinstance(factor, Ramp):
            return self.sign((factor.low + factor.high) / 2)
        return [sign for share in (0.5, 0.38, 0.62) for sign in self.sign(self._at(share))]

    def _is_sign(self, factor: Factor) -> bool:
        return isinstance(factor, Curve) and factor.heights == (-1, 1) and factor not in self.lines

    def _sign_variants(self, sign: Curve) -> list[Factor]:
        place = int(np.searchsorted(self.knots, sign.knots[0]))
        moved = [place + way * move for move in self._moves() for way in (-1, 1)]
        cuts = [self.knots[each] for each in moved if 0 < each < len(self.knots)]
        steps = [self.ramp(sign.knots[0], sign.knots[0], falling) for falling in (False, True)]
        return [*(each for cut in cuts for each in self.sign(cut)), *steps, *self.lines]

    def bands(self, factor: Factor) -> tuple[int, ...]:
        """The two overlapping fifths of the axis in which a step lies; none for another shape."""
        if not isinstance(factor, Ramp) or factor.low < factor.high:
            return ()
        tenth = int(10 * np.searchsorted(self.typical, factor.low, "right") / len(self.typical))
        return tenth, tenth + 1

    def complement(self, factor: Factor) -> Factor:
        if isinstance(factor, Ramp):
            return self.ramp(factor.low, factor.high, not factor.falling)
        if isinstance(factor, Levels) and self.axis.levels:
            others = set(range(self.axis.levels)) - set(factor.levels)
            return self.levels(others, self.axis.blanks and not factor.blank)
        return factor

    def variants(self, factor: Factor) -> list[Factor]:
        """The shapes one move away from `factor`, the most promising first."""
        if factor not in self._variants:
            if isinstance(factor, Ramp):
                found = self._ramp_variants(factor)
            elif isinstance(factor, Levels) and self.axis.levels:
                toggled = (set(factor.levels) ^ {level} for level in range(self.axis.levels))
                found = [self.levels(s) for s in toggled if 0 < len(s) < self.axis.levels]
                found += self.lines[: self.axis.levels == 2]
            elif isinstance(factor, Curve) and factor.heights == WINDOW:
                found = self._window_variants(factor)
            elif isinstance(factor, Curve) and self._is_sign(factor):
                found = self._sign_variants(factor)
            else:
                found = self._curve_variants()
            self._variants[factor] = [each for each in dict.fromkeys(found) if each != factor]
        return self._variants[factor]

    def _curve_variants(self) -> list[Factor]:
        if not self.knots:
            return [self.levels([level]) for level in range(self.axis.levels)]
        spans = [(0, 1), (0.5, 1), (0, 0.5), (0.15, 0.85), (0.5, 0.5)]
        ramps = [
            self.ramp(self._at(low), self._at(high), falling)
            for low, high in spans
            for falling in (False, True)
        ]
        return [*(each for each in self.catalogue if isinstance(each, Curve)), *ramps]

    def _ramp_variants(self, ramp: Ramp) -> list[Factor]:
        last = len(self.knots) - 1
        low, high = (
            min(int(end), last) for end in np.searchsorted(self.knots, [ramp.low, ramp.high])
        )
        middle = (low + high) // 2
        spans = []
        for move in self._moves():
            if low > 0 and high < last:
                spans += [(low - move, high - move), (low + move, high + move)]
                spans += [(low - move, high + move), (low + move, high - move)]
            if high > low:
                spans += [(low - move, high), (low + move, high)]
                spans += [(low, high - move), (low, high + move)]
        spans += [(middle, middle), (low, last), (0, high)]
        inside = [(max(start, 0), min(end, last)) for start, end in spans]
        found: list[Factor] = [
            self.ramp(self.knots[start], self.knots[end], ramp.falling)
            for start, end in inside
            if start < end or 0 < start == end < last
        ]
        if self.axis.blanks:
            found += [ramp.model_copy(update={"missing": height}) for height in (0.0, 1.0)]
        return [*found, *self.lines]

    def weight(self, factor: Factor) -> float:
        if isinstance(factor, Levels):
            if not factor.levels:
                return BLANK_WEIGHT
            size = min(len(factor.levels), self.axis.levels - len(factor.levels))
            return 0.6 / max(self.axis.levels, 2) ** min(max(size, 1), 1.7)
        if isinstance(factor, Curve):
            if factor.heights == WINDOW:
                return RAMP_WEIGHT
            return LINE_WEIGHT if factor in (self.scores or self.lines) else CURVE_WEIGHT
        if factor.low == factor.high:
            if any(factor.low == spike.low for spike in self.spikes):
                return LINE_WEIGHT  # it is a yes or no, written as a number
            return max(STEP_WEIGHT, 0.5 / len(self.knots))
        inside = self.knots[0] < factor.low and factor.high < self.knots[-1]
        return RAMP_WEIGHT if inside else BEND_WEIGHT
