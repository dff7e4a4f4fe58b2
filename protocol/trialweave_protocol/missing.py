"""The ways of handling missing values that a plan can ask for."""

from typing import Literal

MissingCovariates = Literal["keep", "impute", "drop"]
MissingOutcomes = Literal["auto", "weight", "impute", "jump-to-reference", "ignore"]

IMPUTING: tuple[MissingOutcomes, ...] = ("impute", "jump-to-reference")
IMPUTATIONS, MOST_IMPUTATIONS = 30, 200
# With fewer outcomes than this in an arm, a trial fits no model of what is missing.
FEWEST_TO_MODEL = 10
MOST_AUXILIARY = 30
FEWEST_TO_SAY_NOT_COLLECTED = 11  # people in a trial: the largest k
