"""How unlike the trials the target is, what weighting made of that, and what could still be off."""

import numpy as np

from trialweave.analyses.results import alterations, grouped
from trialweave.analyses.transport.carrying import NOTABLE_LOSS, Carried, Setting, loses_many
from trialweave.analyses.transport.estimators import DIFFERENCE, SIGNIFICANCE
from trialweave.analyses.transport.populations import Comparison
from trialweave.analyses.transport.result import Agreement, Baseline, Overlap, Sensitivity

_IMBALANCES = (0.1, 0.25, 0.5, 1.0)
_NOTABLE_OUTSIDE = 0.1
_NOTABLE_DIFFERENCE = 0.1
_SMALL_EFFECTIVE_SIZE = 50


def baseline(comparison: Comparison, carried: Carried) -> dict[str, Baseline]:
    target, terms = comparison.target, comparison.rows.terms
    weighted = carried.weights @ [
        each.reached[: len(terms)] or target.means for each in carried.weighings.values()
    ]
    columns = {
        "trials": comparison.in_own_units(comparison.trials.means),
        "target": comparison.in_own_units(target.means),
        "standardised_difference": comparison.differences,
        "trials_sd": comparison.in_own_units(comparison.trials.deviations, centred=False),
        "target_sd": comparison.in_own_units(target.deviations, centred=False),
        "weighted": comparison.in_own_units(weighted),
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


def sensitivity(comparison: Comparison, carried: Carried) -> Sensitivity:
    effect, terms = carried.estimates["doubly_robust"], comparison.rows.terms
    slopes = carried.weights @ (carried.estimators["weighting"].loadings @ DIFFERENCE)
    biases = slopes[: len(terms)] * (comparison.trials.means - comparison.target.means)
    return Sensitivity(
        bias_to_null=abs(effect.estimate),
        bias_to_interval=max(effect.lower, -effect.upper, 0),
        imbalances=list(_IMBALANCES),
        slopes_to_null=[abs(effect.estimate) / each for each in _IMBALANCES],
        # One trial's logistic weights have no slopes on the terms themselves.
        benchmarks=dict(zip(terms, biases.tolist(), strict=True)) if biases.any() else {},
    )


def warnings(
    setting: Setting,
    carried: Carried,
    table: dict[str, Baseline],
    overlap: Overlap | None,
    agreement: Agreement | None,
    offered: int,
) -> list[str]:
    """`offered` counts the people of all trials that described themselves."""
    options, size, lines = setting.options, carried.effective_size, []
    if size < min(_SMALL_EFFECTIVE_SIZE, carried.n / 2) or size < carried.n / 20:
        lines.append(
            f"Overlap is poor: weighted to the target, {carried.n:,} people count as {size:,}."
        )
    if overlap and overlap.outside > _NOTABLE_OUTSIDE:
        lines.append(
            f"{overlap.outside:.0%} of the target lie beyond the trials' people, where the "
            "estimates rest on the outcome models."
        )
    if apart := [
        term
        for term, row in table.items()
        if abs(row.weighted_difference or 0) > _NOTABLE_DIFFERENCE
    ]:
        lines.append(f"Weighting leaves differences that models make up for in {', '.join(apart)}.")
    if agreement and agreement.p < SIGNIFICANCE:
        allowance = "do not allow" if options.pooling == "common" else "allow"
        lines.append(f"{agreement.verdict} The intervals {allowance} for that.")
    if carried.n < (1 - NOTABLE_LOSS) * offered:
        lines.append(
            f"The trials that are left out have {1 - carried.n / offered:.0%} of the people. If "
            "few events are the reason, the estimates lean towards trials with more."
        )
    people = {name: each.participants for name, each in carried.weighings.items()}
    people |= {name: each.participants for name, each in setting.parts.items()}
    notes = [(name, note) for name in carried.weighings for note in _notes(name, setting, carried)]
    return lines + grouped(notes) + alterations(people)


def _notes(trial: str, setting: Setting, carried: Carried) -> list[str]:
    notes = []
    if not carried.weighings[trial].reaches and not setting.membership:
        notes.append("These trials cannot reach the target alone, and count with the others' help")
    if setting.by_arm(trial):
        notes.append("Each arm was weighted by itself, to make up for missing values, at")
    elif loses_many(setting.trials[trial]) and setting.options.missing_outcomes == "auto":
        notes.append(
            'People with missing values are left out, which missing_outcomes = "weight" would '
            "make up for, at"
        )
    if trial in setting.models.given and setting.models.given[trial].withheld:
        balanced = ", which the weights still balance," * carried.weighings[trial].reaches
        notes.append(f"The released models lack some terms{balanced} at")
    return notes
