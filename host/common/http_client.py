"""A small client of any OpenAI-compatible server, for `host chat` and `host bench`."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import msgspec

from hookspecs import ConfigError
from hookspecs.validation import describe

DEFAULT_URL = "http://127.0.0.1:8000"


class RemoteError(ConfigError):
    """The server could not be reached, or refused."""


class Remote:
    def __init__(self, url: str, api_key: str | None, timeout: float | None = None) -> None:
        url = url.strip()
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._http = httpx.AsyncClient(
            headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else {},
            timeout=httpx.Timeout(timeout, connect=10),
            # Servers close idle connections at moments of their own choosing.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    async def first_model(self) -> str:
        with self._explained():
            response = await self._http.get(f"{self.url}/v1/models")
            await self._require_success(response)
            return str(response.json()["data"][0]["id"])

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        with self._explained():
            request = self._http.stream("POST", self.url + path, json=body | {"stream": True})
            async with request as response:
                await self._require_success(response)
                rest = b""
                # Not `aiter_lines`, which also breaks at Unicode's separators, inside the JSON.
                async for data in response.aiter_bytes():
                    *lines, rest = (rest + data).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                            event = msgspec.json.decode(line[5:], type=dict[str, Any])
                            if "error" in event:
                                raise RemoteError(f"{self.url} failed: {_message(line[5:])}")
                            yield event

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _require_success(self, response: httpx.Response) -> None:
        if not response.is_success:
            problem = _message(await response.aread())
            raise RemoteError(f"{self.url} answered {response.status_code}: {problem}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, OverflowError) as error:
            raise RemoteError(f"no answer from {self.url}: {describe(error)}") from None
        except (ValueError, LookupError, TypeError) as error:
            raise RemoteError(
                f"{self.url} does not speak OpenAI's API: {describe(error)}"
            ) from None


def _message(body: bytes) -> str:
    try:
        text = str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:300]
