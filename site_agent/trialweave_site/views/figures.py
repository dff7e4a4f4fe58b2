"""Any answer as labelled tables, from its types and the plan's variables.

A new operation needs no code here. Its fields' names, or their `Caption`, head the tables, and a
list is labelled by its caption or by a usual name such as `arms`. Any other is numbered, since a
guess from its length alone could give the wrong label.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from pydantic.fields import FieldInfo

from trialweave_protocol.bases import Curve, Factor, Levels
from trialweave_protocol.captions import (
    Caption,
    Labels,
    arm_names,
    covariate_names,
    effect_names,
    level_names,
    number_names,
)
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import BlurredEstimates, BlurredMeans
from trialweave_protocol.permits import Permit
from trialweave_protocol.wire import Floats, Wire
from trialweave_site.views.blocks import Grid

_ESTIMATES = ("", "Estimate", "Standard error")
_BY_NAME: dict[str, Labels] = {
    "arms": arm_names,
    "effects": effect_names,
    "levels": level_names,
    "missing": covariate_names,
    "numbers": number_names,
}


def tables_of(answer: Wire, permit: Permit) -> list[Grid]:
    """Tables with the same columns are joined, so that a wide answer is not dozens of them."""
    joined: dict[tuple[Sequence[str], bool], list[Grid]] = defaultdict(list)
    for grid in _Walk(permit.rows).grids(answer, _Place()):
        if grid.rows:
            joined[tuple(grid.header), grid.folded].append(grid)
    return sorted(map(_joined, joined.values()), key=lambda grid: grid.folded)


def _joined(grids: list[Grid]) -> Grid:
    if len(grids) == 1 and all(label for label, *_ in grids[0].rows):
        return grids[0]
    rows = [[_path(g.title, label), *rest] for g in grids for label, *rest in g.rows]
    first = grids[0]
    return Grid("Correlations" * first.folded, first.header, rows, True, first.folded)


def number(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _path(*parts: str) -> str:
    return " › ".join(filter(None, parts))


class _Place(NamedTuple):
    path: tuple[str, ...] = ()
    caption: Caption = Caption("")
    key: str = ""  # the variable, or other key of a dictionary, that the figures are about

    def within(self, part: str) -> "_Place":
        return self._replace(path=(*self.path, part))


class _Walk:
    def __init__(self, rows: CohortDefinition) -> None:
        self._rows = rows

    def grids(self, value: Any, place: _Place) -> Iterator[Grid]:
        title = _path(*place.path)
        if isinstance(value, BlurredEstimates):
            labels = self._labels(place, len(value.values))
            yield from _estimates(title, labels, value.values, value.covariance)
        elif isinstance(value, BlurredMeans):
            labels = self._labels(place, len(value.means))
            rows = zip(labels, map(number, value.means), map(number, value.sds), strict=True)
            yield Grid(title, ("", "Mean", "Standard deviation"), list(rows), figures=True)
        elif isinstance(value, PortableModel):
            labels = [" × ".join(map(self._factor, t)) or "everyone" for t in value.basis.terms]
            root = value.covariance_root
            yield from _estimates(title, labels, value.coefficients, root @ root.T)
            if missed := value.approximation_variance:
                yield from self.grids(missed, place.within("variance of what it misses"))
        elif isinstance(value, Wire):
            for name, field in type(value).model_fields.items():
                if name in value.model_fields_set:
                    caption = _caption(name, field)
                    inner = place.within(caption.title)._replace(caption=caption)
                    yield from self.grids(getattr(value, name), inner)
        elif isinstance(value, dict):
            for key, each in value.items():
                yield from self.grids(each, place.within(key)._replace(key=key))
        elif isinstance(value, tuple | list | np.ndarray):
            for label, each in zip(self._labels(place, len(value)), value, strict=True):
                key = label if label in self._rows.covariates else place.key
                yield from self.grids(each, _Place((*place.path, label), key=key))
        else:
            yield Grid("", ("", "Value"), [(title, number(value))], figures=True)

    def _labels(self, place: _Place, length: int) -> list[str]:
        known = place.caption.labels or ()
        labels = list(known(self._rows, place.key) if callable(known) else known)
        if len(labels) == length or (place.caption.leading and len(labels) > length):
            # Figures that are about one variable need not name it twice.
            return [label * (label != place.key) for label in labels[:length]]
        return [str(each + 1) for each in range(length)] if length > 1 else [""] * length

    def _factor(self, factor: Factor) -> str:
        name, covariate = list(self._rows.covariates.items())[factor.covariate]
        if isinstance(factor, Levels):
            levels = [covariate.level_names[each] for each in factor.levels]
            return f"{name} is {' or '.join(levels + ['missing'] * factor.blank)}"
        if isinstance(factor, Curve):
            shape = "a line" if len(factor.knots) == 2 else "a curve"
            return f"{shape} in {name}, {factor.knots[0]:g} to {factor.knots[-1]:g}"
        if factor.low == factor.high:
            return f"{name} {'up to' if factor.falling else 'above'} {factor.low:g}"
        way = "falling" if factor.falling else "rising"
        return f"{way} with {name}, {factor.low:g} to {factor.high:g}"


def _caption(name: str, field: FieldInfo) -> Caption:
    plain = Caption("" if name == "arms" else name.replace("_", " ").capitalize())
    caption = next((each for each in field.metadata if isinstance(each, Caption)), plain)
    return replace(caption, labels=caption.labels or _BY_NAME.get(name))


def _estimates(title: str, labels: list[str], values: Floats, covariance: Floats) -> Iterator[Grid]:
    errors = np.sqrt(np.abs(np.diag(covariance)))
    rows = zip(labels, map(number, values), map(number, errors), strict=True)
    yield Grid(title, _ESTIMATES, list(rows), figures=True)
    if len(labels) > 1:
        scales = np.where(errors > 0, errors, 1)
        correlations = covariance / np.outer(scales, scales)
        header = ["", *(str(place + 1) for place in range(len(labels)))]
        lines = [
            [label if label == place else f"{place}. {label}", *(f"{each:.2f}" for each in line)]
            for place, label, line in zip(header[1:], labels, correlations, strict=True)
        ]
        yield Grid(_path(title, "Correlations"), header, lines, figures=True, folded=True)
