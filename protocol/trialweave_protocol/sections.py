"""Settings that people write by hand, and the one message that each mistake in them gets."""

import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin
from unicodedata import normalize

from pydantic import BeforeValidator, GetJsonSchemaHandler, ValidationError, model_validator

from trialweave_protocol.errors import InputError, is_later, later_version
from trialweave_protocol.wire import Wire

Item = TypeVar("Item")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class _OrItsItem:
    """Tells an editor that a list's one item may stand alone."""

    @staticmethod
    def __get_pydantic_json_schema__(schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        listed = handler(schema)
        return {"anyOf": [listed["items"], listed]}


OneOrMore = Annotated[tuple[Item, ...], BeforeValidator(_as_list), _OrItsItem]


def _loosely(word: object) -> str:
    return re.sub(r"[\s_\u2010-\u2014-]+", " ", normalize("NFKC", str(word))).strip().casefold()


def spelt(word: Any, known: Collection[Any], taken: Collection[Any] = ()) -> Any:
    """The one known word that differs only in case, spaces or hyphens, or else `word` itself.

    A word in `taken` is not offered, so that two keys never become one.
    """
    if not isinstance(word, str) or word in known:
        return word
    alike = [each for each in known if _loosely(each) == _loosely(word)]
    rivals = [each for each in taken if each != word and _loosely(each) == _loosely(word)]
    return alike[0] if len(alike) == 1 and not rivals else word


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about a word that is not among `known`."""
    spellings = {name.casefold(): name for name in known}
    if nearest := get_close_matches(word.casefold(), spellings, n=1):
        return f"did you mean {spellings[nearest[0]]!r}?"
    return f"the choices are: {', '.join(spellings.values()) or 'none'}"


def _words_in(annotation: Any) -> list[str]:
    parts = get_args(annotation)
    if get_origin(annotation) is Literal:
        return [part for part in parts if isinstance(part, str)]
    return [word for part in parts for word in _words_in(part)]


@cache
def _choices(section: type[Wire]) -> dict[str, list[str]]:
    """The words among which each key chooses, if it does."""
    return {
        key: _words_in(field.annotation)
        for name, field in section.model_fields.items()
        for key in (*getattr(field.validation_alias, "choices", ()), name)
    }


class Section(Wire):
    @model_validator(mode="before")
    @classmethod
    def _known_words(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        choices, known = _choices(cls), {}
        for typed, value in given.items():
            if (key := spelt(typed, choices, given)) not in choices:
                raise ValueError(f"unknown key {key!r}; {suggest(str(key), choices)}")
            if choices[key] and isinstance(value, list):
                known[key] = [spelt(item, choices[key]) for item in value]
            else:
                known[key] = spelt(value, choices[key]) if choices[key] else value
        return known


Parsed = TypeVar("Parsed", bound=Section)


def parse(section: type[Parsed], given: Mapping[str, Any], source: str) -> Parsed:
    if "format" in section.model_fields and is_later(given.get("format")):
        raise later_version(source)
    try:
        return section.model_validate(dict(given))
    except ValidationError as failure:
        error = failure.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        if error["type"] == "missing":
            problem = f"the key {error['loc'][-1]!r} is required; add it"
        elif error["type"] == "too_long":
            problem = f"there are more than the limit of {error['ctx']['max_length']}; list fewer"
        elif error["type"] == "literal_error":
            problem = f"{error['input']!r} is not offered. {problem}"
        place = _place(given, error["loc"])
        raise InputError(f"{source}: {place}{': ' if place else ''}{problem}") from None


def _place(given: Any, location: Iterable[str | int]) -> str:
    """The dotted path in the user's file, without the names that pydantic gives to unions."""
    keys = []
    for key in location:
        if isinstance(given, Mapping) and (key := spelt(key, given)) in given:
            keys.append(str(key))
            given = given[key]
    return ".".join(keys)
