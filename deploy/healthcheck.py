"""Exit with status 0 if the proxy in this container responds to /healthz with a 200."""

import os
import sys
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

DEFAULT_PORT = 8429
TIMEOUT_S = 4
LOOPBACK_BY_WILDCARD_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}

listen_host = os.environ.get("RECOVERY_SERVER__HOST") or "127.0.0.1"
host = LOOPBACK_BY_WILDCARD_ADDRESS.get(listen_host, listen_host)
port = int(os.environ.get("RECOVERY_SERVER__PORT") or DEFAULT_PORT)

# http.client connects directly, whereas urllib would send the request through HTTP_PROXY.
connection = HTTPConnection(host, port, timeout=TIMEOUT_S)
try:
    connection.request("GET", "/healthz")
    status = connection.getresponse().status
except (OSError, HTTPException) as error:
    sys.exit(f"GET /healthz failed on port {port}: {error}")
if status != HTTPStatus.OK:
    sys.exit(f"GET /healthz returned status {status}, expected 200")
