"""Who was asked, who was left out and who was analysed."""

from collections.abc import Iterable, Iterator, Sequence

from trialweave.analyses.meta.seating import POOL
from trialweave.analyses.results import AnalysisResult, TrialResult
from trialweave.report.account import Account
from trialweave.report.baseline import COARSE, randomised
from trialweave.report.figures.flow import Box, FlowChart
from trialweave.report.formats import band, capitalised, counted, listed, number
from trialweave.report.parts import Part, extra
from trialweave.report.tables import Table
from trialweave_protocol.operations.base import Band

_MOST_NAMES = 6
_LOSSES = (
    "The lost were randomised but not analysed, mostly for a missing value. Sites give them as "
    "bands, so that small counts stay private."
)


def flows(accounts: Iterable[Account]) -> Iterator[Part]:
    """Analyses of the same people share one."""
    charts = {each.name: _flow(each.result) for each in accounts if each.result.sites_used}
    every = list(charts.values())
    caption = f"{_LOSSES} The number screened does not leave the sites."
    for index, chart in enumerate(every):
        if chart not in every[:index]:
            names = [name for name in charts if charts[name] == chart]
            whose = f": {listed(names)}" * (len(names) < len(every))
            yield Part(f"Participant flow{whose}", chart, caption, closed=index > 0)


def _flow(result: AnalysisResult) -> FlowChart:
    reasons: dict[str, list[str]] = {}
    for name, reason in result.sites_left_out.items():
        reasons.setdefault(reason, []).append(name)
    published = extra(result, "published") or []
    # What is left out may be one of a site's several trials, and then the two do not add up.
    several = bool(result.trials.keys() - {*result.sites_used, *published, POOL})
    used, absent = len(result.sites_used), len(result.sites_left_out)
    details = [f"{capitalised(why)}: {_some(names)}" for why, names in reasons.items()]
    left_out = Box(f"{counted(absent, 'trial' if several else 'site')} left out", details)
    sources = [f"from {counted(used, 'site')}"]
    if result.sites_pooled:
        sources[0] += f", {len(result.sites_pooled)} of them pooled in a masked sum"
    people = result.n
    if observational := extra(result, "observational"):
        sources.append(
            f"{observational.n:,} of the people, at {observational.name}, were not randomised"
        )
        people -= observational.n
    if published:
        sources.append(f"and {counted(len(published), 'published trial')}")
    return FlowChart(
        Box("The sites' trials" if several else f"{counted(used + absent, 'site')} asked"),
        left_out if reasons else None,
        Box(f"{counted(result.n, 'person', 'people')} analysed", sources),
        _arms([trial for trial in result.trials.values() if trial.treated is not None], people),
    )


def _some(names: list[str]) -> str:
    return listed(names) if len(names) <= _MOST_NAMES else f"{len(names)} of them"


def _arms(trials: Sequence[TrialResult], people: int) -> list[Box]:
    treated = sum(trial.treated or 0 for trial in trials)
    known = sum(trial.n for trial in trials)
    arms = {
        "Treated": (treated, [trial.lost_treated for trial in trials]),
        "Control": (known - treated, [trial.lost_control for trial in trials]),
    }
    boxes = []
    for arm, (n, losses) in arms.items():
        details = [f"{n:,} analysed" + ", of those whose arm was released" * (known < people)]
        if given := [each for each in losses if each is not None]:
            where = f" in the {counted(len(given), 'trial')} that gave losses" * (
                len(given) < len(losses)
            )
            details.append(f"{band(_total(given))} lost{where}")
        boxes.append(Box(arm, details))
    return boxes if trials else []


def by_trial(account: Account) -> Iterator[Part]:
    """With each arm's outcome, where the trials gave it."""
    trials, checks = account.result.trials, account.checks
    if not any(trial.n for trial in trials.values()):
        return
    outcomes = randomised(checks).keys(outcome=True)
    # Of a survival outcome, the share with events says more than the mean time.
    outcome = next((key for key in outcomes if key[1]), outcomes[0] if outcomes else None)

    def row(label: str, trial: TrialResult, name: str | None) -> list[str]:
        arms, figures = ["", ""], ["", ""]
        if trial.treated is not None:
            arms = [number(trial.treated), number(trial.n - trial.treated)]
        if outcome:
            columns = (randomised(checks, arm, name) for arm in ("treated", "control"))
            figures = [column.cell(*outcome, outcome=True) for column in columns]
        losses = [band(trial.lost_treated), band(trial.lost_control)]
        return [label, number(trial.n), *arms, *losses, *figures]

    treated = [trial.treated for trial in trials.values() if trial.treated is not None]
    total = TrialResult(
        n=sum(trial.n for trial in trials.values()),
        treated=sum(treated) if len(treated) == len(trials) else None,
        lost_treated=_total([trial.lost_treated for trial in trials.values()]),
        lost_control=_total([trial.lost_control for trial in trials.values()]),
    )
    figure = "Events" if outcome and outcome[1] else "Mean (SD)"
    headings = ["Trial", "Analysed", "Treated", "Control"]
    headings += [f"{what}, {arm}" for what in ("Lost", figure) for arm in ("treated", "control")]
    rows = [*(row(name, trial, name) for name, trial in trials.items()), row("Total", total, None)]
    caption = _LOSSES * any(trial.lost_treated for trial in trials.values())
    caption += f" Outcomes are for description only. {COARSE}" * bool(outcome)
    table = Table.of(headings, rows, totalled=True)
    yield Part("Participants by trial and arm", table, caption.strip(), closed=True)


def _total(bands: Sequence[Band | None]) -> Band | None:
    """A total that lacked a trial would understate the losses, so there is none."""
    known = [each for each in bands if each is not None]
    if len(known) < len(bands):
        return None
    return sum(low for low, _ in known), sum(high for _, high in known)
