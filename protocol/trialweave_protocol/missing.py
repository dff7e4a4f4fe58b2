"""The ways of handling missing values that a plan can ask for."""

from typing import Literal

MissingCovariates = Literal["keep", "impute", "drop"]
MissingOutcomes = Literal["auto", "weight", "impute", "jump-to-reference", "ignore"]

IMPUTING: tuple[MissingOutcomes, ...] = ("impute", "jump-to-reference")
