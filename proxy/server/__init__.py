"""This package handles inbound HTTP: connections, access control, the proxy handler, admin routes and shutdown."""
