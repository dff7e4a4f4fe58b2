"""site.toml: the steward's policy, and how the site's file maps to plans' variables."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from trialweave_protocol.sections import Section, parse
from trialweave_protocol.variables import Selection, Value, Values
from trialweave_tables import read_toml

SETTINGS = "site.toml"


class Source(Section):
    file: str
    sheet: str | None = None
    keep: dict[str, Selection] = {}


class Data(Source):
    id: str | None = None
    trial: str | None = None
    join: Source | None = None

    @model_validator(mode="after")
    def _joins_on_the_id(self) -> Self:
        if self.join and not self.id:
            raise ValueError("a join needs `id`, the column that both files share")
        return self


class Variable(Section):
    column: str | None = None
    recode: dict[str, Value] = {}
    multiply: float = 1.0
    unit: str | None = None
    missing: Values = ()


class Settings(Section):
    format: Literal[1] = 1
    name: str = Field(min_length=1)
    policy: Literal["standard", "strict"] = "standard"
    review: bool = False
    budget: PositiveInt = 1000  # answers per trial, over all plans
    smallest_pool: int = Field(default=2, ge=2)
    data: Data
    variables: dict[str, Variable] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        return parse(cls, read_toml(folder / SETTINGS), str(folder / SETTINGS))
