"""Transport: the effect in the target, and how unlike the trials the target is."""

from collections.abc import Iterator
from functools import cached_property

from trialweave.analyses.results import Estimate
from trialweave.report.figures.intervals import interval_plot
from trialweave.report.formats import counted, listed, p_clause, percent, significant
from trialweave.report.methods import transport_parts
from trialweave.report.parts import Part
from trialweave.report.report_section import LEVEL, Interaction, evidence
from trialweave.report.trends import Trend, key_part

_LABELS = {
    "unadjusted": "Unadjusted, in the trials",
    "imputation": "Imputation (outcome models)",
}


class TransportSection(transport_parts.TransportFacts):
    @property
    def setting(self) -> str:
        return f"Carried over to {self.result.target}"

    @property
    def method(self) -> str:
        return "transport to another population"

    def label(self, key: str) -> str:
        return _LABELS.get(key) or super().label(key)

    def weights(self, key: str) -> dict[str, float]:
        if key != "unadjusted":
            return super().weights(key)
        return {name: trial.n / self.result.n for name, trial in self.result.trials.items()}

    def findings(self) -> list[str]:
        result = self.result
        wider, test, differ = result.random_effects, result.agreement, []
        if wider and test and test.p < LEVEL and self.options.pooling != "reml":
            span = self.measure.with_unit(self.measure.span(wider))
            differ = [
                f"The trials differ by more than chance would suggest ({p_clause(test.p)}); "
                f"allowing for that, the interval is {span}."
            ]
        people = result.n + result.n_without_outcome
        return [
            *super().findings(),
            *differ,
            f"Weighted to match that target, the trials' {counted(people, 'person', 'people')} "
            f"count as {result.effective_size:,}.",
        ]

    @cached_property
    def _trends(self) -> dict[str, tuple[float, Trend]]:
        """Each subgrouping with its test's p-value, the smallest first."""
        groups, found = self.result.subgroups, {}
        for name, test in sorted(self.result.subgroup_agreement.items(), key=lambda e: e[1].p):
            effects = {
                level: groups[key].estimates[self.headline]
                for level in self.plan.covariates[name].level_names
                if (key := f"{name}[{level}]") in groups
            }
            found[name] = test.p, Trend.of_levels(self.words, name, effects)
        return found

    def _is_borne_out(self, p: float) -> bool:
        return p < LEVEL / len(self._trends)

    def who_gains(self) -> list[str]:
        where = f"in {self.result.target}"
        return [
            sentence
            for p, trend in self._trends.values()
            if self._is_borne_out(p)
            for sentence in self.tell(
                trend, f"{evidence(p)} of a difference {where}, {p_clause(p)}"
            )
        ]

    def spread(self, estimate: Estimate) -> list[str]:
        result, measure, words = self.result, self.measure, self.words
        sentences = []
        if measure.factor == 100:
            carried = result.estimates[self.headline]
            treated, control = (percent(each, 1) for each in (carried.treated, carried.control))
            sentences.append(
                f"There, {self.quantity} would be {treated} with {words.treated} and {control} "
                f"with {words.control}."
            )
        own = self.briefly(result.estimates["unadjusted"], "In the trials themselves")
        return [*sentences, own]

    def variation(self) -> list[str]:
        return [
            f"There is {evidence(p)} that the effect there varies with {trend.covariate} "
            f"({p_clause(p)})."
            for p, trend in self._trends.values()
            if not self._is_borne_out(p)
        ]

    def key_figure(self) -> Part:
        estimates = self.result.estimates
        main = {"In the target": estimates[self.headline], "In the trials": estimates["unadjusted"]}
        groups = {
            f"{trend.covariate}, in the target ({p_clause(p)})": trend.rows()
            for p, trend in list(self._trends.values())[:2]
        }
        caption = f"The target is {self.result.target}. Lines are 95% intervals."
        return key_part("The effect in the target", main, groups, self.measure, caption)

    def forests(self) -> Iterator[Part]:
        estimates = {self.label(key): each for key, each in self.result.estimates.items()}
        plot = interval_plot("Estimator", estimates, self.measure, main=self.label(self.headline))
        caption = (
            f"The last three are for the target, {self.result.target}, and their intervals include "
            "its sampling error. The doubly robust one is right if either the outcome models or "
            "the weights are."
        )
        yield Part("The estimators side by side", plot, caption)
        if len(self.result.trials) > 1 or self.result.sites_pooled:
            yield from super().forests()

    def forest_caption(self, key: str) -> str:
        caption = super().forest_caption(key)
        if key != "unadjusted" and self.result.together:
            caption += (
                " A trial's own rests on linear models; the overall one is not their average."
            )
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
        names = self.words.covariates(options.rows(self.plan).covariates)
        known = "known from a published table" if options.table else "read for covariates"
        sentences = [
            f"We estimated the average effect, as a {self.measure.name}, in a target population "
            f"({result.target}; {counted(result.n_target, 'person', 'people')}, {known}), given "
            f"{names}.",
            "A missing covariate was replaced by its regression on the others, at its own site "
            "or, if that never collected it, over the other sites."
            if result.together and options.fills_covariates
            else "People who lacked any of these were excluded.",
            "We report the doubly robust estimator of Zhang and colleagues (Cappiello et al. "
            "2021), beside outcome-model imputation and weighting alone.",
        ]
        if options.people.weights:
            sentences.append(
                f"The target's people were weighted by {options.people.weights}; the survey's own "
                "strata and clusters were not allowed for."
            )
        if not result.together:
            return [*sentences, "Each trial was transported by itself, and the results combined."]
        return [*sentences, self._outcome_models(), *self._weighting(), *self._combining()]

    def _outcome_models(self) -> str:
        options = self.options
        logistic = self.result.measure == "risk-difference" and not options.table
        sentence = (
            f"The outcome model was a {'logistic' if logistic else 'linear'} regression for each "
            "arm, fitted to all the trials"
        )
        if options.candidates:
            sentence += (
                ", with squares, products and waves of the covariates under a sparsity prior. "
                f"In each trial a super learner (candidates: {listed(options.candidates)}) was "
                "fitted to its residuals. Unlike Zhang's, that learner stayed at its site, so it "
                "reduced the variance but was not averaged over the target"
            )
        if options.folds == 1:
            return f"{sentence}. Models were not cross-fitted."
        return (
            f"{sentence}. Predictions were cross-fitted in {options.folds} folds of each trial; a "
            "fold was taken out of the regression by a Newton step, and not by a new fit."
        )

    def _weighting(self) -> list[str]:
        options = self.options
        recipe = options.recipe(options.rows(self.plan))
        if recipe.logistic:
            weights = "were the odds from a logistic regression of being in the target"
        elif options.weights == "learned":
            weights = (
                "were a log-linear density ratio, whose curves and penalty were chosen by "
                "cross-validation"
            ) + ", cross-fitted in both samples" * recipe.cross_fitted
        else:
            spreads = " and standard deviations" * bool(options.table and options.table.sds)
            curves = " and, with a penalty, on non-linear terms" * (not options.table)
            weights = (
                "came from entropy balancing (where Zhang models the density ratio) on the "
                f"target's means{(spreads + curves) * recipe.curved}"
            )
        sentences = [
            f"Weights {weights}. Unless every site's policy was open, none could exceed a limit of "
            "at least four times their root mean square."
        ]
        if recipe.by_arm:
            sentences.append(
                "Each arm was weighted by itself, which allows for missing outcomes and for "
                "allocation that varied with the covariates."
            )
        return sentences

    def _combining(self) -> list[str]:
        options, result, sentences = self.options, self.result, []
        if len(result.trials) > 1 or result.sites_pooled:
            sentences.append(
                "Zhang's estimators are for one trial; here the trials were carried together, "
                "each with its own chance of treatment and its own baseline."
            )
        if result.agreement:
            sentences.append(
                "Weights and intervals allow for random effects of the trials (restricted maximum "
                "likelihood, from each large trial's own estimate)."
                if options.pooling == "reml"
                else "We assumed one effect in all the trials, given the covariates, and tested it."
            )
        clusters = f", and allow for clustering by {options.cluster}" * bool(options.cluster)
        errors = "the target's sampling error and any noise that the sites added"
        return [*sentences, f"Intervals include {errors}{clusters}."]

    def assumptions(self) -> list[str]:
        lines = [
            "The covariates include everything that both changes the effect and differs between "
            "the trials and the target. The data cannot confirm this.",
            "The trials have people like everyone in the target.",
            "Treatment and control would be given in the target as they were in the trials.",
            "The outcome models or the weights are right. Each arm's own mean also needs the "
            "outcome itself to carry over, which is a stronger claim.",
        ]
        return lines + super().assumptions()

    def interaction(self, term: str) -> Interaction | None:
        test = self.result.subgroup_agreement.get(self.terms[term].variable)
        return Interaction(test.p) if test else None

    def interaction_facts(self) -> list[str]:
        return ["Each p-value is of equal effects in all of a category's levels, in the target."]
