"""The methods and assumptions of meta-analyses, as the options that ran make them."""

import numpy as np

from trialweave.analyses.meta.result import FEW_TRIALS, Result
from trialweave.report.formats import counted, listed, significant
from trialweave.report.parts import extra
from trialweave.report.report_section import ReportSection


class RegressionFacts(ReportSection):
    """What the methods text needs of the section."""

    result: Result

    @property
    def method(self) -> str:
        if self.result.method == "aggregate":
            return "meta-analysis of published results"
        return f"{self.result.method} meta-analysis" if self.trial_count > 1 else "regression"

    @property
    def trial_count(self) -> int:
        return len(self.result.trials) + self.result.small_trials

    @property
    def random(self) -> bool:
        kind = extra(self.options, "effects") or self.options.pooling
        return kind != "common" and self.trial_count > 1


def methods(account: RegressionFacts) -> list[str]:
    options, result = account.options, account.result
    if result.method == "aggregate":
        source = counted(len(result.trials), "trial")
        sentences = [f"We took {account.measure.name}s from a published table of {source}."]
        sentences += _corrections(account)
        return [*sentences, *_pooling(account), *_meta_regression(options.moderators)]
    sentences = _one_stage(account) if result.method == "one-stage" else _two_stage(account)
    for name, knots in options.splines.items():
        places = listed([significant(knot, 6) for knot in knots])
        label = account.words.covariate(name)
        sentences.append(f"We gave {label} a restricted cubic spline with knots at {places}.")
    if strata := account.plan.treatment and account.plan.treatment.strata:
        own = _baseline(account)
        sentences.append(f"Within a trial, each stratum of {listed(strata)} had its own {own}.")
    if result.small_trials or any(each.blurred_effect for each in result.trials.values()):
        sentences.append(
            "Trials' own estimates carried noise for privacy. Pooled estimates came from a "
            "securely aggregated total over all trials, whose noise of one person's part the "
            "intervals allow for."
        )
    if result.published:
        sentences += [
            f"We added the results of {counted(len(result.published), 'published trial')}.",
            *_corrections(account),
        ]
    if result.horizon and account.measure.name == "hazard ratio":
        sentences.append(f"Follow-up was censored at {account.horizon}.")
    if account.measure.name == "rate ratio" and account.trial_count > 1:
        shared = result.method == "one-stage" or "overall" in result.from_scores
        sentences.append(
            "One overdispersion served all trials."
            if shared
            else "Each trial had its own overdispersion."
        )
    if account.competing and account.measure.name == "hazard ratio":
        sentences.append("Hazard ratios are cause-specific: a competing event ended follow-up.")
    return sentences


def _corrections(account: RegressionFacts) -> list[str]:
    if not (corrected := extra(account.options.published, "corrected")):
        return []
    purpose = ", for the variance alone" * (account.measure.name == "risk difference")
    return [
        f"In {counted(corrected, 'trial')} with an empty cell, each count had ½ added{purpose}."
    ]


def _model(account: RegressionFacts) -> str:
    options, exposure = account.options, extra(account.outcome, "exposure")
    model = {
        "odds ratio": "proportional odds " * bool(extra(account.outcome, "levels"))
        + "logistic regression",
        "risk ratio": "Poisson regression",
        "rate ratio": "negative binomial regression"
        + f" with the logarithm of {exposure} as offset" * bool(exposure),
        "hazard ratio": f"Cox regression ({options.ties.title()}'s method for ties)",
    }.get(account.measure.name, "linear regression")
    if account.at_horizon:
        model += f" of pseudo-values of the {account.at_horizon}"
    names = list(dict.fromkeys(options.moderators + options.adjust))
    penalty = " with Firth's penalty" * (extra(options, "penalty") == "firth")
    return f"{model}{penalty}" + (
        f", adjusted for {account.words.covariates(names)}" if names else ""
    )


def _baseline(account: RegressionFacts) -> str:
    if extra(account.outcome, "levels"):
        return "set of thresholds"
    return "baseline hazard" if account.measure.name == "hazard ratio" else "intercept"


def _interactions(account: RegressionFacts) -> str:
    names = account.options.moderators
    return (
        f"A second model added the interaction of treatment with {account.words.covariates(names)}"
    )


