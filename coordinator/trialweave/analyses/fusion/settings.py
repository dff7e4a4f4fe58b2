"""Where the trials' effects differ: in which directions, and how far each trial goes in them."""

import numpy as np

from trialweave.analyses.fusion.comparison import Compared
from trialweave.analyses.fusion.result import Differences
from trialweave_numerics.terms.reference import Reference
from trialweave_protocol.bases import Basis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats


def differences_among_trials(
    shared: PortableModel, means: Floats, compared: Compared, reference: Reference
) -> Differences | None:
    """`means` are of the shared model's terms, among the trials' participants."""
    frame, varies = compared.frame, compared.between > 0
    if not varies.any():
        return None
    directions = frame.loadings[:, varies]
    used = np.flatnonzero(directions.any(axis=1)).tolist()
    basis = Basis(terms=tuple(frame.terms[place] for place in used))
    directions = directions[used]
    along = reference.design(basis.terms) @ directions
    reach = along.T @ reference.design(shared.basis.terms) / len(along)
    centre = frame.weights @ compared.averaged.mean
    # The first direction is the average, which is the trials' own and not the made-up people's.
    centre[0] = compared.evidence.means @ compared.averaged.mean
    if varies[0]:
        reach[0] = means
    return Differences(
        basis=basis,
        directions=directions,
        reach=reach,
        variances=compared.between[varies],
        trials={
            name: ((score + information * centre)[varies], information[varies])
            for name, (score, information, *_) in compared.scatters.items()
        },
    )
