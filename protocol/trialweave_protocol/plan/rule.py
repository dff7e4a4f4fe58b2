"""Options and permits of a treatment rule."""

from typing import Any, Literal

from pydantic import Field, FiniteFloat

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.operations.describe import Describe
from trialweave_protocol.operations.gains import SumGains
from trialweave_protocol.permits import Permit
from trialweave_protocol.plan.base import Names, Variables
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.plan.differences import Differences


class Rule(Differences):
    """Whom to treat: a small tree, learnt from two thirds of the people and judged on the rest."""

    searches_covariates = True

    method: Literal["rule"]
    covariates: Names | None = Field(
        default=None, min_length=1, description="Those that the rule may ask about; by default all."
    )
    threshold: FiniteFloat = Field(
        default=0.0, description="The least benefit worth treating for; 0.02 is 2 points of risk."
    )
    share: float = Field(
        default=1.0, gt=0, le=1, description="The most that can be treated, as a share of people."
    )
    small_sites: Literal["pool", "leave-out"] = Field(
        default="pool", description="What becomes of trials too small to answer alone."
    )

    @property
    def most_rounds(self) -> int:
        return self.learner.most_rounds

    @property
    def learner(self) -> Cate:
        """The analysis of the people from whom the rule is learnt."""
        shared = self.model_fields_set & Cate.model_fields.keys()
        given = {name: getattr(self, name) for name in shared}
        options = Cate.model_validate(given | {"method": "cate", "diagnostics": False})
        options.set_apart(self._observational)
        return options

    def gain(self, plan: Variables) -> int:
        """1 where an effect above zero is a benefit, and -1 where one below zero is."""
        outcome, rows = self.outcome or plan.outcome, self._scored_rows(plan, self.covariates)
        if outcome and outcome.mixes_good_and_bad(rows.scale.measure):
            raise ValueError(
                f"{rows.scale.measure} counts a good event and competing ones alike, so a rule "
                'cannot tell which way is good; use measure = "cumulative-incidence-difference"'
            )
        if not (outcome and (sign := outcome.gain(rows.scale.measure))):
            raise ValueError(
                'a rule must know which way is good; add better = "lower" or "higher" to the '
                'outcome ("lower" for an event that is bad)'
            )
        return sign

    def rows(self, plan: Variables) -> CohortDefinition:
        if self.cluster:
            raise ValueError(
                "a rule is judged person by person, so it cannot honour cluster; use "
                'method = "cate" or "subgroups"'
            )
        self.gain(plan)
        rows = self._scored_rows(plan, self.covariates)
        if not rows.covariates:
            raise ValueError("a rule needs a variable in [covariates]")
        if abs(self.threshold) >= rows.scale.bound:
            cure = "; write 0.02 for 2 points" * rows.scale.binary
            raise ValueError(
                f"threshold is beyond any effect, of {rows.scale.bound:g} at most{cure}"
            )
        return rows

    def permits(self, name: str, plan: Variables) -> list[Permit]:
        rows = self.rows(plan)
        whole: dict[str, Any] = {
            "analysis": name,
            "rows": rows,
            "sites": self.trial_sites,
            "small_trials": self.small_sites == "pool",
        }
        part = whole | {"rows": rows.model_copy(update={"learning": True})}
        # The judging takes the round, and the share of μ², of each trial's own deviations.
        learning = [
            Permit.of(
                each.kind, masked=each.masked, settings=each.settings, calls=each.calls, **part
            )
            for each in self.learner.permits(name, plan)
            if each.kind is not Describe and (each.masked or not each.steered)
        ]
        return [
            Permit.of(Describe, **whole),
            *learning,
            *(Permit.of(kind, masked=True, **whole) for kind in (SumAverage, SumGains)),
        ]
