"""A difference between two risks lies from −1 to 1, as do its limits. So for any bounded scale."""

from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

_Result = TypeVar("_Result", bound=BaseModel)
_EFFECTS = {"estimate", "effect", "lower", "upper"}
# Slopes and differences between effects have no such range.
_OTHERS = {"projection", "difference", "slope"}


def within_range(result: _Result, bound: float, *fields: str) -> _Result:
    if not np.isfinite(bound):
        return result
    held = {name: _held(name, getattr(result, name), bound) for name in fields}
    return result.model_copy(update=held)


def _held(field: str, value: Any, bound: float) -> Any:
    if isinstance(value, BaseModel):
        return value.model_copy(
            update={n: _held(n, v, bound) for n, v in value if n not in _OTHERS}
        )
    if isinstance(value, dict):
        return {key: _held(field, each, bound) for key, each in value.items()}
    if isinstance(value, list):
        return [_held(field, each, bound) for each in value]
    if value is None or field not in _EFFECTS:
        return value
    return float(np.clip(value, -bound, bound))
