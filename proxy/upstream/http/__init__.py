"""The HTTP client: connection pools, transport and content decoding."""
