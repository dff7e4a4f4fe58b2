"""Tables of formatted text. The first column names the row, and the others hold numbers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from trialweave.analyses.results import Estimate, TrialResult
from trialweave.report.account import Account, extra
from trialweave.report.formats import band, p_value, percent
from trialweave_protocol.operations.base import Band

COMMON = "common effect"


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Self:
        """Without the columns that are blank throughout."""
        cells = list(rows)
        kept = [0, *(i for i in range(1, len(headings)) if any(row[i] for row in cells))]
        return cls([headings[i] for i in kept], [[row[i] for i in kept] for row in cells])


def estimates_table(account: Account, *, labelled: bool = False) -> Table:
    """Rows go by their keys in results.json, unless `labelled` in words."""
    measure = account.measure
    scales = [measure, measure.stored] if measure.ratio else [measure]

    def row(name: str, estimate: Estimate, pooled: Estimate) -> list[str]:
        cells = [name]
        for scale in scales:
            decimals = scale.decimals(pooled)
            cells += [scale.point(estimate, decimals), scale.span(estimate, decimals)]
        # One trial's I² is zero by construction, which would read as agreement.
        alone = len(extra(estimate, "weights") or ()) == 1
        i2 = None if alone else extra(estimate, "i2")
        return [*cells, p_value(estimate.p), "" if i2 is None else percent(i2)]

    rows = []
    for key, estimate in account.result.estimates.items():
        rows.append(row(account.label(key) if labelled else key, estimate, estimate))
        if common := extra(estimate, "common"):
            rows.append(row(COMMON, common, estimate))
    headings = [heading for scale in scales for heading in (scale.heading, "95% CI")]
    return Table.of(["", *headings, "p", "I²"], rows)


def participants_table(trials: Mapping[str, TrialResult]) -> Table:
    """A row for each trial, and then their total."""

    def row(name: str, trial: TrialResult) -> list[str]:
        arms = ["", ""]
        if trial.treated is not None:
            arms = [f"{trial.treated:,}", f"{trial.n - trial.treated:,}"]
        return [name, f"{trial.n:,}", *arms, band(trial.lost_treated), band(trial.lost_control)]

    treated = [trial.treated for trial in trials.values() if trial.treated is not None]
    total = TrialResult(
        n=sum(trial.n for trial in trials.values()),
        treated=sum(treated) if len(treated) == len(trials) else None,
        lost_treated=_total([trial.lost_treated for trial in trials.values()]),
        lost_control=_total([trial.lost_control for trial in trials.values()]),
    )
    return Table.of(
        ["Trial", "Analysed", "Treated", "Control", "Lost, treated", "Lost, control"],
        [*(row(name, trial) for name, trial in trials.items()), row("Total", total)],
    )


def _total(bands: Sequence[Band | None]) -> Band | None:
    """A total that lacked a trial would understate the losses, so there is none."""
    known = [each for each in bands if each is not None]
    if len(known) < len(bands):
        return None
    return sum(low for low, _ in known), sum(high for _, high in known)
