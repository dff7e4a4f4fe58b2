"""The base of everything that travels or is stored: frozen, finite, and JSON a person can read."""

import hashlib
import json
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Integers = NDArray[np.intp]


def _finite_array(value: Any) -> Floats:
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, OverflowError) as error:
        raise ValueError("not an array of numbers") from error
    if not np.isfinite(array).all():
        raise ValueError("every number must be finite")
    array.setflags(write=False)
    return array


Array = Annotated[Floats, PlainValidator(_finite_array), PlainSerializer(np.ndarray.tolist)]


class Wire(BaseModel):
    # Deferred schemas keep start-up short: a run builds only those that it uses.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def to_bytes(self) -> bytes:
        # Without defaults, a new optional field leaves stored hashes and signatures valid.
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)

    def digest(self, exclude: Any = None) -> str:
        return self._whole_digest if exclude is None else self._digest_without(exclude)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        # pydantic copies cached values too.
        for cached in copy.__dict__.keys() - type(self).model_fields.keys():
            del copy.__dict__[cached]
        return copy

    @cached_property
    def _whole_digest(self) -> str:
        return self._digest_without(None)

    def _digest_without(self, exclude: Any) -> str:
        return hashlib.sha256(self.canonical(exclude=exclude).encode()).hexdigest()

    def canonical(self, include: Any = None, exclude: Any = None) -> str:
        """JSON that every installation writes alike. Versions of pydantic spell 1e16 apart."""
        chosen = {"include": include, "exclude": exclude}
        fields = self.model_dump(mode="json", exclude_defaults=True, **chosen)
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def close(stored: Any, asked: Any) -> bool:
    """Whether two pieces of parsed JSON are the same but for last digits."""
    if isinstance(stored, dict) and isinstance(asked, dict):
        return stored.keys() == asked.keys() and all(close(stored[k], asked[k]) for k in stored)
    if isinstance(stored, list) and isinstance(asked, list):
        return len(stored) == len(asked) and all(map(close, stored, asked))
    if isinstance(stored, float) and isinstance(asked, float):
        return math.isclose(stored, asked, rel_tol=1e-6, abs_tol=1e-9)
    return stored == asked
