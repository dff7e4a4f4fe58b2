"""A mixed model's fit at one visit, restated as ordinary least squares.

Pooling, noise and networks are written for a linear regression on the people who have the outcome.
So that regression's columns are stretched, and its outcomes moved, until its coefficients and their
covariance are the mixed model's. Its residuals keep their pattern.
"""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np

from trialweave_numerics.likelihoods import Outcomes, independent_columns, pseudo_inverse
from trialweave_numerics.local_fits import own_effects
from trialweave_numerics.repeated_measures import RepeatedMeasures
from trialweave_numerics.tall_matrices import inverse_root
from trialweave_protocol.wire import Flags, Floats, Integers

_FEWEST_FOR_A_JACKKNIFE = 10  # degrees of freedom
_MOST_RESTORED = 2  # or a large trial that few completed would weigh as if all had
_NOTHING = 1e-9  # beside columns of unit scale


@dataclass(frozen=True)
class Visits:
    """A trial's randomised people. The `observed` ones, who have the chosen visit, come first."""

    outcomes: Floats  # people × visits, NaN where one was missed
    chosen: int
    observed: Outcomes
    arm: Integers
    stratum: Integers
    cluster: Integers | None
    jump_to_reference: bool
    jackknife: bool  # or else the model's own covariance
    _fits: dict[bytes, RepeatedMeasures] = field(default_factory=dict)

    def regression(self, columns: Floats, effects: int, visit: int) -> tuple[Floats, Outcomes]:
        """From everyone's columns, whose first `effects` involve treatment, to the observed's."""
        count, intercepts = len(self.observed.values), np.unique(self.stratum)
        scales = np.abs(columns).max(axis=0, initial=0)
        scales[scales == 0] = 1
        design = np.column_stack([self.stratum[:, None] == intercepts, columns / scales])
        both = np.flatnonzero(~np.isnan(self.outcomes[:count, visit]))
        kept, loadings = _basis(design[both])
        slopes = kept & (np.arange(len(kept)) >= len(intercepts))
        if not slopes.any():
            # Nothing is compared here, but a visit's level and spread can still count.
            values = self.outcomes[:count, visit]
            values = np.nan_to_num(values, nan=values[both].mean() if len(both) else 0)
            return columns[:count] * (len(both) == count), replace(self.observed, values=values)

        # Columns that those people cannot tell from the others keep only what is new in the rest.
        spare, fitted = design[:, ~kept] - design[:, kept] @ loadings[:, ~kept], design.copy("F")
        fitted[:, ~kept] = spare * (np.abs(spare) > _NOTHING)
        fit, place = self._fit(fitted, visit)
        coefficients, variance, changes = fit.coefficients[place], fit.variance(place), None
        information, seen = _profiled(fit.information(place), slopes), ~np.isnan(self.outcomes)
        if self.jackknife and count - kept.sum() >= _FEWEST_FOR_A_JACKKNIFE:
            changes = fit.without_each(place, exactly=self.jump_to_reference)
        # A weight that followed a tiny trial's dropouts would follow its outcomes too.
        restored = seen.any(axis=1).sum() / seen[:, visit].sum() if fit.steadied else 1
        restored = min(restored, _MOST_RESTORED)
        if self.jump_to_reference:
            # What treatment adds to each dropout's mean, by coefficient of the fitted columns.
            stayed = seen[:, visit:].sum(axis=1) > 0
            gained = design * np.isin(np.arange(len(kept)) - len(intercepts), np.arange(effects))
            gained = (gained - gained[:, kept] @ loadings * ~kept) * ~stayed[:, None]
            left, changes = _jumped(fitted, gained, coefficients, changes)
            # Without the jackknife the variance is that of a trial that lost nobody, or too large.
            share = stayed[self.arm > 0].mean() if self.arm.any() else 1
            undone = np.linalg.pinv(left[np.ix_(slopes, slopes)]) * share
            coefficients, information = left @ coefficients, undone.T @ information @ undone
        else:
            variance *= restored

        own, residuals = design[:count, kept], np.zeros(count)
        if len(both) > kept.sum():
            residuals[both] = _residuals(self.outcomes[both, visit], own[both])
        residuals *= np.sqrt(variance * (count - kept.sum()) / (residuals @ residuals or 1))
        centred = _residuals(own[:, slopes[kept]], own[:, ~slopes[kept]])
        jackknifed = None if changes is None else self._jackknifed(changes[:, slopes])
        stretched = self._stretched(centred, residuals, information * restored, jackknifed)
        # Residuals set the noise, so a jackknife's gain must be in them and not in the columns.
        gain = np.sqrt(np.square(stretched[:, 0]).sum() / (information[0, 0] * restored or 1)) or 1
        own[:, slopes[kept]] += stretched / gain - centred
        residuals /= gain
        outcomes = replace(self.observed, values=own @ coefficients[kept] + residuals)
        design = design[:count]
        design[:, kept], design[:, ~kept] = own, own @ loadings[:, ~kept]
        return design[:, len(intercepts) :] * scales, outcomes

    def _stretched(
        self, columns: Floats, residuals: Floats, information: Floats, jackknifed: Floats | None
    ) -> Floats:
        """The nearest columns whose sandwich is the jackknife's, or else with that information."""
        whitening = inverse_root(columns.T @ columns, np.zeros(columns.shape[1])).T
        triangle = np.linalg.inv(whitening)
        if jackknifed is not None:
            wanted, basis = triangle @ jackknifed @ triangle.T, (whitening.T @ columns.T).T
            found = own_effects(basis, replace(self.observed, values=residuals), True, False)[1]
            if _is_definite(wanted) and _is_definite(found):
                root = _power(found, 0.5)
                return basis @ (root @ _power(root @ wanted @ root, -0.5) @ root @ triangle)
        return columns @ (whitening @ _power(whitening.T @ information @ whitening, 0.5) @ triangle)

    def _fit(self, columns: Floats, visit: int) -> tuple[RepeatedMeasures, int]:
        """And the visit's place in it. Another that is empty or constant is left out."""
        varied = np.array([np.fmax.reduce(y) > np.fmin.reduce(y) for y in self.outcomes.T])
        varied[visit] = True
        if (
            key := varied.tobytes() + hashlib.sha256(columns.ravel("F").data).digest()
        ) not in self._fits:
            self._fits[key] = RepeatedMeasures(columns, self.outcomes[:, varied])
        return self._fits[key], int(varied[:visit].sum())

    def _jackknifed(self, changes: Floats) -> Floats:
        """A cluster's change is its people's, and larger by its share of their arm."""
        if self.cluster is not None:
            cell = self.cluster * (self.arm.max() + 1) + self.arm
            sizes, arms = np.bincount(cell)[cell], np.bincount(self.arm)[self.arm]
            changes = changes * ((arms - 1) / np.maximum(arms - sizes, 1))[:, None]
            unit = np.unique(self.cluster, return_inverse=True)[1]
            changes = np.column_stack([np.bincount(unit, column) for column in changes.T])
        changes = changes - changes.mean(axis=0)
        return changes.T @ changes * (1 - 1 / len(changes))


