"""cd benchmarks && python survival_curves.py {nearness DATA, coverage [RUNS], speed}

nearness: `standard` against `open` on the public trials in DATA, over 20 seeds.
coverage: how often the intervals hold the truth, under `standard`, on synthetic trials.
speed: CPU seconds beside R's survival and cmprsk, which must be installed.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from direct_sites import analysed
from trialweave_numerics.life_tables import arm_table, period_scores

TIMES = [0.25, 0.5, 1.0]
R_TIMING = """
library(survival); library(cmprsk)
d <- read.csv(commandArgs(TRUE)[1]); times <- 1:10 / 10; d$event <- as.integer(d$cause == 1)
cpu <- function(work) system.time(work)[["user.self"]]
cat(cpu(summary(survfit(Surv(time, event) ~ arm, d), times)),
    cpu(timepoints(cuminc(d$time, d$cause, d$arm), times)),
    cpu(coxph(Surv(tstart, time, event) ~ arm:factor(period),
              survSplit(Surv(time, event) ~ ., d, cut = c(0.25, 0.5, 1), episode = "period"))))
"""


def run(sites, policy, seed, **analyses):
    competing = [2] * any((rows.cause == 2).any() for rows in sites.values())
    outcome = {"column": "time", "type": "survival", "status": "cause", "competing": competing}
    plan = {
        "seed": seed,
        "treatment": {"column": "arm", "treated": 1, "control": 0},
        "outcome": outcome | {"event": 1, "no_event": 0},
        "analyses": {name: {"method": "two-stage"} | each for name, each in analyses.items()},
    }
    return analysed(plan, sites, policy)


def public_trials(data):
    """Each study's sites, and a horizon."""

    def sites(arm, times, cause):
        rows = pd.DataFrame({"arm": arm, "time": times, "cause": cause})
        return {"a": rows.dropna()}

    colon, actg = (pd.read_csv(data / name / f"{name}.csv") for name in ("colon", "actg175"))
    causes = colon.first_event.map({"none": 0, "recurrence": 1, "death": 2})
    yield (
        "colon",
        sites(colon.rx.map({"Obs": 0, "Lev+5FU": 1}), colon.recurrence_days, causes),
        1825,
    )
    yield "actg175", sites(actg.arms.where(actg.arms < 2), actg.days, actg.cens), 900
    names = {"TREAT": "arm", "surv": "time", "SURVIND": "cause"}
    files = sorted((data / "colorectal").glob("*.csv"))
    yield "colorectal", {f.stem: pd.read_csv(f).rename(columns=names) for f in files}, 1


def figures(results, horizon):
    """Estimates and standard errors, by their kind and the span of time whose events they count."""
    curves, overall = results["cox"].survival, results["horizon"].estimates["overall"]
    compared, found = curves.comparisons["treated"], {}
    gaps = compared.cumulative_incidence_difference or compared.survival_difference
    for place, (end, gap) in enumerate(zip(curves.times, gaps, strict=True)):
        found["Differences", "", 0, end] = gap.estimate, gap.se
        for name, arm in curves.arms.items():
            for kind in filter(vars(arm).get, ("survival", "incidence", "competing")):
                curve = getattr(arm, kind)
                found[kind.title(), name, 0, end] = curve.estimate[place], curve.se[place]
    for each in compared.periods:
        ratio = each.log_hazard_ratio
        found["Periods", "", each.start, each.end or np.inf] = ratio.estimate, ratio.se
    return found | {("At the horizon", "", 0, horizon): (overall.estimate, overall.se)}


def nearness(data):
    print("| Study | Figures | Gap in SEs | Worst figure's gap ÷ its limit | SE ÷ open's |")
    for name, sites, horizon in public_trials(Path(data)):
        times = [round(horizon * step / 5, 2) for step in range(1, 6)]
        at_horizon = {"horizon": horizon, "measure": "cumulative-incidence", "times": []}
        exact, *blurred = (
            figures(run(sites, policy, seed, cox={"times": times}, horizon=at_horizon), horizon)
            for seed, policy in enumerate(["open", *["standard"] * 20])
        )
        rows, table = pd.concat(sites.values()), []
        for key, (value, se) in exact.items():
            found = np.array([each[key] for each in blurred if key in each])
            if not (se and len(found)):
                continue
            causes = {"Survival": [1, 2], "Competing": [2]}.get(key[0], [1])
            events = rows.cause.isin(causes) & (rows.time > key[2]) & (rows.time <= key[3])
            cell = max(pd.crosstab(events, rows.arm).min(axis=None), 1)
            square = np.mean((found[:, 0] - value) ** 2) / se**2
            limit = 0.2 if cell >= 50 else 1.5 / cell**0.5
            table.append((key[0], square, square**0.5 / limit, found[:, 1].mean() / se))
        for kind, own in pd.DataFrame(table).groupby(0):
            cells = own[1].mean() ** 0.5, own[2].max(), own[3].median()
            print(f"| {name} | {kind} |", *(f"{each:.2f} |" for each in cells), flush=True)


