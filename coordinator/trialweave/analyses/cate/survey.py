"""What opens any analysis on public axes: who takes part, and how their covariates lie."""

from dataclasses import dataclass

from trialweave.analyses.federation import Federation
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Steps
from trialweave_numerics.derivations.describe import public_axes
from trialweave_numerics.terms.library import TermLibrary, library_of
from trialweave_numerics.terms.reference import Reference, reference_of
from trialweave_protocol.axes import Axis
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.describe import Describe, Marginals
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.permits import Permit


@dataclass(frozen=True)
class Survey:
    rows: CohortDefinition
    axes: tuple[Axis, ...]
    overviews: dict[str, Overview]  # of every trial that has these rows, however small
    described: dict[str, Marginals]  # of those that are large enough to answer alone
    absent: dict[str, str]  # why the others have no such rows

    @property
    def library(self) -> TermLibrary:
        return library_of(self.axes)

    @property
    def reference(self) -> Reference:
        return reference_of(self.library)


def take_survey(federation: Federation, permit: Permit | None = None) -> Steps[Survey]:
    """It costs no round, since sites describe their covariates as they approve."""
    permit = permit or federation.permit(Describe)
    overviews = federation.roster.overviews(permit.rows, permit.sites)
    absent = federation.roster.absent(permit.rows, permit.sites)
    if not overviews:
        raise nobody_left(absent)
    answers = yield from federation.ask(Describe, permit)
    return Survey(permit.rows, public_axes(federation, permit), overviews, answers.given, absent)
