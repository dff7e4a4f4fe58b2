"""The report: one HTML file that needs no other."""

from html import escape
from typing import TYPE_CHECKING

from trialweave.report.summary import summary_text

if TYPE_CHECKING:
    from trialweave.results import Results


def render(results: "Results") -> str:
    return f'<!doctype html><meta charset="utf-8"><pre>{escape(summary_text(results))}</pre>'
