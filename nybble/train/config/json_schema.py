"""The JSON Schema of a config file, for editors and for the reference of keys."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from nybble.train.config.keys import KEYS, SECTIONS
from nybble.train.config.loading import PLACEHOLDER
from nybble.train.config.schema import Config


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    """The schema of one file, which may leave any key to its base or to the command line, and so requires none."""
    generated = Config.model_json_schema(schema_generator=_WithoutTitles)
    definitions = generated["$defs"]

    def members(section: dict[str, Any], prefix: str) -> dict[str, Any]:
        """The schemas of a section's keys and subsections, the latter inlined rather than referred to."""
        found = {}
        for name, entry in section["properties"].items():
            if prefix + name in SECTIONS:
                inner = definitions.pop(SECTIONS[prefix + name].__name__)
                found[name] = _section(inner["description"].partition("\n")[0], members(inner, f"{prefix}{name}."))
            else:
                found[name] = _key(entry, prefix + name)
        return found

    base = {"description": "A preset, or a file beside this one, whose keys this file overrides.", "type": "string"}
    whole = _section("A nybble config.", {"base": base} | members(generated, ""))
    return {"$schema": GenerateJsonSchema.schema_dialect, **whole, "$defs": definitions}


def render() -> str:
    return json.dumps(json_schema(), indent=1, ensure_ascii=False) + "\n"


def _section(description: str, members: dict[str, Any]) -> dict[str, Any]:
    return {
        "description": description,
        "type": ["object", "null"],
        "properties": members,
        "patternProperties": {f"^({'|'.join(members)})\\.": {}},
        "additionalProperties": False,
    }


def _key(entry: dict[str, Any], key: str) -> dict[str, Any]:
    notes = {"description": " ".join(entry.pop("description").split())}
    if "default" in entry:
        notes["default"] = entry.pop("default")
    elif not KEYS[key].is_required():
        notes["default"] = KEYS[key].get_default(call_default_factory=True)
    return notes | {"anyOf": [*entry.get("anyOf", [entry]), {"const": PLACEHOLDER}]}
