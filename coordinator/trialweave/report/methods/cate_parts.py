"""The figures and tables of the effect's variation: its shape, its checks, and who borrowed."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from trialweave.analyses.risks import CHANCES
from trialweave.report.figures.bars import borrowing_plot, share_plot
from trialweave.report.figures.curves import curve_parts
from trialweave.report.figures.intervals import interval_plot, tree_plot
from trialweave.report.formats import capitalised, counted, number, p_value, percent
from trialweave.report.measures import Measure
from trialweave.report.parts import LONG, Part
from trialweave.report.report_section import LEVEL, ReportSection
from trialweave.report.tables import Table

if TYPE_CHECKING:
    from trialweave.analyses.cate.findings import Diagnostics, Groups
    from trialweave.analyses.cate.result import Result

RANKINGS: dict[str | None, str] = {
    "earlier-parts": "a simple model of the earlier parts of the trial",
    "sketches": "one regression on the other trials",
    "local-models": "the other trials' own models",
}
_QUARTERS = ("Lowest quarter", "Second", "Third", "Highest quarter")
_CROSS_VALIDATED = (
    "The calculator's model for the average trial was fitted again to two thirds of the evidence "
    "and compared with the other third, for each third in turn."
)
_MOST_LENDERS = 3
_LEAST_SHARE = 0.005  # below this a share would print as 0%


class CateFacts(ReportSection):
    """What the parts need of the section."""

    result: "Result"

    @property
    def cross_validated(self) -> "Groups | None":
        found = self.result.diagnostics
        return found.calibration.quarters if found and found.calibration else None

    @property
    def ranked(self) -> "Groups | None":
        """The quarters by predicted effect, under the calculator's own model if it was checked."""
        found = self.result.diagnostics
        return self.cross_validated or (found.by_predicted_effect if found else None)

    @property
    def caution(self) -> str:
        """For the descriptions of the fitted effect, where they may be of noise alone."""
        p = self.result.heterogeneity.p if self.result.heterogeneity else None
        if p is not None and p < LEVEL:
            return ""
        return "No clear variation between people was found, so these differences may be noise."


def description(account: CateFacts, found: "Diagnostics") -> Iterator[Part]:
    measure, caution, words = account.measure, account.caution, account.words
    rest = len(found.importance) - len(found.curves)
    caption = "In the average trial, averaged over the other covariates. Limits are pointwise."
    caption += f" Not drawn: {counted(rest, 'less important covariate')}." * (rest > 0)
    title = "The fitted effect along each covariate"
    yield from curve_parts(title, account.worded(found.curves), measure, caption, caution)
    if tree := found.tree:
        leaves = [([*map(words.condition, leaf.conditions)], leaf.effect) for leaf in tree.leaves]
        plot = tree_plot(leaves, measure)
        caption = (
            f"These groups hold {percent(tree.explained)} of the fitted variation. They were "
            "chosen to differ, so they describe the model and do not test it."
        )
        yield Part("The fitted effect as a small tree", plot, caption, caution=caution)
    if shares := {words.covariate(n): s for n, s in found.importance.items() if s >= _LEAST_SHARE}:
        plot = share_plot("Covariate", shares, "Share of the fitted variation")
        caption = "Sobol's total indices, as shares, with the covariates taken as independent."
        yield Part("What the fitted effect depends on", plot, caption, bool(caution), caution)
    if found.projection:
        rows = [
            [capitalised(account.step(term)), measure.point(e), measure.span(e), p_value(e.p)]
            for term, e in found.projection.items()
        ]
        table = Table(["Covariate", f"Change in {measure.heading}", "95% CI", "p"], rows)
        caption = (
            "How the effect changes with each covariate within trials, the others held fixed. The "
            "p-values take no account of how many there are."
        )
        yield Part("Best linear projection", table, caption, len(rows) > LONG)


def validation(account: CateFacts, found: "Diagnostics") -> Iterator[Part]:
    measure, calibration = account.measure, found.calibration

    def part(title: str, groups: "Groups", caption: str, closed: bool = False) -> Part:
        effects = dict(zip(_QUARTERS, (each.effect for each in groups.groups), strict=True))
        predicted = [each.predicted for each in groups.groups]
        plot = interval_plot("Ranking", effects, measure, predicted=predicted)
        return Part(title, plot, f"{caption} {_extremes(account, groups)}", closed)

    ranking = (
        f"People are ranked by {RANKINGS.get(found.ranked_by)}, so nobody's group depends on their "
        "own outcome."
    )
    if groups := account.ranked:
        caption = _CROSS_VALIDATED if account.cross_validated else ranking
        if calibration and calibration.slope:
            caption += (
                f" The calibration slope is {Measure('slope').phrase(calibration.slope)}; 1 is "
                "ideal, and 0 means that the ranking is of no use."
            )
        yield part("Calibration: observed against predicted effect", groups, caption)
    if account.cross_validated and (groups := found.by_predicted_effect):
        yield part("A second check, with a simpler ranking", groups, ranking, closed=True)
    if calibration and (trials := calibration.trials):
        effects = {name: trial.observed for name, trial in trials.items()}
        predicted = [trial.predicted for trial in trials.values()]
        plot = interval_plot("Trial", effects, measure, predicted=predicted)
        caption = (
            "The average effect in each trial, and what the other trials predict for its people."
        )
        yield Part("Calibration: each trial left out", plot, caption, len(trials) > LONG)
    if found.by_baseline:
        yield from _risk_groups(account, found.by_baseline)


