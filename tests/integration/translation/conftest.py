"""Fixtures for translation tests. In these tests, `api` is the client's API and `target` is the provider's API."""

from tests.support import translation

start_translating_proxy = translation.start_translating_proxy
