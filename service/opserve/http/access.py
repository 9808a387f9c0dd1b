"""Checks a request's token, host and origin, in the server. docs/security.md gives the rules."""

import functools
import hmac
import ipaddress
from urllib.parse import urlsplit

from pydantic import SecretStr

from opserve.errors import Forbidden, Unauthorized
from opserve.http.identity import ANONYMOUS, Identity
from opserve.http.replies import Headers
from opserve.settings import ServerSettings

_PROXY_HEADERS = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via")
_ADMIN_VARIABLE = Identity("OPSERVE_ADMIN_TOKEN", is_admin=True)
_API_VARIABLE = Identity("OPSERVE_API_TOKEN")


class Access:
    def __init__(self, settings: ServerSettings, bound_address: str) -> None:
        self._on_loopback = _is_loopback(bound_address)
        self._allowed_hosts = {_host_name(host) for host in settings.allowed_hosts}
        self._check_host = functools.lru_cache(256)(self._check_host_name)  # a server has few names
        self._admin_token = _encoded(settings.admin_token)
        self._api_token = _encoded(settings.api_token)
        self.token_file = None
        if settings.tokens:
            from opserve.http.tokens import TokenFile  # most servers need not spend memory on it

            self.token_file = TokenFile(settings.tokens)
        self._is_open = not (self._api_token or self.token_file)

    @property
    def can_be_changed(self) -> bool:
        return self._on_loopback or self._admin_token is not None or self.token_file is not None

    def check_site(self, headers: Headers) -> None:
        """Keeps out web pages of other sites, which a browser would let reach this machine."""
        self._check_host(host := headers.get(b"host", b"localhost"))
        if b"origin" in headers or b"sec-fetch-site" in headers:
            self._check_origin(host.decode("latin-1"), headers)

    def _check_host_name(self, header: bytes) -> None:
        if not self._knows(_host_name(host := header.decode("latin-1"))):
            raise Forbidden(
                f"The host name {host[:100]!r} is not this server's; add a proxy's to --allowed-hosts.",
                code="unknown_host",
            )

    def _check_origin(self, host: str, headers: Headers) -> None:
        origin = headers.get(b"origin", b"").decode("latin-1")
        if origin:
            foreign = origin.partition("://")[2] != host and _host_name(origin) not in self._allowed_hosts
        else:
            embedded = headers.get(b"sec-fetch-dest") != b"document"  # anything but following a link
            foreign = embedded and headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        if foreign:
            raise Forbidden(
                "Web pages of other origins may not use this server; --allowed-hosts admits one.",
                code="foreign_origin",
            )

    def identify(self, headers: Headers) -> Identity | None:
        """None if the request needs a token to use any model, and has no valid one."""
        if b"authorization" in headers:
            scheme, _, token = headers[b"authorization"].partition(b" ")
            if scheme.lower() == b"bearer" and (owner := self._owner_of(token.strip())):
                return owner
        return ANONYMOUS if self._is_open else None

    def check_user(self, headers: Headers) -> Identity:
        if who := self.identify(headers):
            return who
        raise _send(
            "a token from the server's --tokens file" if self.token_file else "the server's OPSERVE_API_TOKEN"
        )

    def check_admin(self, headers: Headers) -> Identity:
        who = self.identify(headers)
        if who and who.is_admin:
            return who
        if self.token_file:
            if who is None or who is _API_VARIABLE:
                raise _send("a token with the role admin")
            raise Forbidden(
                f"The token {who.name!r} has the role infer; this needs admin.", code="wrong_role"
            )
        if self._admin_token:
            raise _send("the server's OPSERVE_ADMIN_TOKEN")
        if not self._is_local(headers):
            raise Forbidden(
                "Only a server on loopback, reached without a proxy, allows this without a token; "
                "start the server with OPSERVE_ADMIN_TOKEN and send that as a bearer token.",
                code="admin_token_needed",
            )
        return self.check_user(headers)

    def _owner_of(self, token: bytes) -> Identity | None:
        if self._admin_token and hmac.compare_digest(token, self._admin_token):
            return _ADMIN_VARIABLE
        if self._api_token and hmac.compare_digest(token, self._api_token):
            return _API_VARIABLE
        return self.token_file.find(token) if self.token_file else None

    def _knows(self, name: str) -> bool:
        if _is_loopback(name) or not self._allowed_hosts.isdisjoint((name, "*")):
            return True
        # On a network the server goes by names that it cannot know, unless it is told them.
        return not self._on_loopback and (not self._allowed_hosts or _address(name) is not None)

    def _is_local(self, headers: Headers) -> bool:
        host = _host_name(headers.get(b"host", b"localhost").decode("latin-1"))
        return (
            self._on_loopback
            and _is_loopback(host)
            and not any(n.startswith(_PROXY_HEADERS) for n in headers)
        )


def _encoded(token: SecretStr | None) -> bytes | None:
    return token.get_secret_value().encode() if token else None


def _send(token: str) -> Unauthorized:
    return Unauthorized(f"Send {token} in the header `Authorization: Bearer ...`.")


def _host_name(authority: str) -> str:
    """From a Host header, an origin or a flag."""
    try:
        return urlsplit(authority if "://" in authority else f"//{authority}").hostname or "?"
    except ValueError:
        return "?"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"
