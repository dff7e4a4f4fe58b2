"""What is missing, what was done about it, and how much the conclusion depends on it."""

import math
from collections.abc import Iterator

from trialweave.analyses.results import AnalysisResult, ShiftedArm
from trialweave.checks.results import Checks, Gaps
from trialweave.report.figures.curves import Curve, CurvePlot
from trialweave.report.formats import Shown, listed, number, percent, significant
from trialweave.report.measures import Measure
from trialweave.report.parts import LONG, Part
from trialweave.report.tables import Table
from trialweave.report.words import Words, is_clear
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.layout import OVERALL
from trialweave_protocol.missing import FEWEST_TO_MODEL, MissingOutcomes

_FAR_FETCHED = 3  # standard deviations, by which everyone with no outcome would have to differ
_SLIGHTEST = 0.05  # in SDs or log odds; two digits would show less as no change


def missing_table(checks: Checks, words: Words, analysis: str) -> Iterator[Part]:
    if not (gaps := checks.missing):
        return
    names = list(dict.fromkeys(n for each in gaps for n in (*each.covariates, *each.uncollected)))

    def lacking(each: Gaps, name: str) -> int:
        everyone = name in each.uncollected
        return each.randomised - each.outcome if everyone else each.covariates.get(name, 0)

    def row(each: Gaps) -> list[str]:
        cells = [
            "Not collected"
            if name in each.uncollected
            else _count(lacking(each, name), each.randomised - each.outcome)
            for name in names
        ]
        return [each.trial, number(each.randomised), _count(each.outcome, each.randomised), *cells]

    total = Gaps(
        trial="Total",
        randomised=sum(each.randomised for each in gaps),
        outcome=sum(each.outcome for each in gaps),
        covariates={name: sum(lacking(each, name) for each in gaps) for name in names},
    )
    headings = ["Trial", "Randomised", "Outcome", *map(words.covariate, names)]
    caption = f"The people of the analysis {analysis} who lack each variable."
    caption += " A covariate's are counted among those who have the outcome." * bool(names)
    if checks.flow and checks.flow.noise:
        caption += " Each count is blurred by one or two people."
    table = Table.of(headings, [*map(row, gaps), row(total)], totalled=True)
    yield Part("Missing values", table, caption, closed=len(gaps) > LONG)


def _count(lacking: int, among: int) -> Shown:
    share = lacking / max(among, 1)
    return Shown(f"{lacking:,} ({percent(share)})" if lacking else "0", lacking, share=share)


def tipping_sentence(result: AnalysisResult, words: Words) -> list[str]:
    """Of the arm whose dropouts would have to differ least."""
    if not (point := result.tipping_point):
        return []
    clear = is_clear(result.estimates[OVERALL])
    reached = [(arm.shift, name) for name, arm in point.arms.items() if arm.shift is not None]
    if not reached:
        return [
            "The conclusion stands even if all, or none, of one arm's people with no outcome had "
            "the event."
        ]
    shift, name = min(reached, key=lambda each: abs(each[0]))
    if not clear and point.outcome_sd and abs(shift) > _FAR_FETCHED * point.outcome_sd:
        return ["No plausible outcomes of the people who lack one would make a difference clear."]
    if abs(shift) < _SLIGHTEST * (point.outcome_sd or 1):
        return [
            "The interval ends at no difference, so the conclusion turns on the slightest change "
            "in what is assumed of the people with no outcome."
        ]
    if point.scale == "log-odds":
        differed = (
            f"had {significant(math.exp(shift), 2)} times the assumed odds of {words.outcome}"
        )
    else:
        unit = words.of_outcome and words.of_outcome.unit
        differed = f"averaged {significant(abs(shift), 2)}{f' {unit}' if unit else ''}"
        if point.outcome_sd:
            differed += f" ({significant(abs(shift) / point.outcome_sd, 2)} SD)"
        differed += f" {'higher' if shift > 0 else 'lower'} than assumed"
    change = "The difference would no longer be clear" if clear else "A difference would be clear"
    return [f"{change} if the people with no outcome on {_arm(words, name)} {differed}."]


def _arm(words: Words, name: str) -> str:
    return words.treated if name == "treated" else words.control


