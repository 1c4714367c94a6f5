"""Run unmodified agents on one task under each fault, both directly and through recovery-proxy.

The clients run in a network namespace that has only a loopback interface.
"""
