"""Run the command line with `python -m proxy`."""

from proxy.cli import main

main()
