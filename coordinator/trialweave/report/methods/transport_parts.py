"""Transport's diagnostics: the arms and subgroups, the two populations, and what could be off."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from trialweave.report.figures.balance import OverlapPlot, love_plot
from trialweave.report.figures.intervals import interval_plot
from trialweave.report.formats import (
    Shown,
    capitalised,
    decimals_for,
    number,
    p_clause,
    percent,
    significant,
)
from trialweave.report.measures import Measure
from trialweave.report.parts import LONG, Part
from trialweave.report.report_section import ReportSection
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.analyses.transport.result import Ratio, Result


class TransportFacts(ReportSection):
    """What the parts need of the section."""

    result: "Result"

    @property
    def headline(self) -> str:
        return "doubly_robust"


def outcomes(account: TransportFacts) -> Iterator[Part]:
    result, measure = account.result, account.measure
    show, rows = percent if measure.factor != 1 else number, []
    for key, each in result.estimates.items():
        arms = [show(mean, measure.precision(each)) for mean in (each.treated, each.control)]
        rows.append([account.label(key), *arms, _ratio(each.ratio)])
    plain = {
        "risk-difference": "Risk of the event",
        "rate-difference": f"Rate in {measure.unit}",
        "mean-level-difference": "Mean level, with the lowest as 0",
    }.get(result.measure, "Mean outcome")
    quantity = capitalised(account.at_horizon or plain)
    table = Table.of(["Estimator", *measure.arms, "Ratio (95% CI)"], rows)
    yield Part(f"{quantity}, by arm", table)
    if groups := result.subgroups.values():
        effects = {
            account.words.term(name): each.estimates[account.headline]
            for name, each in result.subgroups.items()
        }
        notes = {
            "In trials": [number(each.n) for each in groups],
            "In target": [number(each.n_target) for each in groups],
        }
        tests = [
            f"{account.words.covariate(name)}: {p_clause(t.p)}."
            for name, t in result.subgroup_agreement.items()
        ]
        caption = "Doubly robust estimates." + " Tests of equal effects by " * bool(tests)
        plot = interval_plot("Subgroup", effects, measure, notes=notes)
        yield Part("The effect in the target's subgroups", plot, caption + " ".join(tests))


def _ratio(ratio: "Ratio | None") -> str:
    if ratio is None:
        return ""
    return Measure("ratio").cell(ratio, max(decimals_for((ratio.upper - ratio.lower) / 2), 2))


def populations(account: TransportFacts) -> Iterator[Part]:
    result = account.result

    def cell(term: str, mean: float | None, sd: float | None = None) -> str:
        if mean is None:
            return ""
        if term in account.terms and account.terms[term].level is not None:
            return percent(mean, 1)
        decimals = decimals_for((result.baseline[term].trials_sd or abs(mean)) / 10)
        text = number(mean, decimals)
        return text if sd is None else Shown(f"{text} ({number(sd, decimals)})", mean, sd=sd)

    sizes = [number(n) for n in (result.n, result.effective_size, result.n_target)]
    rows = [
        [
            account.words.term(t),
            cell(t, row.trials, row.trials_sd),
            cell(t, row.weighted),
            cell(t, row.target, row.target_sd),
        ]
        for t, row in result.baseline.items()
    ]
    table = Table(
        ["Covariate", "Trials", "Trials, weighted", "Target"], [["People", *sizes], *rows]
    )
    caption = "Means (SD) and shares. The weighted trials' people are their effective number."
    yield Part("The trials and the target at baseline", table, caption)

    gaps = {
        account.words.term(t): (r.standardised_difference, r.weighted_difference)
        for t, r in result.baseline.items()
    }
    caption = "Differences beyond the dashed lines are notable, by convention."
    yield Part("Balance: love plot", love_plot(gaps, "Target less trials"), caption)

    if overlap := result.overlap:
        plot = OverlapPlot(
            overlap.edges,
            {"Trials": overlap.trials, "Target": overlap.target},
            "Participation score (higher is more like the target; bins differ in width)",
            f"Tipton's index {number(overlap.tipton, 2)}; {percent(overlap.outside)} of the target "
            "lie beyond the trials' people.",
        )
        caption = (
            "The score is the log of the target's density over the trials', with covariates taken "
            "as independent. Tipton's index runs from 0, for no overlap, to 1."
        )
        yield Part("Overlap of the trials and the target", plot, caption)

    rows = [
        [
            name,
            *("" if n is None else number(n) for n in (t.n, t.effective_size)),
            *("" if n is None else number(n) for n in (t.effective_treated, t.effective_control)),
            percent(t.effective_size / t.n),
            percent(t.weight, 1),
            "yes" if t.reaches_target else "no",
        ]
        for name, t in result.trials.items()
    ]
    headings = ["Trial", "Analysed", "Effective size", "Effective, treated", "Effective, control"]
    table = Table.of([*headings, "Share kept", "Weight", "Reaches the target"], rows)
    caption = (
        "The effective size is (Σw)²/Σw², of each trial weighted by itself. Its weight is its "
        "share when all are weighted together. The largest weight is one person's value, so it "
        "does not leave a site, but its share is at most 1/√(effective size)."
    )
    yield Part("Effective sizes after weighting", table, caption, len(rows) > LONG)


def sensitivity(account: TransportFacts) -> Iterator[Part]:
    found, measure = account.result.sensitivity, account.measure
    if found is None:
        return
    decimals = measure.precision(account.result.estimates[account.headline])
    rows = [
        [
            significant(imbalance),
            measure.value(slope, decimals),
            measure.value(found.bias_to_interval / imbalance, decimals)
            if found.bias_to_interval
            else "",
        ]
        for imbalance, slope in zip(found.imbalances, found.slopes_to_null, strict=True)
    ]
    headings = [
        "Imbalance, SD",
        "Slope that removes the estimate",
        "Slope that brings 0 into its CI",
    ]
    bias = measure.with_unit(measure.value(found.bias_to_null, decimals))
    caption = (
        "A modifier that was not measured biases the estimate by its slope (the change in effect "
        "per standard deviation) times its imbalance between the target and the weighted trials. "
        f"A bias of {bias} would remove the estimate"
        + ("." if found.bias_to_interval else ", whose interval includes 0 already.")
    )
    yield Part("Sensitivity to an unmeasured modifier", Table.of(headings, rows), caption)
    if rows := [
        [account.words.term(term), measure.value(b, decimals + 1)]
        for term, b in found.benchmarks.items()
    ]:
        table = Table(["Covariate", f"Bias in the {measure.heading}"], rows)
        caption = "What leaving out each measured covariate would have done, to compare with."
        yield Part("Sensitivity: the measured covariates", table, caption, len(rows) > LONG)
