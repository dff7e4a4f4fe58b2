"""What the checks before fitting found."""

from collections.abc import Iterator, Mapping

from trialweave.analyses.results import grouped
from trialweave.checks.results import CHECKS, Checks
from trialweave.report.formats import counted
from trialweave.report.parts import Part
from trialweave.report.tables import Table


def integrity(by_analysis: Mapping[str, Checks]) -> Iterator[Part]:
    every = by_analysis.values()
    checked = {trial for checks in every for trial in checks.checked}
    unchecked = {t: why for c in every for t, why in c.unchecked.items() if t not in checked}
    if not checked and not unchecked:
        return
    pooled = any(group.role == "pool" for checks in every for group in checks.baseline)
    rows = []
    for check, claim in CHECKS.items():
        found = dict.fromkeys(f.message for c in every for f in c.findings if f.check == check)
        outcome = "Concern" if found else "Nothing found" if checked else "Not checked"
        rows.append([claim, outcome, " ".join(f"{each.removesuffix('.')}." for each in found)])
    caption = [
        f"The checks covered {counted(len(checked), 'data set')}.",
        *["The smallest were checked together, and not for balance or reversed arms."] * pooled,
        *(f"Not checked, since {line}." for line in grouped(unchecked.items())),
        "They rest on blurred summaries, so they catch gross mistakes and can miss slight ones.",
    ]
    table = Table.of(["Check", "Result", "Details"], rows)
    yield Part("Integrity checks", table, " ".join(caption))
