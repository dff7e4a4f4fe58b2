"""How unlike the trials the target is, what weighting made of that, and what could still be off."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from trialweave.analyses.results import grouped
from trialweave.analyses.transport.estimators import SIGNIFICANCE, disagreeing
from trialweave.analyses.transport.result import (
    Agreement,
    ArmsEstimate,
    Baseline,
    Overlap,
    Sensitivity,
)
from trialweave.analyses.transport.transported_effects import Carried
from trialweave_numerics.transport.averages import linear_slopes
from trialweave_numerics.transport.heterogeneity import DIFFERENCE, own_figures, reaches
from trialweave_numerics.transport.populations import Comparison
from trialweave_numerics.transport.setting import Setting
from trialweave_numerics.transport.tilting import tilt_request
from trialweave_protocol.operations.membership import Tilt
from trialweave_protocol.operations.standing import SURELY_SOMEONE, Overview, evident
from trialweave_protocol.operations.summarise import Summarise
from trialweave_protocol.plan.transport import Transport
from trialweave_protocol.wire import Floats

_IMBALANCES = (0.1, 0.25, 0.5, 1.0)
_NOTABLE_OUTSIDE = 0.1
_NOTABLE_DIFFERENCE = 0.1
_NOTABLE_LOSS = 0.05
_NOTABLE_GAPS = 0.1
_SMALL_EFFECTIVE_SIZE = 50


def analysed(carried: Carried) -> Comparison:
    """With small trials and sites too, who are only in the masked totals."""
    setting = carried.setting
    comparison, features = setting.comparison, setting.features
    trials, target = comparison.trials, replace(comparison.target, means=carried.target_means)
    if len(setting.large) < len(setting.trials):
        request = tilt_request(setting, False, 0)
        groups = request.read(setting.total(request, setting.permit(Tilt))[0])
        sums = sum(each.sums.sum(axis=0) for each in groups) + np.zeros(features.width)
        means = sums[1 : 1 + len(features.scales)] / sums[0]
        trials = replace(trials, means=features.centres + features.scales * means)
    return replace(comparison, trials=trials, target=target)


def baseline(carried: Carried) -> dict[str, Baseline]:
    comparison, weighted = analysed(carried), carried.weighted_means
    target, terms = comparison.target, comparison.rows.terms

    def means(values: Floats) -> Floats:
        return np.where(comparison.levels, values.clip(0, 1), comparison.in_own_units(values))

    columns = {
        "trials": means(comparison.trials.means),
        "target": means(target.means),
        "standardised_difference": comparison.differences,
        "trials_sd": comparison.in_own_units(comparison.trials.deviations, centred=False),
        "target_sd": comparison.in_own_units(target.deviations, centred=False),
        "weighted": means(weighted),
        "weighted_difference": ((target.means - weighted) / comparison.spreads).round(9) + 0.0,
    }
    return {
        term: Baseline.model_validate(
            {
                key: values[position]
                for key, values in columns.items()
                if np.isfinite(values[position])
                and (term in comparison.rows.covariates or not key.endswith("_sd"))
            }
        )
        for position, term in enumerate(terms)
    }


def sensitivity(carried: Carried, effect: ArmsEstimate) -> Sensitivity:
    comparison, features = analysed(carried), carried.request.features
    gaps = (comparison.trials.means - comparison.target.means) / features.scales
    biases = np.nan_to_num(gaps * (linear_slopes(carried.setting) @ DIFFERENCE))
    return Sensitivity(
        bias_to_null=abs(effect.estimate),
        bias_to_interval=max(effect.lower, -effect.upper, 0),
        imbalances=list(_IMBALANCES),
        slopes_to_null=[abs(effect.estimate) / each for each in _IMBALANCES],
        benchmarks=dict(zip(comparison.rows.terms, biases.tolist(), strict=True)),
    )


def warnings(
    options: Transport,
    carried: Carried,
    found: Mapping[str, ArmsEstimate],
    overlap: Overlap | None,
) -> list[str]:
    setting, size, lines = carried.setting, carried.effective_size, []
    n = round(setting.people[0])
    if size < min(_SMALL_EFFECTIVE_SIZE, n / 2) or size < n / 20:
        lines.append(f"Overlap is poor: weighted to the target, {n:,} people count as {size:,}.")
    # Each trial's size may be blurred too.
    blur = SURELY_SOMEONE * (carried.noise.people[0] + setting.guarded * len(setting.trials) ** 0.5)
    if n - carried.n > _NOTABLE_LOSS * n + blur:
        lines.append(
            f"About {n - carried.n:,} people are in strata or trials that have one arm. They tell "
            "nothing of the effect, and the others stand for them."
        )
    if overlap and overlap.outside > _NOTABLE_OUTSIDE:
        lines.append(
            f"{overlap.outside:.0%} of the target lie beyond the trials' people, where the "
            "estimates rest on the outcome models."
        )
    far = (carried.gaps > _NOTABLE_DIFFERENCE) & ~setting.rare
    if apart := np.compress(far, setting.comparison.rows.terms).tolist():
        lines.append(f"Weighting leaves differences that models make up for in {', '.join(apart)}.")
    for key in disagreeing(carried, found):
        suspect = "outcome models" if key == "imputation" else "weights"
        lines.append(
            f"The {key} and doubly robust estimates disagree by more than their errors allow "
            f"({found[key].estimate:.3g} and {found['doubly_robust'].estimate:.3g}). So the "
            f"{suspect} alone are not to be trusted. Report the doubly robust one."
        )
    for of_target in (False, True)[: 1 + (not options.table)]:
        lines += _missing_covariates(setting, of_target)
    return lines + grouped(_notes(options, setting))


def disagreement(
    options: Transport, agreement: Agreement | None, wider: ArmsEstimate | None
) -> list[str]:
    """The test decides only whether this is said, and changes no figure."""
    if not (agreement and wider and agreement.p < SIGNIFICANCE):
        return []
    if options.pooling == "reml":
        return [f"{agreement.verdict} The intervals allow for that."]
    return [
        f"{agreement.verdict} The intervals are for these trials' settings together. For the mean "
        f"of settings like theirs, the doubly robust one is {wider.lower:.3g} to {wider.upper:.3g}"
        '; pooling = "reml" makes that the main result.'
    ]


def _missing_covariates(setting: Setting, of_target: bool) -> Iterator[str]:
    permit = setting.permit(Summarise, of_target)
    used = setting.target_sites if of_target else list(setting.trials)
    overviews = setting.record.roster.overviews(permit.rows, permit.sites)
    people = max(sum(sum(overviews[name].people) for name in used), 1)
    excluded = evident((n for name in used for n in overviews[name].incomplete), setting.guarded)
    if of_target and excluded >= _NOTABLE_LOSS * people:
        yield (
            f"{excluded / people:.0%} of the target's people lack a covariate and are left out, "
            'which changes the target. missing_covariates = "keep" keeps them.'
        )
    summaries, borrowed, shares = setting.summaries(of_target), setting.lacking(of_target), {}
    for place, name in enumerate(permit.rows.covariates):
        having = (site for site in used if site in summaries and name not in borrowed.get(site, ()))
        gaps = (summaries[site].missing[place] for site in having)
        shares[name] = evident(gaps, setting.guarded) / people
    if lacking := [f"{name} ({p:.0%})" for name, p in shares.items() if p >= _NOTABLE_GAPS]:
        whose = "target's" if of_target else "trials'"
        yield (
            f"Some of the {whose} people lack {', '.join(lacking)}. They are kept, with the values "
            "that their other covariates predict."
        )


def _notes(options: Transport, setting: Setting) -> Iterator[tuple[str, str]]:
    for of_target, others in enumerate(("other trials", "target's other sites")):
        for name, lacked in setting.lacking(bool(of_target)).items():
            what = f"People are kept, with the {' and '.join(lacked)} that the {others} predict"
            yield name, f"{what} from their other covariates, at"
    for name, alone in own_figures(setting).items():
        if not (reaches(setting, name, alone) or name in setting.lacking()):
            yield name, "These trials count in full, but cannot reach the target by themselves"
    for name in (name for name in setting.large if _loses_many(setting.trials[name])):
        if options.missing_outcomes == "weight":
            yield name, "Each arm was weighted by itself, to make up for missing values, at"


def _loses_many(overview: Overview) -> bool:
    lost = evident([*overview.lost, *overview.incomplete])
    return lost >= _NOTABLE_LOSS * (sum(overview.analysed()) + lost)
