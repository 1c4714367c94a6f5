"""This package holds the code that the benchmarks share."""
