"""Changing site.toml, with its comments and everything else in it kept."""

from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import tomlkit

from trialweave_protocol.sections import parse, spelt
from trialweave_site.settings import SETTINGS, Settings
from trialweave_tables.drafts import inline
from trialweave_tables.settings import toml_text
from trialweave_tables.stored import write_whole


class Edit:
    def __init__(self, folder: Path) -> None:
        # This explains any mistake that is in the file already.
        Settings.read(folder)
        self._path = folder / SETTINGS
        self._document = tomlkit.parse(toml_text(self._path))

    def put(self, section: str | None, values: Mapping[str, Any]) -> None:
        """None removes a key."""
        table: MutableMapping[str, Any] = self._document
        if section:
            table = table.setdefault(spelt(section, table), tomlkit.table())
        for typed, value in values.items():
            # Variables' names are the steward's own, and may differ by a hyphen alone.
            key = typed if section == "variables" else spelt(typed, table)
            if value is None:
                table.pop(key, None)
            elif table.get(key) != value:
                table[key] = tomlkit.parse(f"v = {inline(value)}").item("v")

    def settings(self) -> Settings:
        return parse(Settings, self._document.unwrap(), SETTINGS)

    def save(self) -> None:
        self.settings()
        private = self._path.stat().st_mode & 0o077 == 0
        write_whole(self._path, self._document.as_string().encode(), private=private)


def as_written(section: Any) -> dict[str, Any]:
    return section.model_dump(mode="json", exclude_defaults=True)


def as_number(text: str) -> float | str:
    """Or the text itself, for the settings' own message."""
    try:
        return int(value) if (value := float(text)).is_integer() else value
    except ValueError:
        return text
