"""Who was asked, who was left out and who was analysed."""

from collections.abc import Iterable, Iterator, Sequence

from trialweave.analyses.results import AnalysisResult, Band, TrialResult
from trialweave.checks.results import SMALL_TRIALS, Flow
from trialweave.report.baseline import BLURRED, randomised
from trialweave.report.figures.flow import Box, FlowChart
from trialweave.report.formats import about, band, capitalised, counted, listed, number
from trialweave.report.parts import Part, extra
from trialweave.report.report_section import ReportSection
from trialweave.report.tables import Table

_MOST_NAMES = 6
_ARMS = 1, 0  # the treated first
_LOSSES = (
    "The lost were randomised, but lack the outcome or a needed covariate. Where their number is "
    "blurred, a trial's is given as the range in which it probably lies."
)
_DROPOUTS = (
    " People with only other visits than the chosen one are analysed, and not lost. The means are "
    "of those who have it."
)


def flows(accounts: Iterable[ReportSection]) -> Iterator[Part]:
    """Analyses of the same people share one."""
    alike: dict[str, list[ReportSection]] = {}
    for each in accounts:
        if each.result.sites_used:
            result, flow = each.result, each.checks.flow
            # Their blurred losses may differ, so the charts cannot be compared.
            people = (
                each.treatment,
                each.outcome,
                each.options.cohort,
                result.n,
                flow and (flow.analysed, flow.allowed_for and flow.randomised != flow.with_outcome),
            )
            sources = result.sites_used, result.sites_left_out, extra(result, "published") or []
            alike.setdefault(repr((people, sources)), []).append(each)
    for index, (first, *others) in enumerate(alike.values()):
        whose = f": {listed([each.name for each in (first, *others)])}" * (len(alike) > 1)
        chart, caption = _flow(first), _caption(first.checks.flow)
        yield Part(f"Participant flow{whose}", chart, caption, closed=index > 0)


def _caption(flow: Flow | None) -> str:
    screened = "The number screened does not leave the sites."
    if not (flow and flow.noise):
        return screened
    return (
        f"≈ marks a number that is blurred to protect people, by about {flow.noise:.0f} in each "
        f"arm. Losses too few to tell from that noise are counted as none. {screened}"
    )


def _flow(account: ReportSection) -> FlowChart:
    result, flow = account.result, account.checks.flow
    reasons: dict[str, list[str]] = {}
    for name, reason in result.sites_left_out.items():
        reasons.setdefault(reason, []).append(name)
    published = extra(result, "published") or []
    # What is left out may be one of a site's several trials, and then the two do not add up.
    several = bool(flow and {*flow.trials} - {*result.sites_used})
    used, absent = len(result.sites_used), len(result.sites_left_out)
    details = [f"{capitalised(why)}: {_some(names)}" for why, names in reasons.items()]
    left_out = Box(f"{counted(absent, 'trial' if several else 'site')} left out", details)
    sources = [f"from {counted(used, 'site')}"]
    if observational := extra(result, "observational"):
        sources.append(f"{observational.n:,} of them, at {observational.name}, were not randomised")
    people = account.at_sites if flow else result.n
    if published:
        more = f"{result.n - people:,} in " * (result.n > people)
        sources.append(f"and {more}{counted(len(published), 'published trial')}")
    analysed, arms = f"{counted(people, 'person', 'people')} analysed", _arms(result)
    middle = Box(analysed, sources)
    if flow:
        blurred, networked = _is_rough(flow), bool(extra(result, "arms"))
        randomised_ = f"{'≈' * bool(flow.noise)}{sum(flow.randomised):,} randomised at the sites"
        middle = Box(randomised_, [f"{'≈' * bool(blurred)}{analysed} {sources[0]}", *sources[1:]])
        names = dict(zip(_ARMS, account.words.arms, strict=True))
        if networked:
            planned = enumerate(account.options.treatment(account.plan).named)
            names = {a: capitalised(account.words.arm(n)) for a, n in planned if flow.randomised[a]}
        arms = [Box(name, list(_arm(flow, arm, networked))) for arm, name in names.items()]
    asked = Box("The sites' trials" if several else f"{counted(used + absent, 'site')} asked")
    return FlowChart(asked, left_out if reasons else None, middle, arms)


def _some(names: list[str]) -> str:
    return listed(names) if len(names) <= _MOST_NAMES else f"{len(names)} of them"


