"""Network meta-analysis: each trial's contrasts among its own arms, pooled over all arms."""

from collections.abc import Sequence

from trialweave.analyses.federation import Federation
from trialweave.analyses.meta.result import Matrix
from trialweave.analyses.network.moderators import Moderation
from trialweave.analyses.network.pooling import Pooled
from trialweave.analyses.network.result import ArmEffect, Result, predict, versus
from trialweave.analyses.network.sources import Sources
from trialweave.analyses.steps import Failure, Steps
from trialweave.analyses.survival.asking import with_curves
from trialweave_numerics.networks import Contrasts, pieces
from trialweave_protocol.layout import moderators_only
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.network import Network
from trialweave_protocol.sections import spelt, suggest

__all__ = ["Result", "analyse", "predict"]


@with_curves
def analyse(options: Network, plan: Plan, federation: Federation) -> Steps[Result]:
    sources, rows = Sources(options, federation), options.rows(plan)
    if rows.treatment:
        yield from sources.gather()
    planned = list(plan.treatment.named) if plan.treatment else []
    arms = _linked_arms(sources.pooled, planned, options.reference, sources.left_out)
    pooled, fields = Pooled(sources.pooled, arms, options, sources.removed), sources.fields(arms)
    if absent := [arm for arm in planned if arm not in arms and rows.treatment]:
        fields["warnings"].append(f"No trial compares these arms with another: {', '.join(absent)}")
    estimates = {versus(arm, arms[0]): each for arm, each in pooled.against_reference().items()}
    covariance = Matrix(keys=tuple(estimates), values=pooled.covariance[1:, 1:])
    fields["effects"] = {
        key: ArmEffect(
            terms=(),
            origin=[],
            coefficients=[each.estimate],
            covariance=[[each.se**2 + pooled.fit.tau2]],
            df=each.df,
        )
        for key, each in estimates.items()
    }
    if sources.sites and rows.moderators:
        moderation = Moderation(sources.sites, sources.totals, arms, options)
        estimates |= moderation.estimates()
        fields |= {"effects": moderation.effects(), "tests": moderation.tests()}
        fields["profile_rows"] = moderators_only(rows)
        fields["warnings"] += moderation.gaps(fields["arms"])
    q, df, _ = pooled.network.heterogeneity
    measure = options.published.measure if options.published else rows.measure
    outcome = options.outcome or plan.outcome
    first = options.better or ("lower" if outcome and outcome.gain(measure) < 0 else "higher")
    sizes = {name: each.n for name, each in fields["trials"].items()}
    return Result(
        method=options.method,
        measure=measure,
        funnel=pooled.funnel(sources.rows, sizes, measure),
        horizon=options.horizon,
        estimates=estimates,
        reference=arms[0],
        tau2=pooled.fit.tau2,
        i2=max(1 - df / max(q, df), 0) if df else None,
        covariance=covariance,
        comparisons=pooled.comparisons(),
        first=first,
        rankings=pooled.rankings(-1 if first == "lower" else 1),
        **pooled.tests(),
        **fields,
    )


def _linked_arms(
    trials: Sequence[Contrasts], planned: list[str], reference: str | None, left_out: dict[str, str]
) -> list[str]:
    """In the plan's order and then the table's, with the reference first."""
    present = dict.fromkeys(arm for trial in trials for arm in trial.arms)
    arms = [arm for arm in dict.fromkeys([*planned, *present]) if arm in present]
    if len(linked := pieces(trial.arms for trial in trials)) > 1:
        named = sorted(([arm for arm in arms if arm in each] for each in linked), key=len)
        raise Failure(
            f"The network is in {len(named)} pieces that no trial links: "
            f"{'; '.join(', '.join(each) for each in reversed(named))}. Check that each arm is "
            "spelt one way, add a trial that links them, or analyse each piece by itself.",
            left_out,
        )
    first = spelt(reference, arms) if reference else arms[0]
    if first not in arms:
        raise Failure(
            f"reference: no trial has the arm {first!r}; {suggest(first, arms)}", left_out
        )
    return [first, *(arm for arm in arms if arm != first)]
