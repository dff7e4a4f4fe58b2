"""Terms that enough of a trial's own people have. A model's variance would count a rarer one."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from trialweave_numerics.terms.library import BasisEvaluator
from trialweave_protocol.bases import Term
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.unreleased import Counts

FEWEST_IN_AN_ARM = 8  # people who are off a term's commonest value, by a blurred count


def common_terms(
    terms: Sequence[Term], cohort: Cohort, heights: BasisEvaluator
) -> Generator[Counts, Any, list[Term]]:
    design = heights.design(terms)
    off = design != np.median(design, axis=0)
    counts = np.minimum(off[cohort.treated].sum(axis=0), off[~cohort.treated].sum(axis=0))
    blurred = yield Counts([f"people off the middle of {term!r}" for term in terms], counts)
    return [term for term, n in zip(terms, blurred, strict=True) if n >= FEWEST_IN_AN_ARM]
