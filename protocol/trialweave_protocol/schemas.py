"""JSON Schemas, with which an editor completes and checks a TOML file."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from trialweave_protocol.sections import Section


class _ForToml(GenerateJsonSchema):
    """TOML has no null, and an editor shows a key's description in place of a title."""

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        described = super().default_schema(schema)
        if not isinstance(described.get("default"), str | int | float):
            described.pop("default", None)
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_text(section: type[Section]) -> str:
    schema = section.model_json_schema(schema_generator=_ForToml)
    return json.dumps({"$schema": _ForToml.schema_dialect} | schema, indent=1) + "\n"
