"""site.toml: the steward's policy, and how the site's file maps to plans' variables."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from trialweave_protocol.sections import OneOrMore, Section, parse
from trialweave_protocol.variables import Selection, Value, Values
from trialweave_tables import read_toml

SETTINGS = "site.toml"


class Source(Section):
    """A table, and which of its rows count."""

    file: str = Field(description="The table's path, from the site's folder.")
    sheet: str | None = Field(
        default=None, description="A workbook's sheet or an R data frame; by default found."
    )
    encoding: str | None = Field(
        default=None, description='Of text in another code page, such as "cp1250".'
    )
    keep: dict[str, Selection] = Field(
        default={}, description="The rows to keep: allowed values, or { min, max }, by column."
    )

    @field_validator("encoding")
    @classmethod
    def _is_a_code_page(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f'{name!r} is no known encoding; write it as in "cp1250"') from None
        return name


class Data(Source):
    """Where the site's rows are."""

    id: str | None = Field(
        default=None, description="The column that names each person. Duplicates are refused."
    )
    trial: str | None = Field(
        default=None, description="The column that divides the file into trials."
    )
    visit: str | None = Field(
        default=None, description="The column that names the visit, in a file with a row for each."
    )
    join: Source | None = Field(default=None, description="A second table, joined on the id.")
    date_format: str | None = Field(
        default=None, description='How dates in digits are written, such as "%d/%m/%Y".'
    )

    @model_validator(mode="after")
    def _joins_on_the_id(self) -> Self:
        if self.join and not self.id:
            raise ValueError("a join needs `id`, the column that both files share")
        if self.visit and not self.id:
            raise ValueError("`visit` needs `id`, the column that names each person")
        return self


class Variable(Section):
    """A variable that plans may use, and how it follows from the site's own column."""

    column: str | None = Field(default=None, description="The file's own name for it.")
    joined: bool | None = Field(
        default=None,
        description="Where both tables have the column: whether it is the joined one's.",
    )
    visit: Value | None = Field(
        default=None, description="In a file with a row per visit, the one that it is taken from."
    )
    since: str | None = Field(
        default=None, description="A column of dates. The variable is the days from it to `column`."
    )
    recode: dict[str, Value] = Field(default={}, description="The plan's code for each of yours.")
    multiply: float = Field(default=1.0, description="A factor that converts it to `unit`.")
    unit: str | None = Field(default=None, description="Its unit, which a plan may ask to match.")
    missing: Values = Field(default=(), description="Your codes for a missing value.")
    asked: dict[str, Selection] = Field(
        default={}, description="Filters on the file's columns. For other people it is missing."
    )


class Settings(Section):
    """A site's settings."""

    format: Literal[1] = Field(default=1, description="The version of this file's format.")
    name: str = Field(min_length=1, description="The site's name in plans and results.")
    policy: Literal["standard", "strict"] = Field(
        default="standard", description="standard: arms of 5 and μ = 1. strict: 11 and 0.5."
    )
    review: bool = Field(default=False, description="Hold every answer until you release it.")
    budget: PositiveInt = Field(
        default=1000, description="The most answers that a trial may give, over all plans."
    )
    privacy_budget: PositiveFloat = Field(
        default=3.0,
        description="The most μ that a trial's differentially private sums may cost, in all.",
    )
    published: OneOrMore[str] = Field(
        default=(), description="Outcomes whose totals by whole arm are public, and leave exactly."
    )
    smallest_pool: int = Field(
        default=2, ge=2, description="The fewest trials in a masked sum that a small trial joins."
    )
    fewest_sites: PositiveInt = Field(
        default=1, description="Refuse an analysis that reads fewer sites than this."
    )
    data: Data = Field(description="Where the site's rows are.")
    variables: dict[str, Variable] = Field(
        default={}, description="The only variables that a plan may use."
    )

    @model_validator(mode="after")
    def _variables_fit_the_data(self) -> Self:
        for name, variable in self.variables.items():
            if variable.joined and not self.data.join:
                raise ValueError(f"variables.{name}: `joined` needs a `join` under [data]")
            if variable.visit is not None and not self.data.visit:
                raise ValueError(f"variables.{name}: `visit` needs a `visit` under [data]")
        return self

    @classmethod
    def read(cls, folder: Path) -> Self:
        return parse(cls, read_toml(folder / SETTINGS), str(folder / SETTINGS))
