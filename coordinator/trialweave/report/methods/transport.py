"""Transport: the effect in the target, and how unlike the trials the target is."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trialweave.report.account import LEVEL, Account, Interaction, evidence
from trialweave.report.figures.intervals import interval_plot
from trialweave.report.formats import counted, listed, p_clause, significant
from trialweave.report.methods import transport_parts
from trialweave.report.parts import Part

if TYPE_CHECKING:
    from trialweave.analyses.transport.result import Result

_LABELS = {
    "unadjusted": "Unadjusted, in the trials",
    "imputation": "Imputation (outcome models)",
}


class TransportAccount(Account):
    result: "Result"

    @property
    def headline(self) -> str:
        return "doubly_robust"

    @property
    def setting(self) -> str:
        return f"Carried over to {self.result.target}"

    def label(self, key: str) -> str:
        return _LABELS.get(key) or super().label(key)

    def weights(self, key: str) -> dict[str, float]:
        if key != "unadjusted":
            return super().weights(key)
        return {name: trial.n / self.result.n for name, trial in self.result.trials.items()}

    def findings(self) -> list[str]:
        result = self.result
        return [
            *super().findings(),
            f"Weighted to match that target, the trials' {counted(result.n, 'person', 'people')} "
            f"count as {result.effective_size:,}.",
        ]

    def variation(self) -> list[str]:
        return [
            f"There is {evidence(test.p)} that the effect there varies with {name} "
            f"({p_clause(test.p)})."
            for name, test in self.result.subgroup_agreement.items()
        ]

    def forests(self) -> Iterator[Part]:
        estimates = {self.label(key): each for key, each in self.result.estimates.items()}
        plot = interval_plot("Estimator", estimates, self.measure, main=self.label(self.headline))
        caption = (
            f"The last three are for the target, {self.result.target}, and their intervals include "
            "its sampling error. The doubly robust one is right if either the outcome models or "
            "the weights are."
        )
        yield Part("The estimators side by side", plot, caption)
        if len(self.result.trials) > 1:
            yield from super().forests()

    def forest_caption(self, key: str) -> str:
        caption = super().forest_caption(key)
        if key == self.headline and (test := self.result.agreement):
            caption += (
                f" {test.verdict.removesuffix('.')} (Q = {significant(test.q)} on "
                f"{counted(test.df, 'degree')} of freedom, {p_clause(test.p)})."
            )
        return caption

    def parts(self) -> Iterator[Part]:
        yield from transport_parts.outcomes(self)
        yield from transport_parts.populations(self)
        yield from transport_parts.sensitivity(self)

    def methods(self) -> list[str]:
        options, result = self.options, self.result
        names = listed(list(options.rows(self.plan).covariates))
        known = "known from a published table" if options.table else "read for covariates"
        sentences = [
            f"We estimated the average effect, as a {self.measure.name}, in a target population "
            f"({result.target}; {counted(result.n_target, 'person', 'people')}, {known}), given "
            f"{names}. People who lacked any of these were excluded.",
            "We report a doubly robust estimator, beside outcome-model imputation and weighting "
            "alone.",
        ]
        if result.horizon:
            what = "the restricted mean up to" if options.restricted_mean else "survival to"
            sentences.append(f"Times became jackknife pseudo-values of {what} {self.horizon}.")
        return [*sentences, self._outcome_models(), *self._weighting(), *self._combining()]

    def _outcome_models(self) -> str:
        options = self.options
        binary = self.result.measure == "risk-difference"
        model = f"a {'logistic' if binary else 'linear'} regression for each arm"
        if options.candidates:
            model = f"a super learner (candidates: {listed(options.candidates)})"
        folds = (
            f"cross-fitted in {options.folds} folds" if options.folds > 1 else "not cross-fitted"
        )
        sentence = f"The outcome model was {model}, {folds}."
        if options.table or (options.weights == "logistic" and len(self.result.trials) > 1):
            sentence += " Its mean in the target came from its projection on the target's moments."
        return sentence

    def _weighting(self) -> list[str]:
        options = self.options
        if options.weights == "logistic":
            weights = "were the odds from a logistic regression of being in the target"
        elif options.table:
            spreads = " and standard deviations" * bool(options.table.sds)
            weights = f"came from entropy balancing on the target's means{spreads}"
        else:
            curves = " and, with a penalty, on non-linear terms" * options.curved
            weights = f"came from entropy balancing on the target's means{curves}"
        sentences = [f"Weights {weights}, and were not trimmed."]
        if options.missing_outcomes == "weight":
            sentences.append("To allow for missing outcomes, each arm was weighted by itself.")
        elif options.missing_outcomes == "auto" and options.curved:
            sentences.append("In any trial that lost 5% or more, each arm was weighted by itself.")
        return sentences

    def _combining(self) -> list[str]:
        options, result, sentences = self.options, self.result, []
        if len(result.trials) > 1:
            disagree = result.agreement is not None and result.agreement.p < LEVEL
            random = options.pooling == "reml" or (options.pooling == "auto" and disagree)
            sentences.append(
                (
                    "Trials counted by their total weights, with "
                    if options.weights == "logistic"
                    else "Each trial was transported by itself, and the results were combined with "
                )
                + (
                    "random effects (restricted maximum likelihood)"
                    if random
                    else "a common effect"
                )
                + ", as a test of their agreement at the 5% level decided"
                * (options.pooling == "auto")
                + "."
            )
        if short := sum(not trial.reaches_target for trial in result.trials.values()):
            sentences.append(
                f"For {counted(short, 'trial')} that weights could not bring to the target, slopes "
                "pooled over the trials closed the gap."
            )
        clusters = f", and allow for clustering by {options.cluster}" * bool(options.cluster)
        return [*sentences, f"Intervals include the target's sampling error{clusters}."]

    def assumptions(self) -> list[str]:
        lines = [
            "The covariates include everything that both changes the effect and differs between "
            "the trials and the target. The data cannot confirm this.",
            "The trials have people like everyone in the target.",
            "Treatment and control would be given in the target as they were in the trials.",
            "The outcome models or the weights are right. Each arm's own mean also needs the "
            "outcome itself to carry over, which is a stronger claim.",
        ]
        if self.result.horizon:
            lines.append(
                "Within an arm, censoring is unrelated to prognosis, given the covariates."
            )
        return lines + super().assumptions()

    def interaction(self, term: str) -> Interaction | None:
        test = self.result.subgroup_agreement.get(self.terms[term].variable)
        return Interaction(test.p) if test else None

    def interaction_facts(self) -> list[str]:
        return ["Each p-value is of equal effects in all of a category's levels, in the target."]
