"""Pieces of the TOML files that trialweave drafts, in which users' text stays text."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from textwrap import wrap
from urllib.parse import quote

import tomli_w

from trialweave_protocol.errors import InputError

_WIDTH = 98


def assignment(key: str, value: object) -> str:
    """On one line, which tomli-w's own layout of lists and tables is not."""
    return f"{_visible(tomli_w.dumps({key: 0})[: -len(' = 0') - 1])} = {inline(value)}"


def inline(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = ", ".join(assignment(*pair) for pair in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inline, value))}]"
    return _visible(tomli_w.dumps({"v": value})[len("v = ") : -1])


def comment(text: str) -> list[str]:
    return [f"# {line}" for line in wrap(_visible(text), _WIDTH, break_on_hyphens=False)]


def _visible(text: str) -> str:
    return "".join(sign if sign.isprintable() else f"\\U{ord(sign):08x}" for sign in text)


def schema_name(path: Path) -> str:
    return f"{path.stem}.schema.json"


def write_draft(path: Path, text: str, schema: str) -> None:
    """With its JSON Schema beside it, where an editor finds it offline. Nothing is overwritten."""
    try:
        with path.open("x", encoding="utf-8") as stream:
            stream.write(f"#:schema ./{quote(os.fsencode(schema_name(path)))}\n{text}")
    except FileExistsError:
        raise InputError(f"{path} exists, and was left as it is. Choose another name.") from None
    beside = path.with_name(schema_name(path))
    with suppress(FileExistsError), beside.open("x", encoding="utf-8") as stream:
        stream.write(schema)
