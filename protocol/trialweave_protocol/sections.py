"""Settings that people write by hand, and the one message that each mistake in them gets."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ValidationError, model_validator

from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import Wire

Item = TypeVar("Item")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


OneOrMore = Annotated[tuple[Item, ...], BeforeValidator(_as_list)]


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about a word that is not among `known`."""
    spellings = {name.casefold(): name for name in known}
    if nearest := get_close_matches(word.casefold(), spellings, n=1):
        return f"did you mean {spellings[nearest[0]]!r}?"
    return f"the choices are: {', '.join(spellings.values()) or 'none'}"


class Section(Wire):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {suggest(str(key), cls.model_fields)}")
        return given


Parsed = TypeVar("Parsed", bound=Section)


def parse(section: type[Parsed], given: Mapping[str, Any], source: str) -> Parsed:
    try:
        return section.model_validate(dict(given))
    except ValidationError as failure:
        error = failure.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        if error["type"] == "missing":
            problem = f"the key {error['loc'][-1]!r} is required; add it"
        elif error["type"] == "literal_error":
            problem = f"{error['input']!r} is not offered. {problem}"
        place = _place(given, error["loc"])
        raise InputError(f"{source}: {place}{': ' if place else ''}{problem}") from None


def _place(given: Any, location: Iterable[str | int]) -> str:
    """The dotted path in the user's file, without the names that pydantic gives to unions."""
    keys = []
    for key in location:
        if isinstance(given, Mapping) and key in given:
            keys.append(str(key))
            given = given[key]
    return ".".join(keys)
