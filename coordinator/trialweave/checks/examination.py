"""An analysis's integrity checks, baseline table and flow of participants."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from trialweave.analyses.federation import Federation
from trialweave.analyses.results import AnalysisResult, Failed
from trialweave.analyses.steps import Steps
from trialweave.checks.competing import competing_events
from trialweave.checks.descriptions import ArmSummary, Description, describe
from trialweave.checks.faults import fault_findings
from trialweave.checks.flow import flow_of
from trialweave.checks.gaps import gaps_by_trial, loss_findings, uncollected_findings
from trialweave.checks.results import Checks, Figure, Finding, Group
from trialweave.checks.reversals import reversal_findings
from trialweave.checks.scales import exposure_findings, scale_findings
from trialweave.checks.twins import twin_findings
from trialweave_protocol.operations.characterise import Item, items_of
from trialweave_protocol.operations.standing import evident
from trialweave_protocol.roster import Roster, remembered


def examine(federation: Federation) -> Steps[Checks]:
    described, unchecked = yield from describe(federation)
    findings, baseline = _compared(federation.roster, tuple(described))
    return Checks(
        baseline=baseline,
        missing=gaps_by_trial(federation, baseline),
        findings=[*findings, *uncollected_findings(federation), *loss_findings(federation)],
        checked=sorted({trial for each in described for trial in each.trials}),
        unchecked=unchecked,
    )


@remembered
def _compared(
    roster: Roster, described: tuple[Description, ...]
) -> tuple[list[Finding], list[Group]]:
    confirmed = {
        trial: {key for key, each in standing.harmonised.items() if each.unit or each.multiply != 1}
        for trial, standing in roster.standings.items()
    }
    findings = [
        *scale_findings(described, confirmed),
        *exposure_findings(described),
        *reversal_findings(described),
        *twin_findings(described),
        *fault_findings(described),
    ]
    return findings, list(_baseline(described))


def fatal_error(checks: Checks) -> str:
    return " ".join(finding.message for finding in checks.findings if finding.fatal)


def with_findings(outcome: AnalysisResult | Failed, checks: Checks) -> AnalysisResult | Failed:
    """They come first, since they may explain everything else."""
    warnings = [finding.message for finding in checks.findings if not finding.fatal]
    return outcome.model_copy(update={"warnings": warnings + outcome.warnings})


def with_flow(checks: Checks, outcome: AnalysisResult | Failed, federation: Federation) -> Checks:
    """Once it is known whom the analysis left out. The baseline table leaves them out too."""
    if isinstance(outcome, Failed):
        return checks
    left_out = outcome.sites_left_out
    baseline = [group for group in checks.baseline if group.trial not in left_out]
    flow, competing = flow_of(federation, outcome), competing_events(federation, outcome)
    return checks.model_copy(update={"baseline": baseline, "flow": flow, "competing": competing})


def _baseline(described: Sequence[Description]) -> Iterator[Group]:
    guarded = any(each.blur for each in described)
    arms = [arm for each in described for arm in each.arms]
    # Noise alone would give every covariate a few gaps.
    gapped = {
        name
        for name in {name for arm in arms for name in arm.lacking}
        if evident((arm.lacking[name] for arm in arms if name in arm.lacking), guarded) > 0
    }
    for each in described:
        if each.role == "pool" and len(each.trials) < 2:
            continue  # Results give no figures for a small trial by itself.
        names = list(each.rows.treatment.named) if each.rows.treatment else ["all"]
        for name, arm in zip(names, each.arms, strict=True):
            if arm.n:
                yield Group(
                    trial=each.name,
                    role=each.role,
                    arm=name,
                    n=arm.n,
                    exact=each.exact or not each.blur,
                    figures=list(_figures(arm, items_of(each.rows), gapped)),
                    lacking={key: count for key, count in arm.lacking.items() if key in gapped},
                )


def _figures(arm: ArmSummary, items: Sequence[Item], gapped: Collection[str]) -> Iterator[Figure]:
    given = {item: own for item in items if (own := arm.moments.get(item.key))}
    by_variable = defaultdict(list)
    for item in given:
        by_variable[item.variable, item.outcome].append(item)
    for item, (mean, sd) in given.items():
        variable, level, outcome = item
        known, count = arm.known(variable), None
        missing = min(max(1 - known / arm.n, 0), 1) if variable in gapped else 0
        if level is not None:
            count, levels = round(mean * known), by_variable[variable, outcome]
            if variable not in gapped and not outcome and item == levels[0]:
                count += arm.n - known
            # Readers expect a category's shares to add up.
            total = 1 if outcome else sum(max(given[each].mean, 0) for each in levels)
            mean = min(max(mean, 0) / total, 1)
        yield Figure(
            variable=variable,
            level=level,
            outcome=outcome,
            mean=mean,
            sd=sd,
            missing=missing,
            count=count,
        )
