"""Gets an image's file from a `data:` URL, or from a host that the server's owner allows."""

import asyncio
import base64
from collections.abc import Collection
from urllib.parse import unquote_to_bytes

import httpx

from hookspecs import RequestError

MAX_BYTES = 20 * 2**20
MAX_REDIRECTS = 5
FETCH_SECONDS = 10
"""For all of one image, with its redirects."""
PORTS = {"http": 80, "https": 443}
URL_SAFE = bytes.maketrans(b"-_", b"+/")
TOO_LARGE = f"the image's file is larger than {MAX_BYTES // 2**20} MiB"


def load(url: str, domains: Collection[str]) -> bytes:
    if url[:5].lower() == "data:":
        return _unpack(url)
    try:
        return asyncio.run(_fetch(url, domains))
    except TimeoutError:
        raise RequestError(f"fetching the image took over {FETCH_SECONDS} seconds") from None
    except (httpx.InvalidURL, UnicodeError):
        raise RequestError("the image's URL is not valid; use a data: URL") from None
    except httpx.HTTPError as error:
        raise RequestError(f"fetching the image failed: {type(error).__name__}") from None


def _unpack(url: str) -> bytes:
    """Tools wrap base64's lines, drop its padding, or use its URL-safe alphabet."""
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError("a data: URL must begin like data:image/png;base64,")
    try:
        letters = unquote_to_bytes(text).translate(URL_SAFE, b" \t\r\n").rstrip(b"=")
        file = base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise RequestError("the image's data is not valid base64") from None
    if len(file) > MAX_BYTES:
        raise RequestError(TOO_LARGE)
    return file


def _require_allowed(url: httpx.URL, domains: Collection[str]) -> None:
    """It reads the very object that is then fetched, so no two parsers can disagree."""
    if url.scheme not in PORTS:
        raise RequestError("the image's URL must begin with data:, http: or https:")
    if not 0 <= (url.port or 0) < 2**16:
        raise httpx.InvalidURL("httpx leaves a port's range to the socket")
    names = {url.host, f"{url.host}:{url.port or PORTS[url.scheme]}", url.netloc.decode()}
    if not (url.host and names & {domain.lower() for domain in domains}):
        raise RequestError(
            f"the server may not fetch from {url.host[:100]!r}; send a data: URL, or start it "
            "with that host in --allowed-media-domains"
        )


async def _fetch(address: str, domains: Collection[str]) -> bytes:
    _require_allowed(url := httpx.URL(address), domains)
    headers = {"Accept-Encoding": "identity", "User-Agent": "hookhost"}
    client = httpx.AsyncClient(headers=headers, timeout=None, trust_env=False)
    async with asyncio.timeout(FETCH_SECONDS), client:
        for _ in range(MAX_REDIRECTS + 1):
            async with client.stream("GET", url) as response:
                if not response.next_request:
                    return await _body(response)
                _require_allowed(url := response.next_request.url, domains)
    raise RequestError(f"the image's URL redirects more than {MAX_REDIRECTS} times")


async def _body(response: httpx.Response) -> bytes:
    if not response.is_success:
        raise RequestError(f"fetching the image failed with status {response.status_code}")
    file = bytearray()
    async for chunk in response.aiter_raw():  # Decompressed, a chunk could be of any size.
        file += chunk
        if len(file) > MAX_BYTES:
            raise RequestError(TOO_LARGE)
    return bytes(file)
