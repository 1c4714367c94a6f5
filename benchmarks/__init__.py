"""This package holds the benchmarks. docs/benchmarks.md gives the command, method and result of each."""
