"""A finished run: results.json, and the ways to read it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd
from pydantic import ValidationError

from trialweave.analyses import method_module
from trialweave.analyses.results import AnalysisResult, Estimate, Failed
from trialweave.prediction import predict_profiles
from trialweave_protocol.errors import InputError
from trialweave_protocol.plan import Plan
from trialweave_protocol.sections import suggest

FORMAT = 1
RESULTS = "results.json"


@dataclass(frozen=True, repr=False)
class Results:
    plan: Plan
    plan_hash: str
    rounds: int
    policies: Mapping[str, str]  # by site
    analyses: Mapping[str, AnalysisResult | Failed]
    version: str = field(default_factory=lambda: version("trialweave"))

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        path = Path(folder, RESULTS)
        if not path.is_file():
            raise InputError(f"{folder} has no {RESULTS}. Give the folder of a finished run.")
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format") > FORMAT:
                raise InputError(f"{path} was written by a later version. Upgrade trialweave.")
            plan = Plan.model_validate(stored.pop("plan"))
            analyses = {name: _parse(each) for name, each in stored.pop("analyses").items()}
            return cls(plan=plan, analyses=analyses, **stored)
        except (ValueError, LookupError, TypeError, AttributeError, ValidationError):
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
            "version": self.version,
            "plan_hash": self.plan_hash,
            "rounds": self.rounds,
            "analyses": {
                name: result.model_dump(mode="json", exclude_none=True)
                for name, result in self.analyses.items()
            },
            "policies": dict(self.policies),
            "plan": self.plan.model_dump(mode="json", exclude_none=True),
        }

    def estimates(self) -> pd.DataFrame:
        """A row per analysis and term."""
        return pd.DataFrame(
            {"analysis": name, "term": term, "measure": result.measure, **_scalars(estimate)}
            for name, result in self.succeeded.items()
            for term, estimate in result.estimates.items()
        )

    def trials(self) -> pd.DataFrame:
        """A row per analysis, trial and term."""
        return pd.DataFrame(
            {"analysis": name, "trial": trial, "n": own.n, "term": term, **_scalars(estimate)}
            for name, result in self.succeeded.items()
            for trial, own in result.trials.items()
            for term, estimate in own.estimates.items()
        )

    def predict(
        self, profiles: pd.DataFrame | str | PathLike[str], analysis: str | None = None
    ) -> pd.DataFrame:
        """The profiles, with `cate`, `se`, `lower` and `upper` added.

        `analysis` may be left out where only one gives effects for profiles.
        """
        able = {
            name: result
            for name, result in self.succeeded.items()
            if hasattr(method_module(result.method), "predict")
        }
        if analysis is None and len(able) == 1:
            [analysis] = able
        if analysis is None or analysis not in able:
            problem = (
                "name the analysis"
                if analysis is None
                else f"{analysis!r} gives no effects for profiles"
            )
            raise InputError(f"Cannot predict: {problem}; {suggest(analysis or '', able)}")
        return predict_profiles(
            able[analysis], self.plan.analyses[analysis].rows(self.plan), profiles
        )

    def summary(self) -> str:
        from trialweave.report.summary import summary_text

        return summary_text(self)

    def report(self, path: str | PathLike[str]) -> None:
        """Write the report, one HTML file that needs no other."""
        Path(path).write_text(self._html(), encoding="utf-8")

    def save(self, folder: str | PathLike[str]) -> None:
        """Write results.json, the report, and its figures and tables."""
        from trialweave.report.exports import write_all

        text = json.dumps(self.to_dict(), indent=1, ensure_ascii=False, allow_nan=False)
        Path(folder, RESULTS).write_text(text, encoding="utf-8")
        write_all(self, Path(folder))

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        # A frame keeps the report's styles out of the notebook's.
        style = "width:100%;height:40em;border:0"
        return f'<iframe srcdoc="{escape(self._html())}" style="{style}"></iframe>'

    def _html(self) -> str:
        from trialweave.report.page import render

        return render(self)


def _parse(stored: dict[str, Any]) -> AnalysisResult | Failed:
    kind = Failed if stored["status"] == "failed" else method_module(stored["method"]).Result
    return kind.model_validate(stored)


def _scalars(estimate: Estimate) -> dict[str, float]:
    fields = {name: value for name, value in estimate if isinstance(value, int | float)}
    return {"estimate": estimate.estimate, "se": estimate.se} | fields
