"""How each arm's effect varies between people, from interactions within the sites' trials."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trialweave.analyses.meta.result import JointTest, PooledEstimate
from trialweave.analyses.network.pooling import Pooled
from trialweave.analyses.network.result import ArmEffect, versus
from trialweave_numerics.derivations.arms import SiteRows, is_covariance
from trialweave_numerics.networks import Contrasts, pieces
from trialweave_protocol.layout import MODERATED, cells, centres, number_terms
from trialweave_protocol.plan.network import Network
from trialweave_protocol.wire import Floats


class _Trial(NamedTuple):
    """Its effects at the centres, and then each term's interactions."""

    parts: dict[int, Contrasts]  # those that it estimated
    covariance: Floats  # by later arm and part, twice over


class Moderation:
    """Each part is pooled as a network of its own. They are correlated through the trials."""

    def __init__(self, sites: SiteRows, arms: Sequence[str], options: Network) -> None:
        self.rows, self.reference = sites.rows, arms[0]
        self.terms = self.rows.moderating_terms
        means = {name: _means(sites, name) for name in sites.contrasts}
        people = [sites.people(name).sum() for name in means]
        pooled = np.average(list(means.values()), axis=0, weights=people)
        self.at, origin = centres(self.rows, dict(zip(self.terms, pooled.tolist(), strict=True)))
        self.origin = np.array([origin[term] for term in self.terms])
        self.trials = [
            trial
            for name in means
            if (trial := self._trial(sites, name, self.origin - means[name]))
        ]
        self.parts: dict[int, Pooled] = {}
        for part in range(1 + len(self.terms)):
            own = [trial.parts[part] for trial in self.trials if part in trial.parts]
            for piece in pieces(each.arms for each in own):
                if self.reference in piece:
                    linked = [each for each in own if each.arms[0] in piece]
                    self.parts[part] = Pooled(linked, [a for a in arms if a in piece], options)

    def _trial(self, sites: SiteRows, name: str, steps: Floats) -> _Trial | None:
        arms, width = sites.contrasts[name].arms, 1 + len(self.terms)
        given, later = sites.answers[name].effects.get(MODERATED), len(arms) - 1
        if not given or given.values.shape != (later * width,):
            return None
        known = np.asarray((np.diag(given.covariance).reshape(later, width) > 0).all(axis=0))
        estimated = {term for term, flag in zip(self.terms, known[1:], strict=True) if flag}
        moved = np.eye(width)
        moved[0, 1:] = steps * known[1:]
        # Without one of the moderators, the arms' effects are at another point altogether.
        known[0] &= all(estimated & {*self.rows.terms_of([m])} for m in self.rows.moderators)
        by_arm = np.kron(np.eye(later), moved)
        values = (by_arm @ given.values).reshape(later, width)
        covariance = (by_arm @ given.covariance @ by_arm.T).reshape(later, width, later, width)
        parts = {
            part: Contrasts(arms, values[:, part], covariance[:, part, :, part])
            for part in np.flatnonzero(known).tolist()
            if is_covariance(covariance[:, part, :, part], later)
        }
        return _Trial(parts, covariance)

    def estimates(self) -> dict[str, PooledEstimate]:
        return {
            f"{versus(arm, self.reference)}:{self.terms[part - 1]}": estimate
            for part, pooled in self.parts.items()
            for arm, estimate in pooled.against_reference().items()
            if part
        }

    def _loadings(self, part: int, trial: _Trial) -> Floats:
        """How a part's pooled effects move with a trial's own."""
        pooled, own = self.parts[part], trial.parts.get(part)
        if own is None or own.arms[0] not in pooled.arms:
            return np.zeros((len(pooled.arms), len(trial.covariance)))
        return pooled.fit.covariance @ own.design(pooled.arms).T @ own.weights(pooled.fit.tau2)

    def _joint(self, wanted: Sequence[tuple[int, str]]) -> tuple[Floats, Floats]:
        """The values and covariance of these parts of these arms."""
        places = [(part, self.parts[part].arms.index(arm)) for part, arm in wanted]
        parts, covariance = [part for part, _ in places], np.zeros((len(places),) * 2)
        for trial in self.trials:
            loadings = {part: self._loadings(part, trial) for part in {*parts}}
            rows = np.array([loadings[part][arm] for part, arm in places])
            among = trial.covariance[:, parts][:, :, :, parts]
            covariance += np.einsum("ia,aibj,jb->ij", rows, among, rows)
        for i, j in np.argwhere(np.equal.outer(parts, parts)):
            covariance[i, j] = self.parts[parts[i]].covariance[places[i][1], places[j][1]]
        return np.array([self.parts[part].fit.effects[arm] for part, arm in places]), covariance

    def _df(self, wanted: Sequence[tuple[int, str]]) -> int | None:
        return min(filter(None, (self.parts[part].df for part, _ in wanted)), default=None)

    def tests(self) -> dict[str, JointTest]:
        tests = {}
        for name in self.rows.moderators:
            parts = [1 + self.terms.index(term) for term in self.rows.terms_of([name])]
            if wanted := [(p, a) for p in parts if p in self.parts for a in self.parts[p].arms[1:]]:
                tests[name] = JointTest.wald(*self._joint(wanted), self._df(wanted))
        return tests

    def effects(self) -> dict[str, ArmEffect]:
        effects = {}
        for arm in self.parts[0].arms[1:] if 0 in self.parts else ():
            wanted = [(part, arm) for part, pooled in self.parts.items() if arm in pooled.arms]
            (values, covariance), slopes = self._joint(wanted), [part - 1 for part, _ in wanted[1:]]
            effects[versus(arm, self.reference)] = ArmEffect(
                terms=tuple(self.terms[place] for place in slopes),
                origin=self.origin[slopes],
                coefficients=values,
                covariance=covariance + np.diag([self.parts[part].fit.tau2 for part, _ in wanted]),
                df=self._df(wanted),
            )
        return effects

    def gaps(self, arms: Mapping[str, object]) -> Iterator[str]:
        lacking: dict[tuple[str, ...], list[str]] = {}
        for part, term in enumerate(self.terms, 1):
            known = self.parts[part].arms if part in self.parts else [self.reference]
            lacking.setdefault(tuple(arm for arm in arms if arm not in known), []).append(term)
        for own, terms in lacking.items():
            if own:
                yield (
                    f"The sites' trials do not show how the effect against {self.reference} varies "
                    f"with {', '.join(terms)}, for want of trials, people or events, for these "
                    f"arms: {', '.join(own)}"
                )


def _means(sites: SiteRows, name: str) -> Floats:
    """Of a trial's moderating terms."""
    rows, answer = sites.rows, sites.answers[name]
    counts = np.reshape(answer.counts, (-1, rows.arms))[:, list(sites.shown[name])].sum(axis=1)
    shares = (counts / sites.people(name).sum()).clip(0, 1).tolist()
    means = dict(zip(cells(rows), shares, strict=True))
    means |= dict(zip(number_terms(rows), answer.numbers.means, strict=True))
    return np.array([means[term] or 0.0 for term in rows.moderating_terms])
