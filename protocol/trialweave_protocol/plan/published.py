"""Published trials: where a table keeps their results, and what the coordinator read from it."""

from typing import Any, Self

from pydantic import BeforeValidator, Field, model_validator

from trialweave_protocol.plan.base import Names
from trialweave_protocol.sections import Section, spelt
from trialweave_protocol.wire import Wire

_SPELLINGS = {
    "odds-ratio": "log-odds-ratio",
    "risk-ratio": "log-risk-ratio",
    "hazard-ratio": "log-hazard-ratio",
    "rate-ratio": "log-rate-ratio",
    "incidence-rate-ratio": "log-rate-ratio",
    "cumulative-incidence": "cumulative-incidence-difference",
    "rmst": "restricted-mean-difference",
    "restricted-mean": "restricted-mean-difference",
    "restricted-mean-survival": "restricted-mean-difference",
    "restricted-mean-survival-time": "restricted-mean-difference",
    "standardized-mean-difference": "standardised-mean-difference",
    "hedges-g": "standardised-mean-difference",
}


def _usual_spelling(given: Any) -> Any:
    return _SPELLINGS.get(spelt(given, _SPELLINGS), given) if isinstance(given, str) else given


class _AnySpelling(BeforeValidator):
    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        described = handler(schema)
        if usual := described.get("enum"):
            described["enum"] = usual + [word for word in _SPELLINGS if _SPELLINGS[word] in usual]
        return described


AnySpelling = _AnySpelling(_usual_spelling)

_BY_ARM = "{0}_treated {0}_control {1}_treated {1}_control"
# The sets of columns from which an effect follows, in the order in which they are looked for.
FORMS = {
    "se": ["estimate", "se"],
    "variance": ["estimate", "variance"],
    "limits": ["estimate", "lower", "upper"],
    "ratio": ["ratio", "lower", "upper"],
    "rates": _BY_ARM.format("events", "exposure").split(),
    "events": _BY_ARM.format("events", "n").split(),
    "non-events": _BY_ARM.format("events", "non_events").split(),
    "means": [*_BY_ARM.format("mean", "sd").split(), "n_treated", "n_control"],
}
FORMS_IN_WORDS = (
    "estimate with se, variance, or lower and upper; ratio with lower and upper; events_treated "
    "and events_control with n_…, non_events_… or exposure_…; or mean_…, sd_… and n_… of each "
    "arm"
)


class Columns(Section):
    """The table's name for each. One that is left out is looked for under its own name."""

    study: str | None = Field(default=None, description="Each study's name.")
    term: str | None = Field(default=None, description="Which of a study's effects a row gives.")
    subgroup: str | None = Field(default=None, description="The subgroup that a row describes.")
    control_group: str | None = Field(
        default=None, description="A label that rows have in common where they share controls."
    )
    estimate: str | None = Field(default=None, description="The effect; of a ratio, its logarithm.")
    ratio: str | None = Field(default=None, description="An odds, risk, hazard or rate ratio.")
    se: str | None = Field(default=None, description="The estimate's standard error.")
    variance: str | None = Field(default=None, description="The estimate's variance.")
    covariances: Names = Field(default=(), description="With each of the study's rows, in order.")
    lower: str | None = Field(default=None, description="The lower 95% limit.")
    upper: str | None = Field(default=None, description="The upper 95% limit.")
    n: str | None = Field(default=None, description="The people in both arms.")
    n_treated: str | None = Field(default=None, description="The treated arm's size.")
    n_control: str | None = Field(default=None, description="The control arm's size.")
    events_treated: str | None = Field(default=None, description="The treated arm's events.")
    events_control: str | None = Field(default=None, description="The control arm's events.")
    exposure_treated: str | None = Field(default=None, description="The treated's time at risk.")
    exposure_control: str | None = Field(default=None, description="The controls' time at risk.")
    overdispersion: str | None = Field(
        default=None, description="Beside times at risk and sizes, the study's α, which is 1/θ."
    )
    non_events_treated: str | None = Field(
        default=None, description="The treated arm's non-events."
    )
    non_events_control: str | None = Field(
        default=None, description="The control arm's non-events."
    )
    mean_treated: str | None = Field(default=None, description="The treated arm's mean.")
    mean_control: str | None = Field(default=None, description="The control arm's mean.")
    sd_treated: str | None = Field(default=None, description="The treated arm's SD.")
    sd_control: str | None = Field(default=None, description="The control arm's SD.")

    @model_validator(mode="after")
    def _one_reason_for_several_rows(self) -> Self:
        if self.term and self.subgroup:
            raise ValueError("give term or subgroup, not both")
        return self


class Study(Wire):
    n: int = 0  # where the table does not say
    estimates: dict[str, float]  # by key, such as overall or treatment:AGE
    covariance: tuple[tuple[float, ...], ...]
    means: dict[str, float] = {}  # the moderators' terms, for the study as a whole
    # In a network, people and events by arm. Each later arm's estimate is against the first.
    arms: dict[str, int] = {}
    events: dict[str, int] = {}

    def has_an_empty_cell(self, binary: bool) -> bool:
        return any(count in (0, binary * self.arms[arm]) for arm, count in self.events.items())


class Published(Wire):
    measure: str
    studies: dict[str, Study]
    terms: dict[str, tuple[str, ...]] = {}  # of each moderator that the table has
    at: dict[str, float | str] = {}  # the point at which an aggregate analysis's terms are 0
    notes: tuple[str, ...] = ()
    corrected: int = 0  # the studies whose counts had an empty cell
