"""Edit requests. Each transform takes a request and returns a new one, and never modifies its input.

This package performs no I/O. The `policy` package decides which transforms to apply.
"""
