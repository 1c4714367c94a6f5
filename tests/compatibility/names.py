"""Helpers that compare the names in the proxy's output with the names that have been released."""


def find_missing_names(expected_names, actual_names):
    """Return the names in the space-separated string `expected_names` that `actual_names` lacks."""
    return set(expected_names.split()) - set(actual_names)


def collect_key_paths(value, prefix=""):
    """Return the dotted path of every key in the JSON `value`. The items of a list share the path of the list."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= collect_key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, child in value.items():
            paths.add(prefix + key)
            paths |= collect_key_paths(child, f"{prefix}{key}.")
    return paths


def find_missing_keys(expected_keys_by_path, value):
    """Return the paths of the expected keys that the JSON `value` lacks.

    `expected_keys_by_path` maps the dotted path of an object ("" for the root) to its space-separated keys.
    """
    expected_paths = set()
    for path, keys in expected_keys_by_path.items():
        expected_paths |= {f"{path}.{key}".removeprefix(".") for key in keys.split()}
    return expected_paths - collect_key_paths(value)
