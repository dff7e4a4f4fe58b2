"""How numba kernels are compiled and cached."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numba

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Kernels release the GIL and are run from Python threads, because numba's own parallel layer
# survives neither a fork nor calls from several threads. They never see NaN, hence fastmath.
OPTIONS = {"nogil": True, "fastmath": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile on first use; cache beside the source or, if that is read-only, for the user."""
    try:
        return numba.jit(cache=True, **OPTIONS)(function)  # type: ignore[call-overload]
    except RuntimeError:
        # Nowhere private is writable. The cache holds code, so a shared folder will not do.
        return numba.jit(**OPTIONS)(function)  # type: ignore[call-overload]
