"""A category made by cutting a number into bands."""

from collections.abc import Sequence
from itertools import pairwise


def band_names(cuts: Sequence[float]) -> list[str]:
    """A band holds its lower cut and not its upper one."""
    if any(low >= high for low, high in pairwise(cuts)):
        raise ValueError("list the cuts in rising order, each once")
    texts = [repr(cut).removesuffix(".0") for cut in cuts]
    inner = [f"{low} to <{high}" for low, high in pairwise(texts)]
    return [f"<{texts[0]}", *inner, f">={texts[-1]}"]
