"""The analyst's plan. It lives here because a steward reads the same file to approve it."""

import hashlib
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from trialweave_protocol.permits import Contract, PolicyName
from trialweave_protocol.plan.base import Variables
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.plan.fusion import Fusion
from trialweave_protocol.plan.meta import Aggregate, OneStage, TwoStage
from trialweave_protocol.plan.transport import Transport
from trialweave_protocol.sections import suggest

MOST_ANALYSES = 100

AnyOptions = TwoStage | OneStage | Aggregate | Cate | Transport | Fusion
_METHODS = [get_args(kind.model_fields["method"].annotation)[0] for kind in get_args(AnyOptions)]


def _known_method(given: Any) -> Any:
    if isinstance(given, dict) and given.get("method") not in _METHODS:
        if "method" not in given:
            raise ValueError(f"the key 'method' is required; {suggest('', _METHODS)}")
        method = str(given["method"])
        raise ValueError(f"unknown method {method!r}; {suggest(method, _METHODS)}")
    return given


Analysis = Annotated[AnyOptions, Field(discriminator="method"), BeforeValidator(_known_method)]


class Plan(Variables):
    format: Literal[1] = 1
    title: str = "Untitled plan"
    seed: NonNegativeInt = 1
    policy: PolicyName = "open"  # the loosest that the plan accepts
    analyses: dict[str, Analysis] = Field(min_length=1, max_length=MOST_ANALYSES)

    @model_validator(mode="after")
    def _analyses_fit_the_variables(self) -> Self:
        for name, options in self.analyses.items():
            try:
                options.permits(name, self)
            except ValueError as error:
                raise ValueError(f"analyses.{name}: {error}") from None
        return self

    def contract(self) -> Contract:
        # Defaults are spelt out: a plan whose defaults have changed is another plan.
        # Published tables are left out, since stewards do not have them.
        tables = {"analyses": {"__all__": {"published"}}}
        text = self.model_dump_json(exclude_none=True, exclude=tables)
        permits = (options.permits(name, self) for name, options in self.analyses.items())
        return Contract(
            format=1,
            title=self.title,
            plan_hash=hashlib.sha256(text.encode()).hexdigest(),
            policy=self.policy,
            permits=tuple(permit for group in permits for permit in group),
        )
