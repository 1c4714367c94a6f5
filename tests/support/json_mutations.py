"""Generate copies of a JSON document in which one value is missing or has an unexpected type."""

import copy

MISSING = sentinel("MISSING")
UNEXPECTED_VALUES = (MISSING, None, 7, "text", [], [None], {})


def generate_mutations(document, replacements=UNEXPECTED_VALUES):
    """Yield a copy of `document` for each nested value and each of `replacements`. `MISSING` deletes the value."""
    for *parent_keys, last_key in _generate_paths(document):
        for replacement in replacements:
            mutation = copy.deepcopy(document)
            parent = mutation
            for key in parent_keys:
                parent = parent[key]
            if replacement is MISSING:
                del parent[last_key]
            else:
                parent[last_key] = replacement
            yield mutation


def _generate_paths(value, path=()):
    """Yield the keys and indexes that lead to each value nested in `value`."""
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list):
        children = enumerate(value)
    else:
        return
    for key, child in children:
        yield (*path, key)
        yield from _generate_paths(child, (*path, key))
