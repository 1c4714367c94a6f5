"""Derive response headers, logs, metrics, usage totals and spans from the traces of `proxy.core.trace`."""
