"""The files that people write, by the name that `trialweave schema` takes."""

from trialweave_protocol.plan import Plan
from trialweave_protocol.sections import Section
from trialweave_site.settings import Settings

WRITTEN_BY_HAND: dict[str, type[Section]] = {"plan": Plan, "site": Settings}
