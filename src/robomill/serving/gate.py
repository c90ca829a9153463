"""Who may connect."""

import hmac
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from websockets.asyncio.server import ServerConnection
from websockets.datastructures import Headers
from websockets.http11 import Request, Response

HEALTH = "/healthz"


def screen(connection: ServerConnection, request: Request, key: str | None) -> Response | None:
    """The answer to an HTTP request, or None if it may become a websocket."""
    if request.path.partition("?")[0] == HEALTH:
        return connection.respond(HTTPStatus.OK, "OK\n")
    if key and not _has_key(request.headers, key):  # which no page can send
        refusal = connection.respond(
            HTTPStatus.UNAUTHORIZED, "Send the server's key, as Authorization: Api-Key KEY.\n"
        )
        refusal.headers["WWW-Authenticate"] = "Api-Key"
        return refusal
    if not key and _may_be_a_page(request.headers):
        return connection.respond(
            HTTPStatus.FORBIDDEN, "Web pages may not connect. Send no Origin, or use an API key.\n"
        )
    return None


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, sent = ",".join(headers.get_all("Authorization")).partition(" ")
    is_equal = hmac.compare_digest(sent.encode(errors="backslashreplace"), key.encode())
    return is_equal and scheme.lower() == "api-key"


def _may_be_a_page(headers: Headers) -> bool:
    """A browser always names the page's origin. `websockets` names none, and `websocket-client`
    the server itself, which has no pages. That proves nothing where the host is a name, since a
    site can point its own name here."""
    origins, hosts = headers.get_all("Origin"), headers.get_all("Host")
    if not origins:
        return False
    if len(origins) > 1 or origins != [f"http://{host}" for host in hosts]:
        return True
    try:
        if (name := urlsplit(origins[0]).hostname) != "localhost":
            ip_address(name or "")
    except ValueError:
        return True
    return False
