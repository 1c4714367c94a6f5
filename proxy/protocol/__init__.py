"""This package defines the API-neutral types, and the interfaces that adapters implement. Start reading at `api`."""
