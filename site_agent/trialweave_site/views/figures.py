"""Any answer as labelled tables, from its types and the plan's variables.

A new operation needs no code here. Its fields' names, or their `title`, head the tables. A list is
labelled by its request's `labels`, or by the one list in the plan that suits its type and length.
If there is none, or several, it is numbered: a wrong label would be worse than none.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trialweave_protocol.bases import Curve, Factor, Levels
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import BlurredEstimates, BlurredMeans
from trialweave_protocol.permits import Permit
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats, Wire
from trialweave_site.views.blocks import Grid

_ESTIMATES = ("", "Estimate", "Standard error")


def tables_of(answer: Wire, permit: Permit) -> list[Grid]:
    """Tables with the same columns are joined, so that a wide answer is not dozens of them."""
    joined: dict[tuple[Sequence[str], bool], list[Grid]] = defaultdict(list)
    for grid in _Walk(permit).fields(answer, ()):
        joined[tuple(grid.header), grid.folded].append(grid)
    return sorted(map(_joined, joined.values()), key=lambda grid: grid.folded)


def _joined(grids: list[Grid]) -> Grid:
    if len(grids) == 1:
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


def arm_names(rows: Rows) -> list[str]:
    if rows.treatment is None:
        return ["Everyone"]
    column = rows.treatment.column
    return [f"{column} = {' or '.join(map(str, codes))}" for codes in rows.treatment.codes]


def _path(*parts: str) -> str:
    return " › ".join(filter(None, parts))


class _Walk:
    def __init__(self, permit: Permit) -> None:
        self._kind, self._rows = permit.kind, permit.rows

    def fields(self, answer: Wire, path: tuple[str, ...]) -> Iterator[Grid]:
        if isinstance(answer, BlurredEstimates | BlurredMeans | PortableModel):
            yield from self._value(answer, "", path)
            return
        for name, field in type(answer).model_fields.items():
            title = field.title or name.replace("_", " ").capitalize()
            if name in answer.model_fields_set:
                yield from self._value(getattr(answer, name), name, (*path, title))

    def _value(self, value: Any, field: str, path: tuple[str, ...]) -> Iterator[Grid]:
        title = _path(*path)
        if isinstance(value, BlurredEstimates):
            labels = self._labels(field, path, value, len(value.values))
            yield from _estimates(title, labels, value.values, value.covariance)
        elif isinstance(value, BlurredMeans):
            labels = self._labels(field, path, value, len(value.means))
            rows = zip(labels, map(number, value.means), map(number, value.sds), strict=True)
            yield Grid(title, ("", "Mean", "Standard deviation"), list(rows), figures=True)
        elif isinstance(value, PortableModel):
            labels = [" × ".join(map(self._factor, t)) or "everyone" for t in value.basis.terms]
            root = value.covariance_root
            yield from _estimates(title, labels, value.coefficients, root @ root.T)
            if value.approximation_variance:
                missed = "Variance of what the model misses"
                yield from self._value(value.approximation_variance, "", (*path, missed))
        elif isinstance(value, Wire):
            yield from self.fields(value, path)
        elif isinstance(value, dict):
            for key, each in value.items():
                yield from self._value(each, field, (*path, str(key)))
        elif isinstance(value, tuple | list | np.ndarray):
            yield from self._list(list(value), field, path)
        else:
            yield Grid(_path(*path[:-1]), ("", "Value"), [(path[-1], number(value))], figures=True)

    def _list(self, values: list[Any], field: str, path: tuple[str, ...]) -> Iterator[Grid]:
        labels = self._labels(field, path, values[0], len(values)) if values else []
        for label, each in zip(labels, values, strict=True):
            if isinstance(each, Wire) and label:
                # "age" says more than "Marginals › age".
                named = not label.isdigit() and self._kind.answer.model_fields.keys() >= {field}
                yield from self._value(each, field, (*path[: -1 if named else None], label))
            else:
                yield from self._value(each, field, (*path, label) if label else path)

    def _labels(self, field: str, path: tuple[str, ...], item: object, length: int) -> list[str]:
        rows = self._rows
        # Within one variable's figures, the plan's other lists mean nothing.
        within = [rows.covariates[part] for part in path if part in rows.covariates]
        stated = self._kind.labels(rows, field)
        if stated is not None:
            lists = [stated]
        elif within:
            lists = [each.level_names for each in within]
        elif isinstance(item, BlurredEstimates):
            lists = [arm_names(rows), effect_names(rows)]
        elif isinstance(item, BlurredMeans):
            lists = [[name for name, each in rows.covariates.items() if not each.levels]]
            lists += [rows.terms, rows.moderating_terms]
        else:
            lists = [arm_names(rows), list(rows.covariates)]
        fitting = {tuple(each) for each in lists if len(each) == length}
        if len(fitting) == 1 and (length > 1 or stated or isinstance(item, Wire)):
            return list(fitting.pop())
        return [str(place + 1) for place in range(length)] if length > 1 else [""] * length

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


def effect_names(rows: Rows) -> list[str]:
    return ["treatment", *(f"treatment × {term}" for term in rows.moderating_terms)]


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
