"""Plans and site settings, which people write in TOML."""

import re
import tomllib
from pathlib import Path
from typing import Any

from trialweave_protocol.errors import InputError
from trialweave_tables.files import encoding_of, not_text, opening

MOST_TOML_BYTES = 1_000_000
MOST_DEPTH = 32

# The parser's time and memory grow with the square of the number of parts in a dotted key.
_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:[ \t]*+{_PART}[ \t]*+\.){{{MOST_DEPTH}}}", re.MULTILINE)
# Strings and comments, which stay as they are, and what a word processor puts between them.
_TYPESET = re.compile(
    r"""
      \"{3} (?: [^"\\] | \\. | "(?!"") )*+ "*  |  " (?: [^"\\\n] | \\. )*+ "?
    | '{3} (?: [^'] | '(?!'') )*+ '*  |  '[^'\n]*+'?  |  \#[^\n]*+
    | [“”„«] (?P<double>[^“”„«»"\n]*+) [”“»"]  |  [‘’] (?P<single>[^‘’'\n]*+) [’']
    | (?P<space>[\u00a0\u200b\u202f\u3000\ufeff])  |  (?P<minus>[\u2212\u2013])
    """,
    re.VERBOSE | re.DOTALL,
)
_HINTS = {
    "[“”‘’]": 'Use straight quotation marks (").',
    r'"[^"]*\\': "Write paths with / in place of \\, or put them in single quotation marks.",
    r"=\s*-?\d+,\d": "Write numbers with a decimal point and no thousands separator.",
    r"\b(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    r"=\s*(?!true|false)[^\W\d]": "Put quotation marks around text.",
}


def toml_text(path: Path) -> str:
    """As it would have been typed in a plain editor."""
    with opening(path, MOST_TOML_BYTES):
        text = path.read_text(encoding=encoding_of(path.read_bytes(), path))
    if "\0" in text:
        raise not_text(path)
    return _TYPESET.sub(_as_typed, text)


def read_toml(path: Path) -> dict[str, Any]:
    text = toml_text(path)
    too_deep = InputError(f"{path} is nested more deeply than the limit of {MOST_DEPTH} levels.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{path}, {_explain(str(error), text)}") from None
    level: list[Any] = [document]
    for _ in range(MOST_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in members for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return document


def _as_typed(match: re.Match[str]) -> str:
    forms = {"double": '"{}"', "single": "'{}'", "space": " ", "minus": "-"}
    return forms[match.lastgroup].format(match[match.lastgroup]) if match.lastgroup else match[0]


def _explain(problem: str, text: str) -> str:
    lines = text.rstrip().split("\n")
    place = re.search(r"at line (\d+)", problem)
    number = min(int(place[1]), len(lines)) if place else len(lines)
    line = lines[number - 1].strip(" \t")[:200]
    hint = next((hint for sign, hint in _HINTS.items() if re.search(sign, line)), "")
    reason = problem.split(" (at ")[0]
    return f"line {number}: {line!r} is not valid TOML. {reason}. {hint}".rstrip()
