"""Traverse a JSON Schema, and adapt one to the subset that a provider accepts."""

from collections.abc import Callable

from proxy.core import jsonio
from proxy.core.jsonio import Json, omit_keys
from proxy.protocol.validation import convert_shape_errors

# The value of each of these keywords is an object that maps names to subschemas.
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_SUBSCHEMA_KEYWORDS = frozenset({*SCHEMA_MAP_KEYWORDS, *_COMBINATORS, "items", "prefixItems", "additionalProperties"})
_STRICT_MODE_KEYWORDS = frozenset({"properties", "$defs", "definitions", "items", *_COMBINATORS})
# Closing one branch of an `allOf` would forbid the properties of the other branches.
_CLOSABLE_KEYWORDS = _STRICT_MODE_KEYWORDS - {"allOf"}


def map_schemas(schema: Json, edit: Callable[[Json], Json], keywords: frozenset[str] = _SUBSCHEMA_KEYWORDS) -> Json:
    """Return a copy of `schema` with `edit` applied to every subschema, innermost first, and then to the root.

    Only the subschemas under `keywords` are visited. A property that is named like a keyword is not treated as one.
    """

    def map_value(value: object) -> object:
        if isinstance(value, list):
            return [map_value(element) for element in value]
        if isinstance(value, dict):
            return map_schemas(value, edit, keywords)
        return value

    result = dict(schema)
    for keyword, value in schema.items():  # a fixed order keeps the result of a stateful `edit` deterministic
        if keyword not in keywords:
            continue
        if keyword not in SCHEMA_MAP_KEYWORDS:
            result[keyword] = map_value(value)
        elif value:
            result[keyword] = {name: map_value(subschema) for name, subschema in value.items()}
    return edit(result)


@convert_shape_errors
def supports_strict_mode(schema: Json) -> bool:
    """Return whether OpenAI can enforce `schema`: every object must be closed and require all of its properties."""
    is_supported = True

    def check_subschema(subschema: Json) -> Json:
        nonlocal is_supported
        if _is_object(subschema) and not _is_strict_object(subschema):
            is_supported = False
        return subschema

    map_schemas(schema, check_subschema, _STRICT_MODE_KEYWORDS)
    return is_supported


@convert_shape_errors
def close_objects(schema: Json) -> Json:
    """Return `schema` with `additionalProperties` defaulting to false, because Anthropic enforces only closed objects.

    Every value that matches the result also matches `schema`.
    """
    return map_schemas(schema, _close_object, _CLOSABLE_KEYWORDS)


@convert_shape_errors
def flatten_root_combinators(schema: Json) -> Json:
    """Return `schema` as a plain object, because Anthropic rejects a combinator at the root of a tool's schema.

    The result has the properties of every branch, and its description states the removed combinators.
    """
    combinators = {keyword: schema[keyword] for keyword in _COMBINATORS if keyword in schema}
    if not combinators:
        return schema | {"type": "object"}

    properties: Json = {}
    for branches in combinators.values():
        for branch in branches:
            properties |= branch.get("properties") or {}
    properties |= schema.get("properties") or {}

    constraint = f"The arguments must also satisfy: {jsonio.dumps(combinators).decode()}"
    description = f"{schema.get('description') or ''} {constraint}".lstrip()
    return omit_keys(schema, *_COMBINATORS) | {"type": "object", "properties": properties, "description": description}


def _is_object(schema: Json) -> bool:
    return schema.get("type") == "object" or "properties" in schema


def _is_strict_object(schema: Json) -> bool:
    if schema.get("additionalProperties") is not False:
        return False
    property_names = set(schema.get("properties") or ())
    required_names = set(schema.get("required") or ())
    return property_names <= required_names


def _close_object(schema: Json) -> Json:
    if schema.get("properties") and "additionalProperties" not in schema:
        return schema | {"additionalProperties": False}
    return schema
