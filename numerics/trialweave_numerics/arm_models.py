"""Rows by arm and by fold. Predictions have a column per arm, the treated first."""

from trialweave_protocol.wire import Flags, Integers


def training_sets(fold: Integers) -> list[Flags]:
    """The rows outside each fold or, where there is one fold, all of them."""
    count = fold.max() + 1
    return [(fold != each) | (count == 1) for each in range(count)]


def arms(treated: Flags) -> tuple[Flags, Flags]:
    return treated, ~treated
