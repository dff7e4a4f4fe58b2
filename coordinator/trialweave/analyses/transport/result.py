"""What transport returns."""

from collections.abc import Mapping

from trialweave.analyses.results import AnalysisResult, Estimate, TrialResult
from trialweave_protocol.wire import Wire


class ArmsEstimate(Estimate):
    treated: float
    control: float
    tau2: float | None = None


class TransportedTrial(TrialResult):
    estimates: Mapping[str, ArmsEstimate]
    effective_size: int
    weight: float


class Baseline(Wire):
    """One term's mean, in its own units, or its share."""

    trials: float
    target: float
    standardised_difference: float


class Result(AnalysisResult):
    estimates: Mapping[str, ArmsEstimate]
    trials: Mapping[str, TransportedTrial]
    target: str
    n_target: int
    effective_size: int
    baseline: dict[str, Baseline]
