"""This package defines the API-neutral requests and responses through which one API is translated to another."""
