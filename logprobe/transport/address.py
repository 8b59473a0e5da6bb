"""Builds the HTTP client for a server's URL, with its credentials, proxy and certificates."""

import ipaddress
import re
import ssl
from contextlib import suppress
from urllib.request import getproxies, proxy_bypass

import httpx

from logprobe.errors import LogprobeError
from serve_app.settings import is_this_machine


def http_client(
    url: str, key: str | None, transport: httpx.AsyncBaseTransport | None = None
) -> httpx.AsyncClient:
    """Returns a client that sends a URL's `user:password@` as basic authentication. Its base URL is
    without them, since messages, exceptions and httpx's log quote that URL."""
    headers = {"content-type": "application/json"}
    if key:
        if not (key.isascii() and key.isprintable()):
            raise LogprobeError("The API key has a character that is not ASCII.")
        headers["authorization"] = f"Bearer {key}"
    base = _parse_url(url.rstrip("/").removesuffix("/v1"), "`url`")
    return httpx.AsyncClient(
        base_url=base.copy_with(userinfo=b""),
        auth=(base.username, base.password) if base.userinfo else None,
        headers=headers,
        timeout=httpx.Timeout(None, connect=10),  # `Sender` limits the wait for a reply
        transport=transport or _network_transport(base),
    )


def redact_url(url: httpx.URL) -> str:
    """Returns the URL for a message, without anything before an `@`. A password with a bare `/` in
    it can be parsed as a port and a path."""
    return re.sub(r"(?<=://).*@", "...@", str(url), count=1)


def proxy_for(url: httpx.URL) -> tuple[str, str] | None:
    """Returns the variable that names the proxy for `url`, and its value.

    httpx would set up every proxy of the environment, needed or not, and cannot read a range of
    addresses in NO_PROXY."""
    proxies = getproxies()
    exempt = [entry.strip() for entry in proxies.get("no", "").split(",")]
    is_listed = any(entry == "*" or _is_in_range(url.host, entry) for entry in exempt)
    if is_this_machine(url.host) or is_listed or proxy_bypass(url.netloc.decode()):
        return None
    scheme = next((scheme for scheme in (url.scheme, "all") if scheme in proxies), None)
    return None if scheme is None else (f"{scheme.upper()}_PROXY", proxies[scheme])


def _is_in_range(host: str, entry: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:  # one of them is a name
        return False


def _network_transport(base: httpx.URL) -> httpx.AsyncHTTPTransport:
    variable, proxy = proxy_for(base) or ("", None)
    try:
        return httpx.AsyncHTTPTransport(
            # Plain HTTP gets an empty context, since loading the certificates is slow.
            verify=base.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            limits=httpx.Limits(max_connections=None),
            proxy=proxy and _parse_url(proxy, variable, "socks5", "socks5h"),
        )
    except ImportError as error:
        raise LogprobeError(
            f"{variable} names a SOCKS proxy: run `pip install socksio`, or list the server in "
            "NO_PROXY."
        ) from error
    except OSError as error:
        raise LogprobeError(f"Cannot read SSL_CERT_FILE: {error}") from error


def _parse_url(text: str, name: str, *more_schemes: str) -> httpx.URL:
    # httpx's error quotes what it could not read, perhaps a password, so it is not passed on.
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text if "://" in text else f"http://{text}")
        has_address = url.host and 0 <= (url.port or 0) < 2**16
        if has_address and url.scheme in ("http", "https", *more_schemes):
            return url
    hint = " In a password, percent-encode `/`, `?` and `#`." if "@" in text else ""
    raise LogprobeError(f"{name} is not an address such as http://127.0.0.1:8000.{hint}")