def _jumped(
    columns: Floats, gained: Floats, coefficients: Floats, changes: Floats | None
) -> tuple[Floats, Floats | None]:
    """The regression on everyone's conditional means, once dropouts lose what they `gained`.

    Were they missing at random, that regression would give the mixed model's own coefficients. This
    gives the map from those to the new ones, and how these change without each person.
    """
    bread = pseudo_inverse(columns.T @ columns)
    lost = bread @ columns.T @ gained
    if changes is not None:
        # Leaving a person out changes the model, and also takes their row from this regression.
        pulls = columns @ bread
        slack = 1 - np.einsum("ij,ij->i", pulls, columns)
        misfit = np.einsum("ij,ij->i", gained - columns @ lost, coefficients + changes)
        changes = changes - changes @ lost.T + pulls * (misfit / slack.clip(_NOTHING))[:, None]
    return np.eye(len(lost)) - lost, changes


def _basis(design: Floats) -> tuple[Flags, Floats]:
    """The columns that are no combination of earlier ones, and how they give every column."""
    products = design.T @ design
    kept = independent_columns(products)
    loadings = np.linalg.solve(products[np.ix_(kept, kept)], products[kept])
    loadings[:, kept] = np.eye(kept.sum())
    return kept, loadings * (np.abs(loadings) > _NOTHING)


def _residuals(values: Floats, columns: Floats) -> Floats:
    return values - columns @ (pseudo_inverse(columns.T @ columns) @ (columns.T @ values))


def _profiled(information: Floats, own: Flags) -> Floats:
    crossed = information[np.ix_(~own, own)]
    taken = crossed.T @ pseudo_inverse(information[np.ix_(~own, ~own)]) @ crossed
    return information[np.ix_(own, own)] - taken


def _power(matrix: Floats, exponent: float) -> Floats:
    roots, vectors = np.linalg.eigh(matrix)
    return (vectors * roots.clip(0) ** exponent) @ vectors.T


def _is_definite(matrix: Floats) -> bool:
    roots = np.linalg.eigvalsh(matrix)
    return bool(roots[0] > 1e-6 * roots[-1] > 0)
