"""Sites that measure a number in another unit, or from another origin."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from trialweave.checks.descriptions import Description, Spread
from trialweave.checks.faults import noise_limit
from trialweave.checks.results import Finding
from trialweave_numerics.derivations.characterise import NORMAL_SPREAD
from trialweave_protocol.outcomes import KINDS
from trialweave_protocol.variables import Covariate, Outcome

# Ratios of spreads. A tenfold unit must count as gross even when rounding and chance shrink it.
_GROSS, _ODD, _PROPORTIONAL = math.log(7), math.log(3), math.log(1.8)
_OTHER_UNIT = math.log(10)  # of mean times at risk; a month is a twelfth of a year
_BREAK, _VAST = math.log(4.5), math.log(100)
# Another population may be wider or narrower, and may hide a part of a unit's factor.
_ODD_OUTSIDE, _PROPORTIONAL_OUTSIDE, _RESHAPED = math.log(4), math.log(1.6), math.log(2)
_ODD_RESHAPED = math.log(6)
_SKEWED = 1.0  # the log ratio of SD to spread, which is 0.5 for a normal number
_SURE = 3  # standard errors
_SD_VARIANCE = 5  # of a blurred SD's logarithm, times the people; by sampling a normal one has ½
_OTHER_ORIGIN, _APART = 5, 1.5  # standard deviations between two means
# Of the small trials' people, the share whose values may be so by a heavy tail alone.
_STRAYS = {"vast": 0.01, "minute": 0.1, "far": 0.05}
_MANY, _OUTLYING = 10, 9  # sites, and median distances between them
_MOST_NAMED = 8
_CONVERT = "Convert it with `multiply` in each site.toml"


class _Scale(NamedTuple):
    mean: float
    sd: float
    spread: float  # the logarithm of a robust one
    variance: float  # of that
    size: float  # the logarithm of the root mean square, which any change of unit changes too


def scale_findings(
    described: Sequence[Description], confirmed: Mapping[str, set[str]]
) -> Iterator[Finding]:
    """`confirmed` has, by trial, the variables whose unit its site.toml confirms or converts."""
    numbers = {name: v for each in described for name, v in each.rows.numbers.items()}
    for name, variable in numbers.items():
        if variable.scales_differ:
            continue
        having = [each for each in described if name in each.rows.numbers]
        vouched = all(name in confirmed[trial] for each in having for trial in each.trials)
        decisive = isinstance(variable, Outcome) and _has_one_scale(variable) and not vouched
        yield from _between(name, variable, having, decisive)
        # With no larger trial, the plan's range set their scale, and it may be far too wide.
        compared = any(each.role == "trial" and each.moments(name) for each in having)
        for small in having if compared else ():
            yield from _among_small_trials(name, variable, small, decisive)


def exposure_findings(described: Sequence[Description]) -> Iterator[Finding]:
    """Days at one site and years at another leave a rate ratio alone, but not a rate."""
    times = {
        each.name: float(np.mean(each.overview.exposures))
        for each in described
        if each.overview and each.overview.exposures and min(each.overview.exposures) > 0
    }
    outcome = next((each.rows.outcome for each in described if each.name in times), None)
    if not (outcome and outcome.exposure) or outcome.scales_differ:
        return
    usual = median_low(times.values())
    if odd := [name for name, time in times.items() if abs(math.log(time / usual)) > _OTHER_UNIT]:
        problem = (
            f"{outcome.exposure} may be in another unit at {', '.join(odd[:_MOST_NAMED])}: the "
            "mean time at risk differs from a typical site's by a factor of over 10"
        )
        yield _finding(outcome.exposure, odd, problem, fatal=False)


def _has_one_scale(variable: Covariate | Outcome) -> bool:
    return isinstance(variable, Covariate) or KINDS[variable.type].has_one_scale


def _between(
    name: str, variable: Covariate | Outcome, described: Sequence[Description], decisive: bool
) -> Iterator[Finding]:
    scales = _scales(name, described)
    of_trials = {index: each for index, each in scales.items() if described[index].randomised}
    if len(scales) < 2 or not of_trials:
        return
    usual = _Scale(*map(median_low, zip(*of_trials.values(), strict=True)))
    # An outcome in another unit spoils an estimate wherever it is measured.
    comparable = of_trials if variable.type == "number" else scales
    ends = _gross_ends(comparable)
    if ends:
        odd = [i for i, each in comparable.items() if abs(each.spread - usual.spread) > _ODD]
        odd = odd or [max(ends, key=lambda end: abs(scales[end].spread - usual.spread))]
    elif not _has_one_scale(variable):
        return  # Follow-up is as long as each trial made it.
    else:
        odd = [index for index, each in of_trials.items() if _is_odd(each, usual)]
    outside = scales.keys() - of_trials.keys()
    odd = sorted({*odd, *(index for index in outside if _is_odd_outside(scales[index], usual))})
    if len(scales) >= _MANY and variable.type == "number":
        # Many sites show how far they really differ, as schools do in their teachers' experience.
        odd = [index for index in odd if _stands_out(scales[index], list(scales.values()), usual)]
    if not odd:
        return
    # With few sites, or none in the majority, nothing says which are wrong.
    undecided = any(2 * len(each.keys() & odd) >= len(each) for each in (scales, of_trials))
    shown = list(scales) if len(scales) <= _MOST_NAMED and undecided else odd
    figures = [_figures(scales[i], f"at {described[i].name}") for i in shown[:_MOST_NAMED]]
    if rest := [each for index, each in scales.items() if index not in shown]:
        typical = _Scale(*map(median_low, zip(*rest, strict=True)))
        figures.append(_figures(typical, "at a typical other site"))
    trials = [trial for index in shown for trial in described[index].trials]
    problem = (
        f"{name} {'is' if ends else 'may be'} on another scale at some sites: its mean (SD) is"
    )
    more = f", and it is unusual at {len(shown) - _MOST_NAMED} more" * (len(shown) > _MOST_NAMED)
    yield _finding(name, trials, f"{problem} {', '.join(figures)}{more}", ends and decisive)


def _scales(name: str, described: Sequence[Description]) -> dict[int, _Scale]:
    moments = {
        index: (own.mean, own.sd)
        for index, each in enumerate(described)
        if each.role != "pool" and (own := each.moments(name)) and own.sd
    }
    spreads = {i: robust for i in moments if (robust := described[i].spreads.get(name))}
    # Where there is no robust spread, the SD stands in, less surely the heavier the tails are.
    shapes = [own.logarithm - math.log(moments[index][1]) for index, own in spreads.items()]
    shape = median_low(shapes) if shapes else math.log(NORMAL_SPREAD)
    doubt = (shape - math.log(NORMAL_SPREAD)) ** 2 / 4
    scales = {}
    for index, (mean, sd) in moments.items():
        variance = _SD_VARIANCE / max(described[index].n, 1) + doubt
        spread = spreads.get(index, Spread(math.log(sd) + shape, variance))
        scales[index] = _Scale(mean, sd, *spread, math.log(math.hypot(mean, sd)))
    return scales


def _gross_ends(scales: Mapping[int, _Scale]) -> list[int]:
    """Those in some pair whose spreads, robust and plain, are many times apart."""
    _, sds, spreads, variances, sizes = np.array(list(scales.values())).T
    gaps, errors = spreads[:, None] - spreads, np.sqrt(variances[:, None] + variances)
    gross = (gaps > np.maximum(_GROSS, _ODD + _SURE * errors)) & (sds[:, None] > 4 * sds)
    gross &= sizes[:, None] - sizes > _ODD
    # Populations that differ fill the range between its ends, where another unit leaves a break.
    ordered = np.sort(spreads)
    clusters = (spreads[:, None] >= ordered[1:][np.diff(ordered) > _BREAK]).sum(axis=1)
    gross &= (clusters[:, None] != clusters) | (gaps > _VAST)
    return [index for index, end in zip(scales, (gross | gross.T).any(axis=0), strict=True) if end]


def _is_odd(scale: _Scale, usual: _Scale) -> bool:
    gap, error = scale.spread - usual.spread, math.sqrt(scale.variance + usual.variance)
    plain = math.log(scale.sd / usual.sd)
    # What shifts a symmetric number multiplies a skewed one, so trials differ more in its spread.
    skewed = math.log(usual.sd) - usual.spread > _SKEWED
    if (
        abs(gap) > max(_BREAK if skewed else _ODD, _PROPORTIONAL + _SURE * error)
        and min(plain / gap, (scale.size - usual.size) / gap) > 0.6
    ):
        return True
    # Pounds for kilograms multiply the mean and the spread alike, as a different population won't.
    factor = _factor(scale, usual)
    proportional = abs(factor) > _PROPORTIONAL and 0.6 < plain / factor < 1.5
    return proportional or _apart(scale, usual) > _OTHER_ORIGIN


def _is_odd_outside(scale: _Scale, usual: _Scale) -> bool:
    """Of people whom the trials' entry criteria did not choose.

    Choosing can change a skewed number's mean or its spread several times over. But it changes
    them unequally, and leaves the means within the wider population's reach. A unit does neither.
    """
    gap, error = scale.spread - usual.spread, math.sqrt(scale.variance + usual.variance)
    plain = math.log(scale.sd / usual.sd)
    least = min(math.copysign(1, gap) * each for each in (gap, plain, scale.size - usual.size))
    # A unit keeps the SD in proportion to the mean, so where that changes, people explain more.
    ratio = scale.mean * usual.mean > 0 and math.log(scale.mean / usual.mean)
    reshaped = ratio and abs(ratio - plain) > _RESHAPED
    if (
        least > (_ODD_RESHAPED if reshaped else _ODD_OUTSIDE)
        and abs(gap) > _PROPORTIONAL + _SURE * error
    ):
        return True
    factor = _factor(scale, usual)
    proportional = abs(factor) > _PROPORTIONAL_OUTSIDE and abs(plain - factor) < _RESHAPED
    return proportional or _apart(scale, usual) > _OTHER_ORIGIN


def _apart(scale: _Scale, usual: _Scale) -> float:
    return abs(scale.mean - usual.mean) / max(scale.sd, usual.sd)


def _factor(scale: _Scale, usual: _Scale) -> float:
    """The log ratio of two means that are far apart, and otherwise 0."""
    telling = _apart(scale, usual) >= _APART and scale.mean * usual.mean > 0
    return math.log(scale.mean / usual.mean) if telling else 0


def _stands_out(scale: _Scale, scales: Sequence[_Scale], usual: _Scale) -> bool:
    distances = np.abs(
        [(each.mean - usual.mean, each.size - usual.size) for each in (scale, *scales)]
    )
    return bool((distances[0] > _OUTLYING * np.median(distances[1:], axis=0)).any())


def _among_small_trials(
    name: str, variable: Covariate | Outcome, small: Description, decisive: bool
) -> Iterator[Finding]:
    limit = noise_limit(len(small.strays), small.blur)
    for what, share in _STRAYS.items():
        if small.strays.get((name, what), 0) > max(limit, 1) + share * small.n:
            gross = what != "far"
            problem = (
                f"{name} {'is' if gross else 'may be'} on another scale at some of the small "
                f"trials ({', '.join(small.trials)}); `trialweave-site check` shows each "
                "steward their own"
            )
            yield _finding(name, small.trials, problem, gross and decisive)
            return


def _figures(scale: _Scale, place: str) -> str:
    mean, sd = (f"{float(f'{value:.3g}'):,.10g}" for value in (scale.mean, scale.sd))
    return f"{mean} ({sd}) {place}"


def _finding(name: str, trials: Sequence[str], problem: str, fatal: object) -> Finding:
    if fatal:
        cure = (
            f"Pooling it would be meaningless. {_CONVERT}. If the scales really differ, give the "
            "plan's outcome a `unit` that each site.toml confirms, or scales_differ = true."
        )
    else:
        cure = f"{_CONVERT} whose unit differs, or set scales_differ = true for it in the plan"
    return Finding(
        check="scale",
        trials=list(trials),
        variable=name,
        fatal=bool(fatal),
        message=f"{problem}. {cure}",
    )
