"""Bayesian additive regression trees as an S- or T-learner, through stochtree."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from trialweave_numerics.learners.base import Learner, TrainingRows
from trialweave_numerics.learners.linear import Imputer
from trialweave_numerics.learners.meta import in_arm
from trialweave_protocol.wire import Floats


@dataclass(eq=False)
class BartLearner(Learner):
    """Standard errors come from draws of the arms' difference. A 0/1 outcome gets a probit link."""

    kind: Literal["s", "t"] = "s"
    n_estimators: int = 100
    n_chains: int = 4
    n_burn_in: int = 30  # per chain, after a warm start
    n_draws: int = 50  # per chain
    random_state: int | None = 0

    def _fit(self, rows: TrainingRows) -> None:
        if self.kind not in ("s", "t"):
            raise ValueError(f"kind must be 's' or 't'; got {self.kind!r}")
        self._require_at_least(n_estimators=1, n_chains=1, n_burn_in=0, n_draws=2)
        self._imputer = Imputer.of(rows.features)
        self._binary = bool(np.isin(rows.outcome, (0, 1)).all())
        design = self._imputer.design(rows.features)
        seeds = np.random.default_rng(self.random_state).integers(2**31 - 1, size=2).tolist()
        if self.kind == "s":
            joint = np.column_stack([design, rows.treatment])
            self._models = [self._sample(joint, rows.outcome, seeds[0])] * 2
        else:
            arms = (rows.treatment == 0, rows.treatment == 1)
            self._models = [
                self._sample(design[arm], rows.outcome[arm], seed)
                for arm, seed in zip(arms, seeds, strict=True)
            ]

    def _sample(self, design: Floats, outcome: Floats, seed: int) -> Any:
        try:
            from stochtree import BARTModel, OutcomeModel
        except ImportError as error:
            raise ImportError("BART needs an extra: pip install 'trialweave[bart]'") from error
        if len(outcome) < 3 or np.ptp(outcome) == 0 or not np.ptp(design, axis=0).any():
            return float(outcome.mean())  # nothing to split, which stochtree does not accept
        general: dict[str, Any] = {
            "random_seed": seed,
            "num_threads": 1,
            "num_chains": self.n_chains,
        }
        if self._binary:
            link = OutcomeModel(outcome="binary", link="probit")
            general |= {"outcome_model": link, "sample_sigma2_global": False}
        model = BARTModel()
        model.sample(
            design,
            outcome,
            num_gfr=5 + self.n_chains,
            num_burnin=self.n_burn_in,
            num_mcmc=self.n_draws,
            general_params=general,
            mean_forest_params={
                "num_trees": self.n_estimators,
                "min_samples_leaf": min(5, (len(outcome) - 1) // 2),
            },
        )
        return model

    def _arm_draws(self, design: Floats, arm: int) -> Floats:
        model = self._models[arm]
        if isinstance(model, float) or not len(design):
            return np.full(
                (len(design), self.n_chains * self.n_draws), model if len(design) else 0.0
            )
        return model.predict(
            in_arm(design, arm) if self.kind == "s" else design,
            terms="y_hat",
            scale="probability" if self._binary else "linear",
        )

    def _effect(self, features: Floats) -> Floats:
        return self._effect_and_variance(features)[0]

    def _effect_and_variance(self, features: Floats) -> tuple[Floats, Floats]:
        design = self._imputer.design(features)
        draws = self._arm_draws(design, 1) - self._arm_draws(design, 0)
        return draws.mean(axis=1), draws.var(axis=1, ddof=1)