def trial(n, random, hazard=1.0, treated=0.5, longest=3.0, competing=0.0):
    """The hazard ratio is 0.7 throughout."""
    arm = (np.arange(n) < treated * n) * 1
    event = random.exponential(1 / (hazard * 0.7**arm))
    other = random.exponential(1 / competing, n) if competing else np.full(n, np.inf)
    ends = np.array([random.uniform(0, longest, n), event, other])
    return pd.DataFrame({"arm": arm, "time": ends.min(axis=0), "cause": ends.argmin(axis=0)})


# Each trial's people, control hazard, share treated, longest follow-up, and competing hazard.
DESIGNS = {
    "One trial of 200": [(200, 1, 0.5, 3, 0)],
    "One of 600, competing events": [(600, 1, 0.5, 3, 0.5)],
    "Three unlike trials": [(300, 2, 0.75, 4, 0), (300, 0.5, 0.25, 4, 0), (100, 1, 0.5, 4, 0)],
    "Twenty trials of 16": [(16, 1, 0.5, 3, 0)] * 20,
}


def coverage(runs=200):
    print("| Design | Curves | Differences | Periods | False alarms | Bias in SEs, worst time |")
    for name, design in DESIGNS.items():
        n, hazard, treated, _, competing = np.array(design).T[..., None, None]
        own = hazard * np.array([[1], [0.7]])
        risks = own / (own + competing) * -np.expm1(-(own + competing) * TIMES)
        truth = np.average(risks, 0, (n * treated * (1 - treated)).ravel())
        truth = truth if competing.any() else 1 - truth
        held, gaps, periods, alarms, biases = [], [], [], [], []
        for seed in range(int(runs)):
            random = np.random.default_rng(seed)
            sites = {f"s{i}": trial(each[0], random, *each[1:]) for i, each in enumerate(design)}
            curves = run(sites, "standard", seed, cox={"times": TIMES})["cox"].survival
            compared, count = curves.comparisons["treated"], len(curves.times)
            for arm, true in zip(curves.arms.values(), truth[:, :count], strict=True):
                curve = arm.incidence or arm.survival
                held += [*((curve.lower <= true) & (true <= curve.upper))]
                biases += [(curve.estimate - true) / curve.se] * (count == len(TIMES))
            found = compared.cumulative_incidence_difference or compared.survival_difference
            gaps += [
                e.lower <= t <= e.upper for e, t in zip(found, truth[1] - truth[0], strict=False)
            ]
            ratios = filter(None, (each.log_hazard_ratio for each in compared.periods))
            periods += [each.lower <= np.log(0.7) <= each.upper for each in ratios]
            alarms += [test.p < 0.05] if (test := compared.proportional_hazards) else []
        shares = " | ".join(f"{np.mean(each):.1%}" for each in (held, gaps, periods, alarms))
        print(f"| {name} | {shares} | {np.abs(np.mean(biases, 0)).max():.2f} |", flush=True)


def speed():
    print("| People | Work | trialweave | R | R ÷ trialweave |")
    at, nodes = np.arange(1, 11) / 10, 3 * np.cos(np.pi * np.arange(23) / 22)
    for n in 10_000, 200_000:
        rows = trial(n, np.random.default_rng(0), competing=0.5)
        times, cause, arm = (rows[name].to_numpy() for name in ("time", "cause", "arm"))

        def curves(codes, times=times, cause=cause, arm=arm):
            for own in arm == np.c_[0:2]:
                arm_table(times[own], cause[own] == np.c_[codes], np.ones(own.sum()), at)

        work = {
            "Kaplan-Meier (`survfit`)": (curves, [1]),
            "Cumulative incidence (`cuminc`)": (curves, [1, 2]),
            "Hazard ratios by period (`coxph`)": (
                period_scores,
                *(times, cause == 1, arm == 1, np.array(TIMES), nodes, True),
            ),
            "A whole analysis, beside all three": (
                lambda r: run({"a": r}, "standard", 0, cox={}),
                rows,
            ),
        }
        with tempfile.TemporaryDirectory() as folder:
            rows.to_csv(path := Path(folder, "rows.csv"))
            theirs = subprocess.check_output(["Rscript", "-e", R_TIMING, path]).split()
        theirs = [*map(float, theirs), sum(map(float, theirs))]
        for (name, (function, *arguments)), peer in zip(work.items(), theirs, strict=True):
            function(*arguments)
            start = time.process_time()
            function(*arguments)
            ours = time.process_time() - start
            print(f"| {n:,} | {name} | {ours:.3f} | {peer:.3f} | {peer / ours:.1f} |", flush=True)


if __name__ == "__main__":
    {"nearness": nearness, "coverage": coverage, "speed": speed}[sys.argv[1]](*sys.argv[2:])
