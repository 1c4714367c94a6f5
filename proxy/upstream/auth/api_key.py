"""Authenticate with a configured API key in a header."""

from msgspec.structs import replace

from proxy.routing.targets import Target
from proxy.upstream.headers import KEY_HEADERS, build_key_header
from proxy.upstream.request import OutboundRequest


class ApiKeyAuthenticator:
    """Replaces any key that the client sent with the target's configured key."""

    async def authenticate_request(self, request: OutboundRequest, target: Target) -> OutboundRequest:
        assert target.key is not None
        headers = [header for header in request.headers if header[0] not in KEY_HEADERS]
        headers.append(build_key_header(request.key_header, target.key.value))
        return replace(request, headers=headers)
