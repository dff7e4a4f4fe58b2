"""The analyst's plan. It lives here because a steward reads the same file to approve it."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from trialweave_protocol.operations.characterise import checks_of
from trialweave_protocol.permits import Contract, with_recipients
from trialweave_protocol.plan.base import Variables
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.plan.fusion import Fusion
from trialweave_protocol.plan.meta import Aggregate, OneStage, TwoStage
from trialweave_protocol.plan.network import Network
from trialweave_protocol.plan.rule import Rule
from trialweave_protocol.plan.spelling import with_covariates_spelt
from trialweave_protocol.plan.subgroups import Subgroups
from trialweave_protocol.plan.transport import Transport
from trialweave_protocol.policies import PolicyName
from trialweave_protocol.sections import spelt, suggest
from trialweave_protocol.wording import WORDING

MOST_ANALYSES = 100
MOST_VARIABLE_BYTES = 2_000_000
_TABLES = {"analyses": {"__all__": {"published"}}}  # which stewards do not have
_FOR_READERS = {"published": True, "prespecified": True, "expected": True, "outcome": set(WORDING)}

AnyOptions = (
    TwoStage | OneStage | Aggregate | Network | Subgroups | Cate | Rule | Transport | Fusion
)
_METHODS = [get_args(kind.model_fields["method"].annotation)[0] for kind in get_args(AnyOptions)]


def _plain(given: Any) -> Any:
    """A plan built in Python may hold NumPy's values, whose 1 would be named 1.0 in results."""
    if isinstance(given, dict):
        return {key: _plain(value) for key, value in given.items()}
    if isinstance(given, list | tuple):
        return [_plain(value) for value in given]
    return given.tolist() if hasattr(given, "tolist") else given


def _known_method(given: Any) -> Any:
    if isinstance(given, dict):
        given = {spelt(key, ["method"]): value for key, value in given.items()}
        if "method" in given:
            given["method"] = spelt(given["method"], _METHODS)
    if isinstance(given, dict) and given.get("method") not in _METHODS:
        if "method" not in given:
            raise ValueError(f"the key 'method' is required; {suggest('', _METHODS)}")
        method = str(given["method"])
        raise ValueError(f"unknown method {method!r}; {suggest(method, _METHODS)}")
    return given


Analysis = Annotated[AnyOptions, Field(discriminator="method"), BeforeValidator(_known_method)]


class Plan(Variables):
    """A trialweave plan: the variables, and the analyses that the sites are asked to approve."""

    format: Literal[1] = Field(default=1, description="The version of this file's format.")
    title: str = Field(default="Untitled plan", description="Shown to stewards and in the report.")
    seed: NonNegativeInt = Field(default=1, description="For simulated sites' random choices.")
    policy: PolicyName = Field(
        default="open", description="The loosest release policy accepted; a site's may be tighter."
    )
    analyses: dict[str, Analysis] = Field(
        min_length=1, max_length=MOST_ANALYSES, description="Each analysis, by a name of your own."
    )

    @model_validator(mode="before")
    @classmethod
    def _as_people_write_it(cls, given: Any) -> Any:
        return with_covariates_spelt(_plain(given))

    @model_validator(mode="after")
    def _analyses_fit_the_variables(self) -> Self:
        # Every permit repeats the variables, so this bounds the work of approving the plan.
        variables = self.model_dump_json(include=set(Variables.model_fields), exclude_defaults=True)
        if len(variables) * len(self.analyses) > MOST_VARIABLE_BYTES:
            raise ValueError(
                "the variables, counted once for each analysis, are over the limit of "
                f"{MOST_VARIABLE_BYTES // 10**6} MB; divide the analyses among several plans"
            )
        for name, options in self.analyses.items():
            options.set_apart(sorted(self.observational_sites))
            try:
                options.permits(name, self)
                options.modifiers(self)
            except ValueError as error:
                raise ValueError(f"analyses.{name}: {error}") from None
        return self

    @property
    def observational_sites(self) -> set[str]:
        return {each.observational for each in self.analyses.values() if isinstance(each, Fusion)}

    def for_stewards(self) -> str:
        return self.model_dump_json(exclude_defaults=True, exclude=_TABLES)

    def contract(self) -> Contract:
        # Digests leave out defaults, so an option added later leaves approvals and journals valid.
        permits = [options.permits(name, self) for name, options in self.analyses.items()]
        return Contract(
            format=2,
            title=self.title,
            plan_hash=self.digest(exclude=_TABLES),
            policy=self.policy,
            options={name: each.digest(_FOR_READERS)[:32] for name, each in self.analyses.items()},
            permits=tuple(permit for group in permits for permit in with_recipients(group)),
            checks=tuple(check for group in permits for check in with_recipients(checks_of(group))),
        )
