"""The few columns that a trial has room for, and what they tell of a wider basis."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from trialweave_numerics.terms.reference import Reference
from trialweave_protocol.bases import Basis, Curve, Ramp, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.regressors import Regressors
from trialweave_protocol.wire import Floats

Shape = Mapping[Term, float]  # a sum of terms, each times its coefficient

_LEAST_NOVELTY = 1e-5  # the share of a shape's variance that earlier ones must leave unexplained
_RIDGE = 0.01  # over the room for columns: a tenth of a person at the far end of each term


def shape_of(model: PortableModel) -> Shape:
    return dict(zip(model.basis.terms, model.coefficients.tolist(), strict=True))


def is_curved(term: Term) -> bool:
    """Whether it is more than the constant, a straight line or a category's levels."""
    return len(term) > 1 or any(
        isinstance(each, Ramp) or (isinstance(each, Curve) and len(each.knots) > 2) for each in term
    )


class Frame:
    """Columns that span the constant and as many of the shapes, in order, as there is room for.

    They are orthonormal among made-up people like the trials'. So noise harms no direction
    more than another.
    """

    def __init__(self, reference: Reference, shapes: Sequence[Shape], room: int) -> None:
        self.terms: list[Term] = list(dict.fromkeys([(), *(t for each in shapes for t in each)]))
        self._places = {term: place for place, term in enumerate(self.terms)}
        self._reference, self._ridge = reference, _RIDGE / room
        design = reference.design(self.terms)
        self.gram = design.T @ design / len(design)
        loadings, self.spanned = np.eye(len(self.terms), 1), list[Shape]()
        for shape, vector in zip(shapes, self.standardised(shapes).T, strict=True):
            for _ in range(2):  # the second pass removes the first's rounding error
                vector = vector - loadings @ (loadings.T @ (self.gram @ vector))
            novelty = vector @ self.gram @ vector
            if novelty > _LEAST_NOVELTY and loadings.shape[1] < room:
                loadings = np.column_stack([loadings, vector / np.sqrt(novelty)])
                self.spanned.append(shape)
        self.loadings = loadings
        self.weights = loadings.T @ self.gram  # columns × terms: each term, in the columns

    @property
    def basis(self) -> Basis:
        return Basis(terms=tuple(self.terms))

    @property
    def columns(self) -> Regressors:
        used = np.flatnonzero(self.loadings.any(axis=1)).tolist()
        terms = tuple(self.terms[place] for place in used)
        return Regressors(basis=Basis(terms=terms), loadings=self.loadings[used])

    def vectors(self, shapes: Iterable[Shape]) -> Floats:
        """Terms × shapes."""
        shapes = list(shapes)
        vectors = np.zeros((len(self.terms), len(shapes)))
        for vector, shape in zip(vectors.T, shapes, strict=True):
            vector[[self._places[term] for term in shape]] = list(shape.values())
        return vectors

    def standardised(self, shapes: Iterable[Shape]) -> Floats:
        """The same with mean 0 and variance 1, or all zeros for a shape that is constant."""
        vectors = self.vectors(shapes)
        size = np.abs(vectors).max(axis=0, initial=0)
        vectors[0] -= self.gram[0] @ vectors
        variances = self.variances(vectors)
        return vectors / np.sqrt(np.where(variances > 1e-10 * size**2, variances, np.inf))

    def variances(self, vectors: Floats) -> Floats:
        return np.einsum("ij,ij->j", vectors, self.gram @ vectors) - (self.gram[0] @ vectors) ** 2

    def explained(self, vectors: Floats) -> Floats:
        """The share of each standardised vector's variance that the columns hold."""
        return np.square(self.weights @ vectors).sum(axis=0)

    def imitation(self, values: Floats) -> tuple[Floats, Floats]:
        """The weights on the columns that best match each column of values, and what is left.

        Values are those of the made-up people. Some columns are the small difference between two
        terms, and are vast beyond those people's range, so a ridge keeps their weights small.
        """
        columns = self._reference.design(self.terms) @ self.loadings
        gram = np.eye(columns.shape[1]) + self._ridge * self.loadings[1:].T @ self.loadings[1:]
        weights = np.asarray(np.linalg.solve(gram, columns.T @ values / len(values)))
        return weights, values - columns @ weights

    def means(self, of_columns: Floats) -> Floats:
        """The terms', from the columns'."""
        return of_columns @ self.weights

    def embedded(self, model: PortableModel) -> tuple[Floats, Floats]:
        """The model's coefficients and their covariance's root, on these terms."""
        places = self.vectors({term: 1.0} for term in model.basis.terms)
        return places @ model.coefficients, places @ model.covariance_root
