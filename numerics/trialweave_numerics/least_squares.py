"""A linear model's fit to any outcomes, from cross-products that are formed once."""

from dataclasses import dataclass

import numpy as np

from trialweave_numerics.likelihoods import Outcomes, expand, left_out, pseudo_inverse
from trialweave_numerics.local_fits import products_within
from trialweave_numerics.tall_matrices import (
    combined,
    quadratic_forms,
    take_columns,
    weighted_products,
)
from trialweave_protocol.wire import Flags, Floats


@dataclass
class LeastSquares:
    """On the `kept` columns of a design. It holds no columns, and owes nothing to the outcomes."""

    kept: Flags
    bread: Floats  # zero for the other columns
    leverages: Floats | None = None

    @classmethod
    def of(
        cls, design: Floats, outcomes: Outcomes, kept: Flags, within: Floats | None = None
    ) -> "LeastSquares":
        """`within` are the design's `products_within`, if they are at hand."""
        if not outcomes.profiled:
            within = design.T @ design
        elif within is None:
            within = products_within(design, outcomes)
        bread = np.zeros_like(within)
        bread[np.ix_(kept, kept)] = pseudo_inverse(within[np.ix_(kept, kept)])
        return cls(kept, bread)

    def fit(
        self, design: Floats, outcomes: Outcomes, robust: bool, shown: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """The combinations of the kept slopes that are `shown`, their covariance, and each
        person's influence on them."""
        kept, rows = self.kept, self.bread[:, self.kept] @ shown
        # Centring the outcomes and the fits is centring the design, without a copy of it.
        centred = outcomes.centred if outcomes.profiled else np.asarray
        values = centred(outcomes.values[:, None])[:, 0]
        slopes = self.bread @ (values @ design)
        fits = centred(combined([design], np.column_stack([slopes, rows])))
        residuals, influence = values - fits[:, 0], fits[:, 1:]
        if not robust:
            spare = max(len(design) - kept.sum() - outcomes.intercepts, 1)
            covariance = shown.T @ rows[kept] * (residuals @ residuals) / spare
        elif outcomes.cluster is None:
            parts = left_out(residuals, self._leverages(design, outcomes))
            covariance = weighted_products(influence, np.square(parts))
        else:
            at = expand(take_columns(design, kept), outcomes, slopes[kept])
            covariance = at.meat(self.bread[np.ix_(kept, kept)], onto=rows[kept])
        return slopes[kept] @ shown, covariance, influence

    def _leverages(self, design: Floats, outcomes: Outcomes) -> Floats:
        if self.leverages is not None:
            return self.leverages
        if not outcomes.profiled:
            forms = quadratic_forms(design, self.bread)
        elif (stratum := outcomes.stratum) is None:
            share = 1 / max(len(design), 1)
            forms = share + quadratic_forms(design, self.bread, share * design.sum(axis=0))
        else:
            _, own, sizes = np.unique(stratum, return_inverse=True, return_counts=True)
            forms = 1 / sizes[own] + quadratic_forms(outcomes.centred(design), self.bread)
        self.leverages = forms
        return forms
