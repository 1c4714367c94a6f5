"""This package holds the code that tests and benchmarks share: the proxy harness, SDK clients and a fake clock."""