def tipping_figure(result: AnalysisResult, words: Words, measure: Measure) -> Iterator[Part]:
    if not (point := result.tipping_point):
        return
    overall, odds = result.estimates[OVERALL], point.scale == "log-odds"

    def curve(arm: ShiftedArm) -> Curve:
        lower, upper = (
            [each + end - overall.estimate for each in arm.estimates]
            for end in (overall.lower, overall.upper)
        )
        return Curve(arm.shifts, arm.estimates, lower, upper)

    what = "Odds in dropouts on {}, over those assumed" if odds else "Shift in dropouts on {}"
    arms = {what.format(_arm(words, name)): arm for name, arm in point.arms.items()}
    plot = CurvePlot(
        {title: curve(arm) for title, arm in arms.items()},
        measure,
        along=Measure("odds ratio", ratio=True) if odds else None,
        marks={title: arm.shift for title, arm in arms.items() if arm.shift is not None},
    )
    caption = (
        "The overall effect if one arm's missing outcomes differed from what the analysis assumes, "
        "while the other arm's did not. The upright line is the tipping point, where the 95% "
        "interval meets no effect. The interval keeps its width."
    )
    yield Part("Tipping point", plot, caption)


def _over_visits(rows: CohortDefinition) -> list[str]:
    if not (rows.outcome and rows.visits):
        return []
    model = (
        "Each trial's regression was a mixed model for repeated measures at the visits "
        f"{listed(list(rows.visits))}, with every term free at each visit and an unstructured "
        "covariance, fitted by restricted maximum likelihood. Effects and numbers of people are at "
        f"visit {rows.outcome.at}, but those who missed it contributed their other visits."
    )
    jump = (
        "After a person's last visit, outcomes were imputed by their conditional means under jump "
        "to reference, and everyone randomised was then analysed by least squares."
    )
    return [model, *[jump] * (rows.missing_outcomes == "jump-to-reference")]


def regression_handling(rows: CohortDefinition, words: Words) -> list[str]:
    """Sentences for a paper's methods."""
    sentences, handling = _over_visits(rows), rows.outcome_handling
    given = listed(["arm", *map(words.covariate, rows.covariates)])
    if rows.complete and rows.modelled:
        sentences.append("People who lacked a covariate were left out.")
    elif rows.imputes_covariates and rows.modelled:
        sentences.append(
            "Missing covariates were imputed by chained equations within each trial and arm, "
            "given the outcome."
        )
    elif rows.modelled:
        sentences.append(
            "Any missing covariate was replaced by its regression on the other covariates, within "
            "its trial."
            + " Interactions were estimated from those who had a moderator."
            * bool(rows.moderators)
        )
    sentences += {
        None: ["Anyone with no outcome was left out."] * (not rows.visits),
        "weight": [
            "We allowed for missing outcomes by augmented inverse probability weighting within "
            f"each trial, given {given}."
        ],
        "impute": [f"Missing outcomes were imputed within each trial, given {given}."],
        "jump-to-reference": [
            "Missing outcomes in both arms were imputed from their trial's control arm (jump to "
            "reference)"
            + (f", given {words.covariates(rows.covariates)}." if rows.covariates else ".")
        ],
    }[handling]
    if rows.imputes_covariates or handling not in (None, "weight"):
        sentences.append(
            f"Each trial combined {rows.imputations} imputations by Rubin's rules before pooling."
        )
    if rows.imputes_covariates or handling:
        tiny = ""
        if handling == "jump-to-reference":
            tiny = ", and drew from its controls' outcomes"
        elif handling and rows.auxiliary and rows.family == "linear":
            tiny = ", and adjusted for those variables as far as its size allowed"
        sentences.append(
            f"A trial with under {FEWEST_TO_MODEL} outcomes in an arm fitted no such model{tiny}."
        )
    return sentences


def assumption(rows: CohortDefinition, handling: MissingOutcomes) -> str:
    """`handling` is the plan's: transport weights the people of rows that ignore the others."""
    if handling == "jump-to-reference":
        return "People with no outcome would have fared like similar people in the control arm."
    if handling == "ignore":
        return "Lacking the outcome is unrelated to what it would have been."
    given = "arm and covariates" if rows.covariates else "arm"
    return (
        f"Outcomes are missing at random, given {given}{' and other visits' * bool(rows.visits)}."
    )
