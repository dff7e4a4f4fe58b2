"""Fusion: whether the observational site agrees with the trials, and how much of it was used."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from trialweave.report.calculator import Setting, Surface
from trialweave.report.figures.balance import OverlapPlot, love_plot
from trialweave.report.figures.curves import curve_parts
from trialweave.report.figures.intervals import interval_plot
from trialweave.report.formats import (
    capitalised,
    counted,
    p_clause,
    p_value,
    percent,
    significant,
)
from trialweave.report.parts import Part
from trialweave.report.report_section import ReportSection, evidence
from trialweave.report.tables import Table
from trialweave.report.trends import Trend, key_part

if TYPE_CHECKING:
    from trialweave.analyses.fusion.result import Result

_CANDIDATES = {"trials-alone": "The trials alone", "bayesian": "The Bayesian model of the bias"}
_ACCOUNTS = {
    "no-bias": "It has no bias",
    "constant-bias": "Its bias is the same for everyone",
    "linear-bias": "Its bias is linear in the moderators",
    "sparse-bias": "Its bias has a few terms of any shape",
    "shapes-only": "Only some shapes that it shows are real",
    "trials-alone": "It tells nothing of the effect",
}
# What each estimator did, and what it needs to be true.
_ESTIMATORS = {
    "auto": (
        "averaging published estimators, a trial-only learner and a Bayesian model of the bias, "
        "with weights that fall exponentially with each one's held-out loss in the trials",
        "A bias too small for the trials to detect is partly taken for an effect.",
    ),
    "shrinkage": (
        "shrinking each stratum's trial estimate toward the observational one (Rosenman, Basse, "
        "Owen and Baiocchi's κ1)",
        "The effect is about the same throughout a stratum.",
    ),
    "propensity-strata": (
        "combining the two sources within strata of the observational propensity score (Rosenman, "
        "Owen, Baiocchi and Banack)",
        "Nothing unmeasured confounds the observational site. The estimator does not check this.",
    ),
    "adaptive": (
        "mixing two kernel smoothers along one score, with less weight on the observational one "
        "where they disagree (Cheng and Cai)",
        "The effect varies along one score only.",
    ),
    "elastic": (
        "pooling linear effect models unless a test told the sources apart (Yang, Zeng and Wang's "
        "elastic analysis)",
        "The effect is linear in the moderators.",
    ),
    "confounding-function": (
        "estimating the effect jointly with a confounding function (Yang, Zeng and Wang)",
        "The observational bias is constant, or linear in the covariates that the plan names.",
    ),
    "kallus": (
        "adding to the observational model a linear correction from the trials (Kallus, Puli and "
        "Shalit)",
        "The observational bias is linear in the moderators, beyond the trials' range too.",
    ),
    "r-learner": (
        "an integrative R-learner with SCAD penalties on a quadratic effect and bias (Wu and Yang)",
        "The effect and the observational bias are each a few quadratic terms.",
    ),
    "cornet": (
        "correcting the heads of a small observational network by a lasso in each trial arm (after "
        "Hatt and others' CorNet, without balancing)",
        "The network's hidden units can express both the effect and the bias.",
    ),
}

# How each departs from the paper that it is named for.
_DEPARTURES = {
    "auto": "Each candidate was fitted to the sums that one regression in the trials implies, and "
    "its held-out loss came from folds simulated from those sums, so it is close to the published "
    "estimator but not equal to it.",
    "shrinkage": "Unlike in the paper, strata were the moderators' cells or else bands of the "
    "observational difference, and each stratum's effects were adjusted and overlap-weighted.",
    "propensity-strata": "Unlike in the paper, the dynamic weights take a stratum's bias from the "
    "adjusted contrast, not an inverse-probability-weighted one, and the average is over the "
    "trials' participants.",
    "adaptive": "Unlike in the paper, the kernels were triangular, the trials were not reweighted, "
    "and Stein's risk estimate chose the penalty.",
    "elastic": "Unlike in the paper, the bias used to choose the test's threshold was shrunk for "
    "chance, and the interval is the trials' own variance plus the squared shift from their "
    "estimate.",
    "confounding-function": "Unlike in the paper, the effect's terms were lines and the "
    "observational difference's clear curves, and variances were model-based, not bootstrapped.",
    "kallus": "Unlike in the paper, the correction had a ridge penalty chosen by Mallows's "
    "criterion, and an interval that includes the observational model's error.",
    "r-learner": "Unlike in the paper, there were at most 40 terms, and only the trials' held-out "
    "loss, in five folds simulated from their sums, chose the penalties.",
    "cornet": "Unlike the paper's three layers of 100 units, the network had one layer of at most "
    "eight, and the lasso left the intercepts free.",
}


class FusionSection(ReportSection):
    result: "Result"

    @property
    def method(self) -> str:
        estimator = self.result.estimator
        return "fusion with observational data" + f" ({estimator})" * (estimator != "auto")

    @property
    def setting(self) -> str:
        alone = "" if self.result.intervals else ", by the trials alone"
        return f"Among {self.result.population}{alone}"

    def findings(self) -> list[str]:
        result, name = self.result, self.result.observational.name
        if result.bias is None or result.confounding is None:
            return [*super().findings(), f"Only an outcome model could be borrowed from {name}."]
        p = result.confounding.p
        return [
            *super().findings(),
            f"There is {evidence(p)} of hidden confounding at {name} ({p_clause(p)}); its average "
            f"bias is {self.measure.phrase(result.bias)}.",
            f"The share borrowed from it is {percent(result.borrowed)}.",
        ]

    @cached_property
    def _trends(self) -> list[Trend]:
        """There is no test, so only a moderator whose ends' intervals are apart counts."""
        trends = (Trend.along(self.words, *each) for each in self.result.curves.items())
        return [trend for trend in trends if trend.apart][:2]

    def who_gains(self) -> list[str]:
        grounds = "the 95% intervals do not overlap"
        return [sentence for trend in self._trends for sentence in self.tell(trend, grounds)]

    def variation(self) -> list[str]:
        if self._trends or not self.result.curves:
            return []
        return ["The effect does not clearly vary with any of the covariates."]

    def key_figure(self) -> Part:
        result = self.result
        main = {"Combined": result.estimates["overall"]} if result.intervals else {}
        main["Trials alone"] = result.trials_alone
        groups = {f"{each.covariate}, combined": each.rows() for each in self._trends}
        caption = f"Among {result.population}, with 95% intervals."
        return key_part(
            "The effect, with and without borrowing", main, groups, self.measure, caption
        )

    def forests(self) -> Iterator[Part]:
        result, site = self.result, self.result.observational
        estimates = {"Trials alone": result.trials_alone}
        if site.effect:
            estimates[f"{site.name} alone, adjusted"] = site.effect
        if result.intervals:
            estimates["Combined"] = result.estimates["overall"]
        main = "Combined" if result.intervals else "Trials alone"
        plot = interval_plot("Source", estimates, self.measure, main=main)
        caption = f"Each is an average over {result.population}."
        if not result.intervals:
            point = self.measure.value(
                result.fused_average, self.measure.precision(result.trials_alone)
            )
            caption += f" The combined average is {point}, and has no valid interval."
        yield Part("The sources side by side", plot, caption)
        if len(result.trials) > 1:
            yield from super().forests()

    def parts(self) -> Iterator[Part]:
        caption = (
            "Each moderator is varied in turn, averaged over the other covariates. The bands "
            "are 95% intervals."
        )
        curves = self.worded(self.result.curves)
        yield from curve_parts("The combined effect", curves, self.measure, caption)
        yield from self._confounding()
        yield from self._borrowing()
        yield from self._comparability()

    def _confounding(self) -> Iterator[Part]:
        bias, test = self.result.bias, self.result.confounding
        if bias is None or test is None:
            return
        rows = [["The average effect", self.measure.cell(bias), p_value(test.average_p)]]
        if test.shape_p is not None:
            rows.append([f"How it varies ({test.shape_df} df)", "", p_value(test.shape_p)])
        yield Part(
            "Hidden confounding",
            Table.of(
                ["The sources differ in", "Bias (95% CI)", "p"],
                [*rows, ["Either", "", p_value(test.p)]],
            ),
            "The bias is the adjusted observational difference less the trials' effect. A real "
            "difference between the settings shows as bias too, and a large p does not rule out a "
            "bias within the interval.",
        )

    def _borrowing(self) -> Iterator[Part]:
        result, name = self.result, self.result.observational.name
        if len(result.candidates) > 1:
            yield self._candidates()
        rows = [["Share borrowed", percent(result.borrowed)]]
        rows += [[_ACCOUNTS[key], percent(weight)] for key, weight in result.accounts.items()]
        rows += [
            [capitalised(key.replace("_", " ")), significant(value)]
            for key, value in result.details.items()
        ]
        caption = "The share runs from 0 for the trials alone to 100% for the observational site."
        if result.accounts:
            caption += f" The other rows are the Bayesian model's weights on accounts of {name}."
        yield Part(f"Borrowed from {name}", Table.of(["Quantity", "Value"], rows), caption)

    def _candidates(self) -> Part:
        precision = self.measure.precision(self.result.trials_alone)
        rows = [
            [
                _CANDIDATES.get(key, key),
                percent(each.weight),
                significant(each.held_out_loss),
                self.measure.value(each.average, precision),
            ]
            for key, each in sorted(self.result.candidates.items(), key=lambda c: -c[1].weight)
        ]
        return Part(
            "What was combined",
            Table.of(["Candidate", "Weight", "Held-out loss", "Average effect"], rows),
            "The loss estimates a candidate's squared error in the effect, less that of the trials "
            "alone, so lower is better. The Bayesian model starts with half of the weight. An "
            "estimator that these data cannot support is not listed.",
        )

    def _comparability(self) -> Iterator[Part]:
        site = self.result.observational
        if overlap := site.overlap:
            edges = [place / len(overlap.treated) for place in range(len(overlap.treated) + 1)]
            shares = {"Treated": overlap.treated, "Controls": overlap.control}
            yield Part(
                f"Overlap at {site.name}",
                OverlapPlot(edges, shares, "Cross-fitted chance of treatment"),
                f"Its {counted(site.n, 'person', 'people')} tell as much as a trial of about "
                f"{overlap.effective_size:,}. A band of very few people may show as empty.",
            )
        if site.balance:
            gaps = {
                self.words.term(term): (each.before, each.after)
                for term, each in site.balance.items()
            }
            yield Part(
                f"Balance at {site.name}",
                love_plot(gaps, "Treated less control"),
                "Each person is weighted by their chance of the other arm. Balance in these "
                "covariates says nothing of unmeasured ones.",
            )

    def methods(self) -> list[str]:
        result, site, options = self.result, self.result.observational, self.options
        moderators, covariates = options.moderating(self.plan), options.rows(self.plan).covariates
        given = f" given {self.words.covariates(moderators)}" if moderators else ""
        sentences = [
            f"We estimated the effect{given}, as a {self.measure.name}, from "
            f"{counted(result.n - site.n, 'randomised person', 'randomised people')} and "
            f"{site.n:,} at an observational site ({site.name}), and averaged it over "
            f"{result.population}."
        ]
        if site.difference is None:
            return [
                *sentences,
                "The observational site had no comparable arms, so its outcome model served only "
                "to adjust a sparse Bayesian regression in the trials.",
            ]
        adjusted = (
            f"adjusted for {self.words.covariates(covariates)}" if covariates else "unadjusted"
        )
        return [
            *sentences,
            f"The observational comparison was {adjusted}, with models of treatment and outcome "
            "cross-fitted in five folds.",
            f"The sources were combined by {_ESTIMATORS[result.estimator][0]}.",
            _DEPARTURES[result.estimator],
            "The trials' outcomes were adjusted for the observational site's outcome model, which "
            "cannot bias a randomised comparison.",
            "We tested for hidden confounding by comparing the two sources' effects. Intervals "
            "and tests allow for any noise that the sites added.",
        ]

    def assumptions(self) -> list[str]:
        if self.result.observational.difference is None:
            return super().assumptions()
        return [
            "Given the moderators, the true effect is the same in the trials and at the "
            "observational site, where treatment was not randomised.",
            _ESTIMATORS[self.result.estimator][1],
            *super().assumptions(),
        ]

    def settings(self) -> dict[str | None, Setting]:
        result = self.result
        if surface := result.surface:
            return {None: Setting([Surface.pointwise(surface.columns, surface.coefficients)])}
        differing = result.differences
        return {
            name: Setting([model], predictive=differing is not None and name is None)
            for name in (None, *(differing.trials if differing else ()))
            if (model := result.model_at(name))
        }
