"""Rows of a two-arm table that share a control group, whose people must count once."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pandas as pd

from trialweave_protocol.wire import Floats, Integers

_WORD = re.compile(r"\d+|[^\W\d_]+")
_YEAR = re.compile(r"(19|20)\d\d")


class Sharing(NamedTuple):
    into: Integers  # for each row, the first that has its control group
    doubtful: list[Integers]  # rows whose controls have equal figures, and nothing else in common


def sharing(names: Sequence[str], keys: Sequence[str], controls: Floats) -> Sharing:
    """`controls` has a row per figure. Only rows with the same key describe the same thing."""
    into, doubtful = np.arange(len(names)), []
    words = [_WORD.findall(name.casefold()) for name in names]
    figures = pd.DataFrame(controls.T).assign(key=keys).dropna()
    repeated = figures[figures.duplicated(keep=False)]
    for _, group in repeated.groupby(list(figures.columns), sort=False):
        rows = group.index.to_numpy()
        for own in _of_one_study(rows, words, keys):
            into[own] = own[0]
        # Trials that are all of one size often tie by chance.
        if len(set(into[rows])) > 1 and np.sum(controls[-1] == controls[-1, rows[0]]) == len(rows):
            doubtful.append(rows)
    return Sharing(into, doubtful)


def _of_one_study(
    rows: Integers, words: Sequence[list[str]], keys: Sequence[str]
) -> Iterator[list[int]]:
    """Those with one name, or whose names begin as no other study's does."""
    for length in range(max(len(words[row]) for row in rows) + 1, 0, -1):
        stems: dict[tuple[str, ...], list[int]] = {}
        for row in rows.tolist():
            stems.setdefault(tuple([*words[row], ""][:length]), []).append(row)
        for own in (own for own in stems.values() if len(own) > 1):
            columns = zip(*(words[row] for row in own), strict=False)
            stem = [each[0] for each in takewhile(lambda each: len(set(each)) == 1, columns)]
            rests = [words[row][len(stem) :] for row in own]
            dated = all(rest and _YEAR.fullmatch(rest[0]) for rest in rests)
            rivals = sum(
                key == keys[own[0]] and each[: len(stem)] == stem
                for each, key in zip(words, keys, strict=True)
            )
            if not any(rests) or (rivals == len(own) and not dated):
                yield own
