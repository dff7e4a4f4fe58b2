"""Text for a paper: each analysis's methods, and where PRISMA-IPD's items are answered."""

from collections.abc import Iterable, Mapping

from trialweave.report.estimates import planning
from trialweave.report.formats import counted, listed
from trialweave.report.missing import regression_handling
from trialweave.report.notes import policies_in_use
from trialweave.report.parts import Part
from trialweave.report.report_section import ReportSection
from trialweave.report.tables import Blank, Table
from trialweave.report.variables import contrast, filters
from trialweave_protocol.plan.meta import Regression

# Item numbers alone are PRISMA-IPD's, whose wording is not free to reuse. Each has the titles of
# the parts that answer it, as far as they are in this report, and what is left to the authors.
_ITEMS = [
    ("1–5", "Title, summary, rationale, aims, registration", [], "write these"),
    ("6", "Who was eligible", ["Data dictionary"], "give the criteria for trials"),
    ("7–10", "Search, selection and how data were obtained", [], "describe them"),
    ("11", "Variables and their harmonisation", ["Data dictionary", "Sites' recodes"], ""),
    ("A1, A3", "Integrity of the data", ["Integrity checks"], "add any checks made at sites"),
    ("12, 15, 19, 22", "Risk of bias, in and across trials", ["Funnel plot"], "assess it"),
    ("13", "Outcomes and effect measures", ["Analyses"], ""),
    ("14", "How the trials were combined", ["Analyses"], "adapt each Methods paragraph"),
    ("A2", "Modifiers examined", ["Modifiers examined"], ""),
    ("17", "Trials and people included", ["Participant flow"], "add trials that gave no data"),
    ("18", "The trials' characteristics", ["Baseline characteristics"], "add designs and dates"),
    ("20", "Each trial's results", ["Participants by trial", "forest plot"], ""),
    ("21", "Pooled results", ["Estimates"], ""),
    ("16, 23", "Sensitivity analyses", ["each trial left out", "Sensitivity"], "add any others"),
    ("24–27", "Discussion and funding", [], "write these"),
]


def methods_paragraph(account: ReportSection, policies: Mapping[str, str], version: str) -> str:
    result, plan = account.result, account.plan
    sentences = []
    if treatment := account.treatment:
        people, sites = counted(account.at_sites, "person", "people"), len(result.sites_used)
        sentences += [
            f"We compared {contrast(treatment)} in {people} at {counted(sites, 'site')}.",
            account.outcome_definition.replace(" is ", " was "),
        ]
        if cohort := plan.cohort | account.options.cohort:
            sentences.append(f"People were included if {filters(cohort).replace(' is ', ' was ')}.")
    sentences += account.methods() + (account.survival.methods() if account.survival else [])
    if result.sites_used and isinstance(account.options, Regression):
        rows = account.options.rows(plan)
        # Results of format 1 have no flow, and are of complete cases.
        old = rows.model_copy(update={"complete": True})
        sentences += regression_handling(rows if account.checks.flow else old, account.words)
    sentences += _pseudo_outcomes(account)
    if pooled := len(result.sites_pooled):
        sentences.append(
            f"At {counted(pooled, 'site')}, a trial too small to be shown alone contributed "
            "through securely aggregated totals."
        )
    if left_out := result.sites_left_out:
        reasons = "; ".join(dict.fromkeys(left_out.values()))
        sentences.append(f"We left out {counted(len(left_out), 'trial')} ({reasons}).")
    sentences.append(f"The analysis was run with trialweave {version}.")
    if used := {site: policies[site] for site in result.sites_used if site in policies}:
        sentences.append(
            "Sites released summaries and models, never rows, under its disclosure policies "
            f"({policies_in_use(used)})."
        )
    return " ".join(sentences)


def _pseudo_outcomes(account: ReportSection) -> list[str]:
    sentences, rows = [], account.options.rows(account.plan)
    if account.at_horizon and rows.covariates and account.result.sites_used:
        sentences.append(
            f"Times became doubly robust pseudo-outcomes for the {account.at_horizon}, from each "
            "trial's Cox models of censoring and of the event, given arm and covariates."
        )
    if lacking := getattr(account.result, "n_without_outcome", 0):
        given = listed(["arm", "covariates", *["earlier visits"] * bool(rows.visits)])
        sentences.append(
            f"About {counted(lacking, 'more person', 'more people')} lacked the outcome. They were "
            "kept by augmented inverse probability weighting, with each trial's models of the "
            f"outcome and of its loss given {given}."
        )
    return sentences


def analyses_part(accounts: Iterable[ReportSection]) -> Part:
    rows = [
        [
            account.name,
            account.method,
            (account.outcome.label or account.outcome.column)
            if account.outcome and account.result.sites_used
            else "",
            account.measure.name,
            planning(account.options.prespecified),
        ]
        for account in accounts
    ]
    headings = ["Analysis", "Method", "Outcome", "Measure", "Planned as"]
    return Part("Analyses", Table.of(headings, rows))


def prisma_part(numbered: Mapping[str, Part]) -> Part:
    """`numbered` has the report's parts, by labels such as "Figure 2"."""
    rows = []
    for items, topic, titles, rest in _ITEMS:
        labels = [n for n, part in numbered.items() if any(each in part.title for each in titles)]
        blank = rest or ("" if labels else "supply this, if it applies")
        rows.append([items, topic, _cited(labels), blank and Blank(blank)])
    caption = (
        "The numbers are PRISMA-IPD's, and the topics are paraphrased: check them against the "
        "checklist itself. This table is a start, and no claim that a paper complies."
    )
    table = Table(["Items", "Topic", "In this report", "Still needed"], rows)
    return Part("PRISMA-IPD items", table, caption)


def _cited(labels: list[str]) -> str:
    numbers: dict[str, list[str]] = {}
    for kind, number in map(str.split, labels):
        numbers.setdefault(kind, []).append(number)
    return "; ".join(f"{kind}{'s' * (len(own) > 1)} {listed(own)}" for kind, own in numbers.items())
