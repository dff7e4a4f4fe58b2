"""Further noise in a fixed sum, where it would otherwise be one more count of a rare level.

As with few events, every sum moves as if that count were wrong by its own released error.
"""

from collections.abc import Callable

import numpy as np

from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.release.blur import Blur
from trialweave_site.release.few_events import FEW, MOST_PARTS

MOST_LEVELS = 3  # the rarest, since each costs the operation's time again


def noise_for_rare_levels(
    cohort: Cohort, blur: Blur, move: Callable[[Cohort], Floats], parts: Floats
) -> Floats:
    noise = np.zeros(len(parts))
    for count, name, person, place, level in cohort.remember(_rarest_levels):
        covariates = cohort.covariates.copy("K")
        covariates[person, place] = level
        moved = move(cohort.with_covariates(covariates))
        noise += blur.figure(name, count) * moved.clip(-MOST_PARTS * parts, MOST_PARTS * parts)
    return noise


def _rarest_levels(cohort: Cohort) -> list[tuple[int, str, int, int, int]]:
    """Each one's count and name, someone who could be given it, its covariate and its index."""
    rare = []
    for place, (name, covariate) in enumerate(cohort.rows.covariates.items()):
        if covariate.levels:
            values, counts = cohort.covariates[:, place], cohort.level_counts(place)
            # People come in a secret order, so the first of the commonest level will do.
            person = int(np.argmax(values == counts.argmax()))
            rare += [
                (count, covariate.cells(name)[level], person, place, level)
                for level, count in enumerate(counts.tolist())
                if count <= FEW < counts.max()
            ]
    # A level that nobody has comes last, or a plan's unused levels would take every turn.
    return sorted(rare, key=lambda each: (not each[0], each))[:MOST_LEVELS]
