"""Build the HTML pages from `static/`: the dashboard, and the page that denies access to it."""

import base64
import hashlib
import html
import re
from functools import cache
from importlib.resources import files

from fastapi.responses import HTMLResponse

from proxy.core.errors import ProxyHttpError

_STYLESHEET_LINK = re.compile(r'<link rel="stylesheet" href="(.+?)">')
_EXTERNAL_SCRIPT = re.compile(r'<script src="(.+?)"></script>')
_INLINE_SCRIPT = re.compile(r"<script>(.*?)</script>", re.DOTALL)
# The Content Security Policy lets a page run only its own scripts, and connect only to the proxy.
_CSP_TEMPLATE = (
    "default-src 'none'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:; script-src {script_sources}; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def build_dashboard_page() -> HTMLResponse:
    page, security_policy = _bundle_page("index.html")
    return HTMLResponse(page, headers={"content-security-policy": security_policy, "cache-control": "no-cache"})


def build_access_denied_page(error: ProxyHttpError) -> HTMLResponse:
    """Return an HTML response that explains `error`, whose status is 401 or 403."""
    template, security_policy = _bundle_page("access_denied.html")
    title = "Password required" if error.status == 401 else "Access denied"
    message = str(error)
    capitalized_message = message[0].upper() + message[1:]
    page = template.replace("{title}", title).replace("{reason}", html.escape(capitalized_message))
    headers = {name.decode(): value.decode() for name, value in error.headers}
    headers["content-security-policy"] = security_policy
    return HTMLResponse(page, error.status, headers)


@cache
def _bundle_page(file_name: str) -> tuple[str, str]:
    """Return the page `file_name` with its stylesheets and scripts inlined, and its Content Security Policy."""
    page = _read_static_file(file_name)
    page = _STYLESHEET_LINK.sub(lambda match: f"<style>{_read_static_file(match[1])}</style>", page)
    page = _EXTERNAL_SCRIPT.sub(lambda match: f"<script>{_read_static_file(match[1])}</script>", page)
    script_hashes = [_compute_csp_hash(script) for script in _INLINE_SCRIPT.findall(page)]
    script_sources = " ".join(script_hashes) or "'none'"
    return page, _CSP_TEMPLATE.format(script_sources=script_sources)


def _read_static_file(file_name: str) -> str:
    return (files("proxy.server.admin") / "static" / file_name).read_text(encoding="utf-8")


def _compute_csp_hash(script: str) -> str:
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
