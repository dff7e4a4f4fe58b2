"""A finished run as results.json holds it, and as tidy tables. The report reads this."""

import json
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd
from pydantic import TypeAdapter

from trialweave.analyses import method_module
from trialweave.analyses.results import AnalysisResult, Estimate, Failed
from trialweave.checks.results import Checks, Figure, Finding, Group
from trialweave.rounds.releases import Release
from trialweave_protocol.errors import InputError, later_version
from trialweave_protocol.harmonisation import Harmonisation
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.base import Modifier
from trialweave_protocol.wire import Wire

FORMAT = 2
RESULTS, REPORT = "results.json", "report.html"
_LIBRARIES = ("numpy", "scipy", "pandas", "scikit-learn", "numba", "pydantic", "cryptography")
_ESTIMATE = ("estimate", "se", "lower", "upper", "p")
_PARTS: dict[str, Any] = {
    "checks": dict[str, Checks],
    "released": list[Release],
    "harmonised": dict[str, dict[str, Harmonisation]],
}


@cache
def _software() -> dict[str, str]:
    libraries = {name: version(name) for name in ("trialweave", *_LIBRARIES)}
    return {"Python": platform.python_version(), **libraries}


@dataclass(frozen=True, repr=False)
class StoredResults:
    plan: Plan
    plan_hash: str
    rounds: int
    policies: Mapping[str, str]  # by site
    analyses: Mapping[str, AnalysisResult | Failed]
    version: str = field(default_factory=lambda: version("trialweave"))
    checks: Mapping[str, Checks] = field(default_factory=dict)  # by analysis
    released: Sequence[Release] = ()
    harmonised: Mapping[str, Mapping[str, Harmonisation]] = field(default_factory=dict)
    software: Mapping[str, str] = field(default_factory=_software)
    simulated: bool = False  # whether the sites were simulated on one machine
    recorded_format: int = FORMAT  # of the version that ran it, however often it was saved since

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        path = Path(folder, RESULTS)
        if not path.is_file():
            raise InputError(f"{folder} has no {RESULTS}. Give the folder of a finished run.")
        try:
            stored = json.loads(path.read_bytes())
            if (written := stored.pop("format")) > FORMAT:
                raise later_version(path)
            stored.setdefault("recorded_format", written)
            plan = Plan.model_validate(stored.pop("plan"))
            analyses = {name: parse_result(each) for name, each in stored.pop("analyses").items()}
            if any(plan.analyses[name].method != each.method for name, each in analyses.items()):
                raise ValueError("the plan is another's")
            parts = {
                name: TypeAdapter(kind).validate_python(stored.pop(name))
                for name, kind in _PARTS.items()
            }
            return cls(plan=plan, analyses=analyses, **parts, **stored)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise InputError(f"{path} is damaged. `trialweave report` rebuilds it.") from None

    @property
    def succeeded(self) -> dict[str, AnalysisResult]:
        return {name: r for name, r in self.analyses.items() if isinstance(r, AnalysisResult)}

    @property
    def failed(self) -> dict[str, Failed]:
        return {name: r for name, r in self.analyses.items() if isinstance(r, Failed)}

    def to_dict(self) -> dict[str, Any]:
        """The contents of results.json."""
        return {
            "format": FORMAT,
            **({"recorded_format": self.recorded_format} if self.recorded_format < FORMAT else {}),
            "version": self.version,
            "plan_hash": self.plan_hash,
            "rounds": self.rounds,
            "analyses": {name: _dumped(each) for name, each in self.analyses.items()},
            "checks": {name: _dumped(each) for name, each in self.checks.items()},
            "released": [_dumped(each) for each in self.released],
            "harmonised": {
                site: {name: _dumped(each) for name, each in variables.items()}
                for site, variables in self.harmonised.items()
            },
            "policies": dict(self.policies),
            "simulated": self.simulated,
            "software": dict(self.software),
            "plan": _dumped(self.plan),
        }

    def estimates(self) -> pd.DataFrame:
        """A row per analysis and term."""
        rows = (
            {"analysis": name, "term": term, "measure": result.measure, **_scalars(estimate)}
            for name, result in self.succeeded.items()
            for term, estimate in result.estimates.items()
        )
        return _frame(rows, "analysis", "term", "measure", *_ESTIMATE)

    def trials(self) -> pd.DataFrame:
        """A row per analysis, trial and term."""
        rows = (
            {"analysis": name, "trial": trial, "n": own.n, "term": term, **_scalars(estimate)}
            for name, result in self.succeeded.items()
            for trial, own in result.trials.items()
            for term, estimate in own.estimates.items()
        )
        return _frame(rows, "analysis", "trial", "n", "term", *_ESTIMATE)

    def baseline(self) -> pd.DataFrame:
        """A row per analysis, trial, arm and variable or level. The figures are blurred."""
        of_group = [name for name in Group.model_fields if name not in ("figures", "lacking")]
        about, own = attrgetter(*of_group), attrgetter(*Figure.model_fields)
        rows = (
            (name, *about(group), *own(figure))
            for name, checks in self.checks.items()
            for group in checks.baseline
            for figure in group.figures
        )
        return pd.DataFrame(rows, columns=["analysis", *of_group, *Figure.model_fields])

    def findings(self) -> pd.DataFrame:
        """A row for each thing that the integrity checks found, in each analysis."""
        rows = (
            {"analysis": name, **_flat(finding)}
            for name, checks in self.checks.items()
            for finding in checks.findings
        )
        return pd.DataFrame(rows, columns=["analysis", *Finding.model_fields])

    def releases(self) -> pd.DataFrame:
        """A row per trial and operation: what it released and refused."""
        return pd.DataFrame(map(_flat, self.released), columns=[*Release.model_fields])

    def harmonisation(self) -> pd.DataFrame:
        """A row for each variable that a site renamed, recoded, converted or gave a unit."""
        rows = (
            {"site": site, "variable": name, **dict(each)}
            for site, variables in self.harmonised.items()
            for name, each in variables.items()
        )
        return pd.DataFrame(rows, columns=["site", "variable", *Harmonisation.model_fields])

    def modifiers(self) -> pd.DataFrame:
        """A row per analysis and modifier: whether it was pre-specified, and what was expected."""
        rows = (
            (name, *modifier)
            for name, options in self.plan.analyses.items()
            for modifier in options.modifiers(self.plan)
        )
        return pd.DataFrame(rows, columns=["analysis", *Modifier._fields])


def parse_result(stored: dict[str, Any]) -> AnalysisResult | Failed:
    kind = Failed if stored["status"] == "failed" else method_module(stored["method"]).Result
    return kind.model_validate(stored)


def _frame(rows: Iterable[dict[str, Any]], *columns: str) -> pd.DataFrame:
    """With these columns even where there are no rows, and with any others that the rows have."""
    frame = pd.DataFrame(rows)
    return frame.reindex(columns=list(dict.fromkeys([*columns, *frame])))


def _dumped(part: Wire) -> dict[str, Any]:
    return part.model_dump(mode="json", exclude_none=True)


def _flat(part: Wire) -> dict[str, Any]:
    return {name: "; ".join(value) if isinstance(value, list) else value for name, value in part}


def _scalars(estimate: Estimate) -> dict[str, float]:
    fields = {name: value for name, value in estimate if isinstance(value, int | float)}
    return {"estimate": estimate.estimate, "se": estimate.se} | fields
