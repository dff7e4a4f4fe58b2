"""A fitted learner memorises its rows. What leaves a site is a small model distilled from it."""

from trialweave_numerics.distillation.factors import ModelLimits
from trialweave_numerics.distillation.local import LEARNERS, LocalFit, fit_portable
from trialweave_numerics.samples import Sample

__all__ = ["LEARNERS", "LocalFit", "ModelLimits", "Sample", "fit_portable"]
