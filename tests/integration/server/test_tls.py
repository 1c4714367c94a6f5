"""The proxy verifies upstream certificates, and recovers streams over TLS."""

import ssl

import pytest
import trustme

from proxy.mock_provider import StreamFault
from tests.support.harness import RESPONSE_TEXT


@pytest.fixture
def start_with_tls_upstream(harness, tmp_path, monkeypatch):
    """Return a function that starts a TLS provider and a proxy in front of it, and returns the provider."""

    async def start_servers(*, is_trusted=True):
        authority = trustme.CA()
        ssl_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(ssl_context)
        trusted_authority = authority if is_trusted else trustme.CA()
        trusted_authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        provider = await harness.add_provider(ssl_context=ssl_context)
        await harness.start_proxy(upstream={"base_url": provider.url.replace("http:", "https:")})
        return provider

    return start_servers


@pytest.mark.parametrize(("is_trusted", "expected_status"), [(True, 200), (False, 502)])
async def test_certificate_is_verified_against_ssl_cert_file(
    harness, start_with_tls_upstream, is_trusted, expected_status
):
    await start_with_tls_upstream(is_trusted=is_trusted)
    response = await harness.post()
    assert response.status == expected_status
    assert (b"SSLCertVerificationError" in response.data) == (not is_trusted)


@pytest.mark.real_time
async def test_interrupted_tls_stream_is_resumed(harness, start_with_tls_upstream):
    provider = await start_with_tls_upstream()
    provider.default_scenario.faults = [None, StreamFault("reset", after_tokens=50)]
    provider.default_scenario.token_interval_s = 0.001
    client = harness.create_client(stream=True)
    for _ in range(3):
        result = await client.send_request()
        assert result.text == RESPONSE_TEXT
    assert len(provider.requests) == 4