def _two_stage(account: RegressionFacts) -> list[str]:
    options = account.options
    rows = options.rows(account.plan)
    if not options.method_for(rows).robust or options.penalty == "firth":
        errors = "model-based"
    elif rows.model.jackknife and not options.cluster:
        errors = "from the jackknife"
    elif options.cluster:
        errors = f"robust to clustering by {options.cluster}"
    else:
        errors = "robust (Lin–Wei)" if account.measure.name == "hazard ratio" else "robust (HC3)"
    first = "In a two-stage meta-analysis, each" if account.trial_count > 1 else "The"
    return [
        f"{first} trial's {account.measure.name} was estimated by {_model(account)}.",
        *([f"{_interactions(account)}."] if options.moderators else []),
        f"Standard errors were {errors}.",
        *_pooling(account),
        *_scores(account),
        *_meta_regression(tuple(options.trial_moderators)),
    ]


def _scores(account: RegressionFacts) -> list[str]:
    if not (models := account.result.from_scores):
        return []
    what = "estimates" if "overall" in models else "interactions"
    return [
        f"Since many trials had too few people or events for a sound estimate of their own, the "
        f"pooled {what} came instead from the trials' scores, as in a model stratified by trial"
        + ", with one scoring step for the variance between trials" * account.random
        + "."
    ]


def _pooling(account: RegressionFacts) -> list[str]:
    options, result = account.options, account.result
    if account.trial_count < 2:
        return []
    if not account.random:
        sentences = ["Estimates were pooled by inverse variance, with a common effect."]
    else:
        estimator = "restricted maximum likelihood"
        estimator = "the DerSimonian–Laird method" if options.pooling == "dl" else estimator
        interval = "Hartung–Knapp–Sidik–Jonkman intervals, never narrower than Wald's"
        interval = "Wald intervals" if options.interval == "wald" else interval
        sentences = [
            f"Estimates were pooled with random effects, the variance between trials estimated by "
            f"{estimator}, with {interval}."
        ]
    splines = set(extra(options, "splines") or ()) & set(options.moderators)
    if (options.joint or splines) and result.between and len(result.between.keys) > 1:
        correlated = np.triu(result.between.values, 1).any()
        sentences.append(
            "A model's terms were pooled together, by multivariate meta-analysis"
            + (" with correlated random effects." if correlated else ".")
        )
    return sentences


def _meta_regression(names: tuple[str, ...]) -> list[str]:
    return [f"The trials' effects were regressed on {listed(names)}."] if names else []


def _one_stage(account: RegressionFacts) -> list[str]:
    options, result = account.options, account.result
    baseline = _baseline(account)
    baseline = "a random intercept" if options.intercept == "random" else f"a separate {baseline}"
    sentences = [
        f"In a one-stage meta-analysis, the {account.measure.name} was estimated by "
        f"{_model(account)}, with {baseline} for each trial."
    ]
    if options.moderators:
        within = options.centering == "within-site"
        sentences.append(
            _interactions(account)
            + (
                ", centred within trials, each of which had its own slopes."
                if within
                else ", within and across trials together."
            )
        )
    if account.random:
        linear = options.rows(account.plan).family == "linear"
        varying = "Treatment" + ", moderators" * (options.centering == "none")
        varying += " and interactions had independent random effects"
        sentences.append(
            (varying if options.moderators else "Treatment had a random effect")
            + " by trial, estimated by restricted maximum likelihood"
            + ("." if linear else " with penalised quasi-likelihood.")
        )
    elif account.trial_count > 1:
        sentences.append("The effect was common to all trials.")
    errors = "robust" if options.method_for(options.rows(account.plan)).robust else "model-based"
    errors += f" to clustering by {options.cluster}" * bool(options.cluster)
    interval = "t" if result.estimates["overall"].df else "Wald"
    return [*sentences, f"Standard errors were {errors}, with {interval} intervals."]


def assumptions(account: RegressionFacts) -> list[str]:
    options, trials, lines = account.options, account.trial_count, []
    if account.random:
        lines.append(
            "The trials' true effects are draws from one normal distribution."
            + f" With {trials} trials, its spread is poorly known." * (trials < FEW_TRIALS)
        )
    elif trials > 1:
        lines.append("Every trial has the same true effect.")
    if straight := [
        name
        for name in options.moderators
        if name in account.terms and name not in (extra(options, "splines") or ())
    ]:
        scale = account.measure.stored.name
        along = account.words.covariates(straight)
        lines.append(f"The {scale} changes in a straight line with {along}.")
    if account.measure.name == "hazard ratio":
        lines.append("Hazards are proportional, and censoring is unrelated to prognosis.")
    if extra(account.outcome, "levels") and account.result.sites_used:
        lines.append("The odds ratio is the same at every cut between levels.")
    if account.result.published:
        lines.append("The published trials are a fair sample of those that were run.")
    return lines
