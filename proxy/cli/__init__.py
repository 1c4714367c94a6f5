"""The `recovery-proxy` command. Each subcommand is a module whose `main` takes the options and returns the status."""

from proxy.cli.entry_point import main

__all__ = ["main"]
