"""Traverse the function definitions of a request, regardless of how its API nests them."""

from collections.abc import Callable

from proxy.core.jsonio import Json

# An object with one of these fields wraps function definitions, and is not a definition itself.
_WRAPPER_FIELDS = ("function", "tools", "allowed_tools")


def map_functions(body: Json, edit: Callable[[Json], Json], key: str) -> Json:
    """Return `body` with `edit` applied to each object in `body[key]` that has a function's name and schema."""

    def visit(value: object) -> object:
        if isinstance(value, list):
            return [visit(element) for element in value]
        if not isinstance(value, dict):
            return value
        edited_children = {field: visit(value[field]) for field in _WRAPPER_FIELDS if field in value}
        if edited_children:
            return value | edited_children
        return edit(value)

    if key not in body:
        return body
    return body | {key: visit(body[key])}
