"""A finished run, with its predictions, figures and report."""

from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from pydantic import TypeAdapter

from trialweave.analyses import method_module
from trialweave.memory import little_upkeep
from trialweave.prediction import predict_profiles
from trialweave.stored_results import RESULTS, StoredResults
from trialweave_protocol.errors import InputError
from trialweave_protocol.sections import suggest

if TYPE_CHECKING:
    import matplotlib.figure


class Results(StoredResults):
    def predict(
        self,
        profiles: pd.DataFrame | str | PathLike[str],
        analysis: str | None = None,
        *,
        sheet: str | None = None,
    ) -> pd.DataFrame:
        """The profiles, with `cate`, `se`, `lower` and `upper` added.

        `analysis` may be left out where only one gives effects for profiles. `sheet` names
        a workbook's.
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
        rows = self.plan.analyses[analysis].rows(self.plan)
        # Results of format 1 go on predicting the numbers that they did.
        bounded = self.recorded_format > 1
        effects = predict_profiles(able[analysis], rows, profiles, sheet, bounded)
        if hasattr(method_module(able[analysis].method), "treats"):
            from trialweave.report.methods import account_of

            if reason := getattr(account_of(analysis, self), "no_advice", ""):
                return effects.assign(
                    treat=pd.array([None] * len(effects), "boolean"), treat_note=reason
                )
        return effects

    def figures(self) -> list[str]:
        """The names of the report's figures, which are those of their files."""
        from trialweave.report.plates import figures_of

        return list(figures_of(self))

    def figure(self, name: str, *, caption: bool = True) -> "matplotlib.figure.Figure":
        """A new matplotlib figure. Without `caption` it has no title or notes."""
        from trialweave.report.plates import figures_of

        figures = figures_of(self)
        if name not in figures:
            raise InputError(f"There is no figure {name!r}; {suggest(str(name), figures)}")
        return figures[name].figure(caption)

    def summary(self) -> str:
        from trialweave.report.summary import summary_text

        return summary_text(self)

    def report(self, path: str | PathLike[str]) -> None:
        """Write the report, one HTML file that needs no other."""
        Path(path).write_text(self._html(), encoding="utf-8")

    @little_upkeep()
    def save(self, folder: str | PathLike[str]) -> None:
        """Write results.json, the report, and its figures and tables."""
        from trialweave.report.exports import write_all

        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, RESULTS).write_bytes(TypeAdapter(dict).dump_json(self.to_dict(), indent=1))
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