def _arm(flow: Flow, arm: int, networked: bool) -> Iterator[str]:
    randomised, having, analysed = flow.randomised[arm], flow.with_outcome[arm], flow.analysed[arm]
    completers, outcome = flow.completers[arm], "chosen visit" if flow.dropouts else "outcome"
    rough = "≈" * bool(flow.noise)
    yield f"{rough}{randomised:,} randomised" + " in this subgroup" * flow.subgroup
    lacked = f"the {outcome}" + " or a covariate" * flow.subgroup
    lost = (
        f"{rough}{randomised - having:,}"
        if randomised > having
        else "None" + " or few" * bool(rough)
    )
    yield f"{lost} lacked {lacked}" + ", and are allowed for" * (
        flow.allowed_for and randomised > having
    )
    if analysed > completers:
        yield f"{rough}{analysed - completers:,} of those are in the mixed model"
    if (flow.completers != flow.with_outcome and not flow.subgroup) or flow.uncompared:
        yield f"{rough * flow.subgroup}{having:,} had the {outcome}"
        if flow.uncompared and flow.uncompared[arm]:
            where = "had too few in this arm" if networked else "lost their other arm"
            yield f"{flow.uncompared[arm]:,} of those were in trials that {where}"
        if _lack_covariates(flow):
            lacking = having - completers - (flow.uncompared[arm] if flow.uncompared else 0)
            yield f"{rough}{lacking:,} of those lacked a covariate"
    with_outcome = " with an outcome" * (flow.allowed_for and randomised > having)
    yield f"{'≈' * _is_rough(flow)}{analysed:,} analysed{with_outcome}"


def _is_rough(flow: Flow) -> bool:
    """Whether the number analysed is blurred."""
    return bool(flow.noise and (flow.subgroup or flow.dropouts or _lack_covariates(flow)))


def _lack_covariates(flow: Flow) -> bool:
    return sum(flow.completers) + sum(flow.uncompared) != sum(flow.with_outcome)


def _arms(result: AnalysisResult) -> list[Box]:
    """Results of format 1 have each trial's sizes, but no flow."""
    trials = [trial for trial in result.trials.values() if trial.treated is not None]
    treated, known = sum(each.treated or 0 for each in trials), sum(each.n for each in trials)
    whose = ", of those whose arm was released" * (known < result.n)
    arms = {
        "Treated": (treated, [trial.lost_treated for trial in trials]),
        "Control": (known - treated, [trial.lost_control for trial in trials]),
    }
    boxes = []
    for arm, (n, losses) in arms.items():
        details = [f"{n:,} analysed{whose}"]
        if given := [each for each in losses if each is not None]:
            where = f" in the {counted(len(given), 'trial')} that gave losses"
            details.append(f"{band(_losses(given))} lost{where * (len(given) < len(losses))}")
        boxes.append(Box(arm, details))
    return boxes if trials else []


def by_trial(account: ReportSection) -> Iterator[Part]:
    """With each arm's outcome, where the trials gave it."""
    trials, checks = account.result.trials, account.checks
    if extra(account.result, "arms") or not any(trial.n for trial in trials.values()):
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

    rows = [row(name, trial, name) for name, trial in trials.items()]
    total, flow = _total([*trials.values()]), checks.flow
    small = [name for name in flow.trials if name not in trials] if flow else []
    if flow and small:
        listed_ = _total([trials[name] for name in flow.trials if name in trials])
        n, treated = sum(flow.analysed) - listed_.n, flow.analysed[1] - (listed_.treated or 0)
        together = TrialResult(n=max(n, 0), treated=min(max(treated, 0), max(n, 0)))
        rows.append(row(f"{SMALL_TRIALS} ({len(small)})", together, SMALL_TRIALS))
        total = _total([total, together])
    rows.append(row("Total", total, None))
    if flow:
        lost = [number(flow.randomised[arm] - flow.analysed[arm]) for arm in _ARMS]
        rows[-1][4:6] = [about(each) if flow.noise else each for each in lost]
    figure = "Events" if outcome and outcome[1] else "Mean (SD)"
    headings = ["Trial", "Analysed", *account.words.arms]
    headings += [f"{what}, {arm}" for what in ("Lost", figure) for arm in ("treated", "control")]
    caption = _LOSSES * any(trial.lost_treated for trial in trials.values())
    caption += _DROPOUTS * bool(flow and flow.dropouts)
    caption += " Levels are numbered from 0." * bool(outcome and extra(account.outcome, "levels"))
    caption += f" Outcomes are for description only. {BLURRED}" * bool(outcome)
    caption += " The outcomes' total is without the small trials." * bool(outcome and small)
    table = Table.of(headings, rows, totalled=True)
    yield Part("Participants by trial and arm", table, caption.strip(), closed=True)


def _total(trials: Sequence[TrialResult]) -> TrialResult:
    """With no arms if a trial lacks them, since they would not add up."""
    treated = [trial.treated for trial in trials if trial.treated is not None]
    return TrialResult(
        n=sum(trial.n for trial in trials),
        treated=sum(treated) if len(treated) == len(trials) else None,
        lost_treated=_losses([trial.lost_treated for trial in trials]),
        lost_control=_losses([trial.lost_control for trial in trials]),
    )


def _losses(bands: Sequence[Band | None]) -> Band | None:
    """A total that lacked a trial would understate the losses, so there is none."""
    known = [each for each in bands if each is not None]
    if len(known) < len(bands):
        return None
    return sum(low for low, _ in known), sum(high for _, high in known)
