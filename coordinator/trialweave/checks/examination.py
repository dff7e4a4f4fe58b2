"""An analysis's integrity checks and baseline table, from one round beside its first."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from trialweave.analyses.federation import Federation
from trialweave.analyses.results import AnalysisResult, Failed, TrialResult
from trialweave.analyses.steps import Steps
from trialweave.checks.descriptions import Description, describe
from trialweave.checks.results import Arm, Checks, Figure, Finding, Group
from trialweave.checks.reversals import reversal_findings
from trialweave.checks.scales import scale_findings
from trialweave_protocol.operations.characterise import ArmFigures, Item, items_of
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.meta import Regression
from trialweave_protocol.suspicions import Suspicion, worded


def examine(name: str, plan: Plan, federation: Federation) -> Steps[Checks]:
    permits = [permit for permit in federation.contract.checks if permit.analysis == name]
    regression = isinstance(plan.analyses[name], Regression)
    described, unchecked = yield from describe(permits, federation, regression)
    confirmed = {
        trial: {key for key, each in standing.harmonised.items() if each.unit or each.multiply != 1}
        for trial, standing in federation.standings.items()
    }
    findings = [
        *scale_findings(described, confirmed),
        *reversal_findings(described),
        *_twins(described),
        *_own_findings(described),
    ]
    checked = sorted({trial for each in described for trial in each.trials})
    return Checks(
        baseline=[group for each in described for group in _groups(each)],
        findings=findings,
        checked=checked,
        unchecked={trial: why for trial, why in sorted(unchecked.items()) if trial not in checked},
    )


def fatal_error(checks: Checks) -> str:
    return " ".join(finding.message for finding in checks.findings if finding.fatal)


def with_findings(outcome: AnalysisResult | Failed, checks: Checks) -> AnalysisResult | Failed:
    """They come first, since they may explain everything else."""
    warnings = [finding.message for finding in checks.findings if not finding.fatal]
    return outcome.model_copy(update={"warnings": warnings + outcome.warnings})


def with_exact_sizes(checks: Checks, outcome: AnalysisResult | Failed) -> Checks:
    """The analysis's own counts, where it has them, in place of the rough ones."""
    trials = outcome.trials if isinstance(outcome, AnalysisResult) else {}
    return checks.model_copy(update={"baseline": [_sized(g, trials) for g in checks.baseline]})


def _sized(group: Group, trials: Mapping[str, TrialResult]) -> Group:
    own = trials.get(group.trial)
    if own is None or own.treated is None or group.arm == "all":
        return group
    n = own.treated if group.arm == "treated" else own.n - own.treated
    return group.model_copy(update={"n": n, "exact": True})


def _groups(described: Description) -> Iterator[Group]:
    names: Sequence[Arm] = get_args(Arm)[:2] if described.rows.treatment else ["all"]
    items = items_of(described.rows)
    for name, arm in zip(names, described.told.arms, strict=True):
        if arm.n:
            yield Group(
                trial=described.name,
                role=described.role,
                arm=name,
                n=arm.n,
                exact=not described.told.blur,
                figures=list(_figures(arm, items)),
            )


def _figures(arm: ArmFigures, items: Sequence[Item]) -> Iterator[Figure]:
    given = {item: arm.moments[item.key] for item in items if item.key in arm.moments}
    totals: dict[str, float] = defaultdict(float)
    for item, moments in given.items():
        totals[item.variable] += moments.mean
    for item, moments in given.items():
        mean, missing = moments.mean, arm.missing.get(item.variable, 0)
        if item.level is not None and not item.outcome and mean:
            # Each level has its own noise, and readers expect the shares to add up.
            mean = round(mean / totals[item.variable], 4)
        yield Figure(**item._asdict(), mean=mean, sd=moments.sd, missing=missing)


def _twins(described: Sequence[Description]) -> Iterator[Finding]:
    alike = defaultdict(list)
    for each in described:
        if each.told.mark:
            # The spreads carry no noise, so they too are equal, and seldom by chance.
            alike[each.told.mark, each.role, repr(each.told.spreads)].append(each.name)
    for trials in alike.values():
        if len(trials) > 1:
            message = (
                f"{' and '.join(trials)} hold duplicates of the same rows, so those people count "
                "more than once. Give each file to one site only"
            )
            yield Finding(check="duplicates", trials=trials, message=message)


def _own_findings(described: Sequence[Description]) -> Iterator[Finding]:
    places: dict[Suspicion, dict[str, None]] = defaultdict(dict)
    for each in described:
        for suspicion in worded(each.told.suspicions, each.rows):
            places[suspicion][each.name] = None
    for (check, variable, problem, cure), trials in places.items():
        message = f"{problem}, at {', '.join(trials)}. {cure}"
        yield Finding(check=check, trials=list(trials), variable=variable, message=message)
