"""The columns of each estimator's regressions, and of the one that compares the two sources."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from trialweave_numerics.fusion import groups, shapes
from trialweave_numerics.fusion.frames import Frame, Shape, is_curved, shape_of
from trialweave_numerics.fusion.sources import Sources, Unsupported
from trialweave_numerics.terms.dictionary import interleave
from trialweave_numerics.terms.library import covariates_of, library_of
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.contrasts import MOST_TESTED, Loss
from trialweave_protocol.regressors import Regressors

LEADING_PROPOSALS = 4
MOST_QUADRATIC = 40


class Room(NamedTuple):
    columns: int
    strata: int


class Design(NamedTuple):
    columns: Regressors
    at_trials: Loss = "residual"
    at_observational: Sequence[Loss] = ("residual",)
    frame: Frame | None = None  # where the columns are a frame's
    biased: Sequence[Shape] = ()  # the shapes that a confounding function has


class Comparison(NamedTuple):
    frame: Frame
    tested: int  # columns after the first that were fixed before the trials' outcomes were read
    others: list[Term]  # the terms, other than lines, that may enter the effect


def comparison_of(sources: Sources, room: int) -> Comparison:
    """Small trials keep the first columns."""
    model, library = sources.models.difference, library_of(sources.trials.axes)
    lines, parts, proposed = shapes.lines(sources), shapes.parts(sources), shapes.proposals(sources)
    favoured = [at for term in proposed if not library.kind(term) for at in covariates_of(term)]
    others = [term for term in proposed if library.kind(term)]
    wanted = [line for at in favoured for line in lines if covariates_of(line) == (at,)]
    fixed = [*([shape_of(model)] if model else []), *parts[: room // 3]]
    fixed += shapes.singly(lines[: min(room // 5, MOST_TESTED)])
    later = interleave([wanted[:8], others[:LEADING_PROPOSALS]]) + interleave([lines, others])
    borrowed = [term for term in (model.basis.terms if model else ()) if term][: room // 2]
    bows = [bow for bow in library.bows if bow[0].covariate < sources.moderators][:room]
    others = list(dict.fromkeys([*others, *filter(is_curved, borrowed), *bows]))
    frame = Frame(sources.trials.reference, [*fixed, *shapes.singly(later + others), *parts], room)
    tested = sum(any(shape is each for each in fixed) for shape in frame.spanned)
    return Comparison(frame, min(tested, MOST_TESTED), others)


def design_of(estimator: str, sources: Sources, room: Room, bias: Sequence[int]) -> Design:
    """`bias` has the covariates that a confounding function is linear in."""
    sources.needing(sources.models.difference)
    if estimator != "confounding-function":
        return _DESIGNS[estimator](sources, room)
    biased = shapes.singly(shapes.lines(sources, bias))
    wanted = [*biased, *shapes.singly(shapes.lines(sources)), *shapes.curved_parts(sources)]
    return _framed(sources, wanted, room)._replace(biased=biased)


def _framed(sources: Sources, wanted: Sequence[Shape], room: Room) -> Design:
    frame = Frame(sources.trials.reference, wanted, room.columns)
    return Design(frame.columns, frame=frame)


def _shrinkage(sources: Sources, room: Room) -> Design:
    cells = groups.crossed(sources, room.strata)
    return Design(cells or groups.along(sources, sources.difference, "strata", room.strata))


def _propensity_strata(sources: Sources, room: Room) -> Design:
    score = sources.needing(sources.models.propensity)
    return Design(groups.along(sources, score, "strata", room.strata), "arms", ("arms", "residual"))


def _adaptive(sources: Sources, room: Room) -> Design:
    score, lines = sources.difference, shapes.lines(sources)
    if len(lines) == 1:
        basis, root = Basis(terms=((), *lines)), np.zeros((2, 1))
        score = PortableModel(basis=basis, coefficients=np.array([0.0, 1.0]), covariance_root=root)
    return Design(groups.along(sources, score, "kernels", room.strata))


def _elastic(sources: Sources, room: Room) -> Design:
    return _framed(sources, shapes.singly(shapes.lines(sources)), room)


def _kallus(sources: Sources, room: Room) -> Design:
    wanted = [shape_of(sources.difference), *shapes.singly(shapes.lines(sources))]
    return _framed(sources, wanted, room)._replace(at_observational=())


def _r_learner(sources: Sources, room: Room) -> Design:
    library = library_of(sources.observational.axes[: sources.moderators])
    lines = shapes.lines(sources)
    order = list(dict.fromkeys(at for line in lines for at in covariates_of(line)))
    squares = [bow for at in order for bow in library.bows if covariates_of(bow) == (at,)]
    pairs = [a + b for a, b in combinations(lines, 2) if covariates_of(a) != covariates_of(b)]
    return _framed(sources, shapes.singly([*lines, *squares, *pairs][:MOST_QUADRATIC]), room)


def _cornet(sources: Sources, room: Room) -> Design:
    if sources.models.network is None:
        raise Unsupported(
            f"{sources.name} has too few people for a network on these covariates. "
            'Name fewer confounders, or use estimator = "auto".'
        )
    hidden = sources.models.network.hidden
    loadings = np.column_stack([unit.coefficients for unit in hidden])
    return Design(Regressors(basis=hidden[0].basis, loadings=loadings, link="tanh"), "arms", ())


_DESIGNS: dict[str, Callable[[Sources, Room], Design]] = {
    "shrinkage": _shrinkage,
    "propensity-strata": _propensity_strata,
    "adaptive": _adaptive,
    "elastic": _elastic,
    "kallus": _kallus,
    "r-learner": _r_learner,
    "cornet": _cornet,
}