def _extremes(account: CateFacts, groups: "Groups") -> str:
    sentence = f"Highest less lowest: {account.measure.phrase(groups.difference)}."
    if groups.n < account.result.n:
        sentence += f" The quarters hold {groups.n:,} people."
    return sentence


def _risk_groups(account: CateFacts, groups: "Groups") -> Iterator[Part]:
    """PATH's risk modelling: the spread of risk, with absolute and relative effects."""
    measure, every = account.measure, groups.groups
    chance = CHANCES.get(account.result.measure)
    caption = (
        "People are ranked within each trial by their predicted outcome without treatment, again "
        f"without their own. {_extremes(account, groups)}"
    )
    decimals = measure.precision(every[0].effect)
    means = [each.control or 0.0 for each in every]
    controls = [percent(min(max(m, 0), 1)) if chance else number(m, decimals) for m in means]
    effects = dict(zip(_QUARTERS, (each.effect for each in every), strict=True))
    what = chance or "outcome"
    plot = interval_plot(f"Predicted {what}", effects, measure, notes={"Controls": controls})
    yield Part(f"Observed effect by baseline {what} (PATH)", plot, caption)
    if chance == "risk":
        rows = []
        for name, each, mean, control in zip(_QUARTERS, every, means, controls, strict=True):
            treated = min(max(mean + each.effect.estimate, 0), 1)
            ratio = number(treated / mean, 2) if mean > 0 else ""
            predicted = percent(min(max(each.predicted, 0), 1))
            rows.append(
                [name, predicted, control, percent(treated), measure.cell(each.effect), ratio]
            )
        headings = ["Group", "Predicted risk", *measure.arms[::-1], "Difference, points (95% CI)"]
        caption = "The ratio has no interval, as sites give no variance of the controls' risk."
        table = Table.of([*headings, "Risk ratio"], rows)
        yield Part("Absolute and relative effects by baseline risk", table, caption)


def borrowing(result: "Result") -> Iterator[Part]:
    trials = result.trials
    if borrowed := {name: trial.borrowed for name, trial in trials.items() if trial.borrowed}:
        caption = (
            "Each trial's model is a blend of its own and the others'. Shares are averaged over "
            "its participants, and the largest lenders come first."
        )
        yield Part("Borrowing weights", borrowing_plot(borrowed), caption)
    if rows := [
        [name, each.people, percent(each.weights.get(name, 0)), _lenders(name, each.weights)]
        for name, trial in trials.items()
        if trial.regions and len(trial.regions) > 1
        for each in trial.regions
    ]:
        table = Table(["Trial", "People", "Own share", "Borrowed from"], rows)
        yield Part("Borrowing by kind of patient", table, closed=len(rows) > LONG)
    mixture = sorted((result.mixture or {}).items(), key=lambda item: -item[1])
    if shares := {name: share for name, share in mixture if share >= _LEAST_SHARE}:
        plot = share_plot("Trial", shares, "Share of the mixture")
        yield Part("Trials in the minimax-regret mixture", plot)
    chances = sorted(((t.unusual, name) for name, t in trials.items() if t.unusual), reverse=True)
    if rows := [[name, percent(chance)] for chance, name in chances if chance >= 0.5]:
        table = Table(["Trial", "Probability"], rows)
        caption = "These trials borrow less, and rest more on their own data."
        yield Part("Trials whose effect is probably unlike the others'", table, caption)


def _lenders(borrower: str, shares: Mapping[str, float]) -> str:
    """The largest shares but the borrower's own, and then the rest as one."""
    others = sorted(shares.keys() - {borrower}, key=lambda name: (-shares[name], name))
    named = [name for name in others[:_MOST_LENDERS] if shares[name] >= _LEAST_SHARE]
    parts = [f"{name} ({percent(shares[name])})" for name in named]
    if (rest := sum(shares[name] for name in others[len(named) :])) >= _LEAST_SHARE:
        parts.append(f"others ({percent(rest)})")
    return ", ".join(parts) or "none"
