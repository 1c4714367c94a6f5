"""This package holds the types and helpers that import nothing from the other packages."""
