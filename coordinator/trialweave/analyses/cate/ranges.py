"""A difference between two risks lies from −1 to 1, and so do its limits."""

from typing import Any

import numpy as np
from pydantic import BaseModel

from trialweave.analyses.cate.result import Result

_EFFECTS = {"estimate", "effect", "lower", "upper"}
# Slopes and differences between effects have no such range.
_OTHERS = {"projection", "difference", "slope"}


def within_range(result: Result) -> Result:
    if result.measure != "risk-difference":
        return result
    fields = "estimates", "trials", "diagnostics"
    return result.but(**{name: _held(name, getattr(result, name)) for name in fields})


def _held(field: str, value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_copy(update={n: _held(n, v) for n, v in value if n not in _OTHERS})
    if isinstance(value, dict):
        return {key: _held(field, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_held(field, each) for each in value]
    return float(np.clip(value, -1, 1)) if field in _EFFECTS else value
