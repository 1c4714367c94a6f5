"""Resolve a model name to a target and its fallbacks."""
