"""Whether any covariate modifies the effect: scores within trials, on terms that the plan fixes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, groupby, zip_longest
from math import prod
from typing import Self

import numpy as np

from trialweave_numerics.hierarchical.calibration import Calibration
from trialweave_numerics.hierarchical.looks import Figures, Look, Looks, from_scores
from trialweave_numerics.hierarchical.spread import log_spread, spread_of
from trialweave_numerics.hierarchical.working_model import Crowd, Function
from trialweave_numerics.interactions import no_interaction_p
from trialweave_numerics.terms.library import TermLibrary, covariates_of
from trialweave_numerics.triangles import symmetric
from trialweave_protocol.bases import Curve, Factor, Levels, Term
from trialweave_protocol.operations.surfaces import CLIPS, MOST_CROSSED, TAIL_FIGURES, SumModeration
from trialweave_protocol.wire import Flags, Floats

MOST_PAIRED_LINES = 12
MOST_TESTED = 120
PEOPLE_PER_LINE, PEOPLE_PER_TERM = 22, 35
# In SDs. A clip that moves the mean residual by so much flattens a proportional effect as much.
LOPSIDED = 0.1
BEYOND_VARIANCE = 0.005  # a person's, in what lies beyond the clip by arm, if tails are long
SLIPS = 0.002  # of the people


def tested_terms(library: TermLibrary, people: int, curves: bool) -> list[Term]:
    """Lines, and while there is room: spikes, squares, products of two lines, and any `curves`."""
    pairs = combinations([line for (line,) in library.plain[:MOST_PAIRED_LINES]], 2)
    products = [pair for pair in pairs if len(set(covariates_of(pair))) == 2]
    # Each covariate has a turn before any category has a second, whatever the plan's order.
    turns = zip_longest(*(list(own) for _, own in groupby(features(library), covariates_of)))
    lines = [line for turn in turns for line in turn if line][: people // PEOPLE_PER_LINE]
    most = max(len(lines), people // PEOPLE_PER_TERM)
    combs = zip_longest(*(shapes.comb()[1:19:2] for shapes in library.shapes if shapes.bows))
    steps = dict.fromkeys(step for turn in combs for step in turn if step and curves)
    terms = [*lines, *library.spikes, *library.bows, *products, *steps]
    return list(dict.fromkeys(terms))[: min(most, MOST_TESTED)]


def untested_covariates(library: TermLibrary, tested: Sequence[Term]) -> list[int]:
    """Those with a line or level for which the test has no room."""
    return sorted({line[0].covariate for line in set(features(library)) - set(tested)})


def crossed_terms(library: TermLibrary, tested: Sequence[Term]) -> list[Term]:
    """The terms whose cross-products are summed, which show how the covariates go together."""
    return list(dict.fromkeys([*tested, *features(library)]))[:MOST_CROSSED]


def features(library: TermLibrary) -> list[Term]:
    """For each covariate: whether it is missing, and its line or all but its commonest level."""
    found: list[Factor] = []
    for shapes in library.shapes:
        own = shapes.scores or shapes.lines
        if shapes.axis.levels > 2:
            commonest = int(np.argmax(shapes.axis.shares or [1]))
            own = [*own[:commonest], *own[commonest + 1 :]]
        found += own
        found += [Levels(covariate=shapes.covariate, levels=(), blank=True)] * shapes.axis.blanks
    return [(factor,) for factor in found]


def units(library: TermLibrary, terms: Sequence[Term]) -> Floats:
    """About what one person adds to each: a level's step, or two SDs of a number's curve."""

    def unit(factor: Factor) -> float:
        if not isinstance(factor, Curve):
            return 1.0
        return 2.0 if len(np.unique(library.shapes[factor.covariate].typical)) < 3 else 0.5

    return np.array([prod(map(unit, term)) for term in terms])


@dataclass(frozen=True)
class Moderation:
    """A `sum-moderation` total, in the outcome's own units. Its columns are terms ÷ `scales`."""

    terms: Sequence[Term]
    scales: Floats
    gram: Floats
    noise: float  # in each entry of the Gram matrix
    scores: Floats  # of the first terms
    variances: Floats  # by the sandwich
    score_noise: float
    variance: float  # of the residuals
    clip: float  # the tightest at which the residuals' two tails lose about as much
    negative: bool  # whether outcomes below zero are plainly more than slips
    sizes: Floats  # of the residuals, as shares of the usual one, by the first columns
    size_noise: float

    @classmethod
    def of(
        cls,
        library: TermLibrary,
        request: SumModeration,
        values: Floats,
        noises: Floats,
        people: int,
    ) -> Self:
        count, part, noise = len(request.terms), request.part, float(noises[0])
        ends = np.cumsum([request.tested, request.tested, 1 + TAIL_FIGURES, request.sized])
        scores, variances, (squares, beyond, by_arm, negatives), sizes, packed = np.split(
            values, ends
        )
        clip = CLIPS[int(2 * (abs(beyond) - noise) > LOPSIDED * people)]
        # Tails that differ between the arms are part of the effect.
        if abs(by_arm) > 3 * np.hypot(noise, np.sqrt(BEYOND_VARIANCE * people)):
            clip = CLIPS[-1]
        usual = max(sizes[0], 3 * noise, 1e-100) / people if request.sized else 1.0
        return cls(
            request.terms,
            units(library, request.terms) / 2,
            symmetric(packed, count)[0],
            noise,
            scores * part,
            variances * part**2,
            noise * part,
            max(squares, noise, 1e-12) * part**2 / people,
            clip,
            bool(negatives > 3 * noise + SLIPS * people),
            sizes[1:] / usual,
            noise / usual,
        )

    @property
    def tested(self) -> Sequence[Term]:
        return self.terms[: len(self.scores)]

    def p(self, library: TermLibrary) -> float | None:
        kept, _, covariance = self._measured()
        lines = set(features(library))
        linear = np.array([term in lines for term in self.tested], dtype=bool)
        return no_interaction_p(self.scores[kept], covariance, linear[kept])

    def log_spread(self, crowd: Crowd) -> Function:
        """Of a measurement's noise, scaled to leave its mean square as it is."""
        terms, people = self.terms[: len(self.sizes)], crowd.people
        design = crowd.heights.design(terms)
        totals, noise = (2 * self.scales[: len(terms)] * s for s in (self.sizes, self.size_noise))
        slopes = log_spread(crowd.centred(design, people), people, totals, noise**2)
        if not slopes.any():
            return Function()
        middle = np.average(design @ slopes, weights=people)
        square = np.average(spread_of(design @ slopes - middle) ** 2, weights=people)
        level = Function([()], np.array([-middle - np.log(square) / 2]))
        return level.plus(Function(terms, slopes))

    def add_to(self, looks: Looks, crowd: Crowd) -> None:
        """As a first look at the effect. Its cross-products calibrate the later ones too."""
        if not (count := len(self.scores)):
            return
        weights = crowd.contrast_variance * crowd.people
        columns = crowd.centred(crowd.heights.design(self.terms) / self.scales, weights)
        # Each trial's adjustment takes a little of every column with it.
        kept = np.clip(np.trace(self.gram) / (np.sum(weights @ columns**2) + 1e-300), 0.5, 1)
        crowd.calibration = real = Calibration.of(columns, weights, self.gram / kept, self.noise)
        looks.mismatch = real.mismatch
        columns, weights = columns[:, :count], weights * kept
        look = Look(
            self.scores,
            real.response(columns * weights[:, None]),
            real.scatter(columns * np.sqrt(weights * crowd.variance)[:, None]),
            self.variance / np.average(crowd.variance, weights=crowd.people),
            # Made-up people may lack what a few real ones have, so nothing is exact to one person.
            max(self.score_noise**2, self.variance),
            np.zeros(len(columns)),
        )
        looks.add(
            look, [(), *self.tested], np.pad(np.diag(1 / self.scales[:count]), ((1, 0), (0, 0)))
        )

    def figures(self, crowd: Crowd) -> Figures:
        """By itself, with its own cross-products, which allow for clusters."""
        kept, gram, covariance = self._measured()
        weights = crowd.contrast_variance * crowd.people
        design = crowd.heights.design(self.tested) / self.scales[: len(kept)]
        basis = crowd.centred(design[:, kept], weights)
        return from_scores(basis, weights, self.scores[kept], covariance, gram)

    def _measured(self) -> tuple[Flags, Floats, Floats]:
        """The columns that stand out of the noise, their Gram matrix and scores' covariance."""
        count = len(self.scores)
        kept = np.diag(self.gram)[:count] > max(3 * self.noise, 1e-9)
        values, vectors = np.linalg.eigh(self.gram[:count, :count][np.ix_(kept, kept)])
        gram = (vectors * values.clip(0)) @ vectors.T
        # The larger of the sandwich and the plain variance, so that no few rows pass for a signal.
        spreads = np.sqrt(np.maximum(self.variances[kept] / np.diag(gram), self.variance))
        noise = self.score_noise**2 * np.eye(len(gram))
        return kept, gram, gram * np.outer(spreads, spreads) + noise
