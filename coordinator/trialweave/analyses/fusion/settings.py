"""Where the trials' effects differ: each trial's own model, and the one for a new setting."""

import numpy as np

from trialweave.analyses.fusion.auto import Compared
from trialweave_numerics.hierarchical.reference import Reference
from trialweave_protocol.bases import Basis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats


def setting_models(
    shared: PortableModel, means: Floats, compared: Compared, reference: Reference
) -> tuple[PortableModel, dict[str, PortableModel]]:
    """`means` are of the shared model's terms, among the trials' participants."""
    frame, varies = compared.frame, compared.between > 0
    if not varies.any():
        return shared, {}
    terms = list(dict.fromkeys([*shared.basis.terms, *frame.terms]))
    places = np.eye(len(terms))[:, : len(means)]
    directions = np.eye(len(terms))[:, [terms.index(t) for t in frame.terms]] @ frame.loadings
    design = reference.design(terms)
    # How far a surface goes along each direction; for the first, that is its average.
    reach = (design @ directions).T @ design[:, : len(means)] / len(design)
    reach[0] = means
    centre = frame.weights @ compared.averaged.mean
    centre[0] = compared.evidence.means @ compared.averaged.mean

    def model(score: Floats, information: Floats) -> PortableModel:
        variances = compared.between / (1 + compared.between * information)
        kept = places - directions * (variances * information) @ reach
        own = directions @ (variances * (score + information * centre))
        spread = (directions * np.sqrt(variances))[:, varies]
        return PortableModel(
            basis=Basis(terms=tuple(terms)),
            coefficients=kept @ shared.coefficients + own,
            covariance_root=np.hstack([kept @ shared.covariance_root, spread]),
            approximation_variance=shared.approximation_variance,
        )

    unknown = np.zeros(len(varies))
    own_models = {name: model(*each[:2]) for name, each in compared.scatters.items()}
    return model(unknown, unknown), own_models
