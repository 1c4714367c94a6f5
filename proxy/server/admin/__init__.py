"""This package serves the routes that are not proxied: health checks, metrics, traces and the dashboard."""
