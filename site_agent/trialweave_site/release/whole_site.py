"""The union of a site's trials, for the one operation that reads them together.

It holds the very cohorts that each trial answers with alone, and only those that are large enough
for a model of their own. So it differs from any other row set by whole, safe trials.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from trialweave_protocol.errors import Code, Refusal
from trialweave_protocol.wire import Floats, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.context import Context
from trialweave_site.release.cells import require_cells
from trialweave_site.release.policy import ROWS_PER_MODEL_TERM
from trialweave_site.release.study import Study

_PER_PERSON = ("people", "treatment", "outcome", "covariates", "event", "cluster")


@dataclass(frozen=True, kw_only=True)
class SiteContext(Context):
    labels: list[str]
    trial: Integers  # each person's, as a place among the labels
    probability: Floats  # of treatment, in that trial


@dataclass(frozen=True, kw_only=True)
class TrialInSite(Context):
    site: SiteContext
    places: slice  # of this trial's people in the site's cohort


def most_terms(cohort: Cohort) -> int:
    """For a learner's model, which needs two at least."""
    if len(cohort) < 2 * ROWS_PER_MODEL_TERM:
        raise Refusal(Code.TOO_SMALL, f"a model needs {2 * ROWS_PER_MODEL_TERM} people")
    return len(cohort) // ROWS_PER_MODEL_TERM


def within_site(context: Context, study: Study, label: str, rows: str) -> TrialInSite:
    """`context` is of a trial that has passed the cell rules."""
    most_terms(context.cohort)
    key = "whole site", rows
    if key not in study.memory:
        study.memory[key] = _whole_site(study, rows)
    site: SiteContext = study.memory[key]
    start = int(np.searchsorted(site.trial, site.labels.index(label)))
    return TrialInSite(**vars(context), site=site, places=slice(start, start + len(context.cohort)))


def _whole_site(study: Study, rows: str) -> SiteContext:
    cohorts = {}
    for label in study.trials:
        with suppress(Refusal):
            cohort = study.clear_cohort(label, rows)
            require_cells(cohort, study.policy)
            most_terms(cohort)
            cohorts[label] = cohort
    parts = list(cohorts.values())
    joined: dict[str, Any] = {
        name: np.concatenate([getattr(each, name) for each in parts]) for name in _PER_PERSON
    }
    sizes = [len(each) for each in parts]
    return SiteContext(
        replace(parts[0], **joined),
        study.policy,
        partial(study.site.random, "whole site", rows, *cohorts),
        {},
        labels=list(cohorts),
        trial=np.repeat(np.arange(len(parts)), sizes),
        probability=np.repeat([each.probability for each in parts], sizes),
    )
