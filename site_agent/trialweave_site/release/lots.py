"""Each person's secret lot, which gives folds and an order that owes nothing to the file's."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trialweave_protocol.wire import Flags, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.draws import Draws, Words, uniform

Hashes = Words


def row_hashes(cohort: Cohort, draws: Draws) -> Hashes:
    """Of each person's values. People who are alike are numbered, so that each has their own.

    Adding or removing a person therefore adds or removes one hash, and changes no other.
    """
    status = cohort.event + 2 * cohort.competing
    columns: list[NDArray[Any]]
    columns = [cohort.arm, cohort.cluster, cohort.stratum, status, cohort.outcome]
    columns += [*cohort.covariates.T, *([] if cohort.weight is None else [cohort.weight])]
    columns += [] if cohort.visits is None else list(cohort.visits.T)
    columns += [] if cohort.exposure is None else [cohort.exposure]
    # Secret multipliers fold a row into one word, and a block cipher then hides the word.
    multipliers = draws.about("multipliers").words(len(columns)) | np.uint64(1)
    folded = np.zeros(len(cohort), dtype=np.uint64)
    for column, multiplier in zip(columns, multipliers, strict=True):
        if column.dtype.kind == "f":
            bits = np.where(np.isnan(column), np.inf, column + 0.0).view(np.uint64)
        else:
            bits = column.astype(np.uint64)
        folded += (bits ^ (bits >> np.uint64(32))) * multiplier
    order = np.argsort(folded)
    places = np.arange(len(cohort))
    starts = np.flatnonzero(np.r_[True, np.diff(folded[order]) != 0][: len(cohort)])
    numbers = np.empty(len(cohort), dtype=np.uint64)
    numbers[order] = places - np.repeat(starts, np.diff(np.r_[starts, len(cohort)]))
    return draws.about("rows").scramble(folded, numbers)


def in_order_of_lots(cohort: Cohort, hashes: Hashes, draws: Draws) -> Cohort:
    """With clusters kept together, and with clusters and strata numbered from 0.

    The covariates are put in order where they lie, so the `cohort` that is given is spent.
    """
    nothing = np.zeros(len(cohort), dtype=np.uint64)
    units = hashes
    if cohort.rows.cluster:
        units = draws.about("clusters").scramble(cohort.cluster.astype(np.uint64), nothing)
    order = np.lexsort([hashes, units]) if cohort.rows.cluster else np.argsort(hashes)
    stratum = cohort.stratum
    if cohort.rows.strata:
        strata = draws.about("strata").scramble(stratum.astype(np.uint64), nothing)
        stratum = _numbered(strata, cohort.observed)
    for values in (covariates := cohort.covariates).T:
        values[:] = values.take(order)
    rest = replace(cohort, lot=uniform(units), stratum=stratum, covariates=covariates[:, :0])
    ordered = replace(rest.take(order), covariates=covariates)
    return replace(ordered, cluster=_numbered(units[order], ordered.observed))


def _numbered(groups: Words, observed: Flags) -> Integers:
    """From 0, in their order, but with those last in which nobody has the outcome."""
    number = np.unique(groups, return_inverse=True)[1]
    empty = np.bincount(number, observed) == 0
    return (
        np.argsort(np.argsort(empty, kind="stable"), kind="stable")[number]
        if empty.any()
        else number
    )
