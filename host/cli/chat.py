"""`host chat`."""

import asyncio
import base64
import io
import mimetypes
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from hookspecs import ConfigError
from hookspecs.command import Parser
from host.cli.values import KEY_HELP, key_from_environment, positive_int
from host.common.http_client import DEFAULT_URL, Remote, RemoteError

# Control characters could drive the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


async def _answer(remote: Remote, body: dict[str, Any]) -> str:
    """Reasoning is only shown: it is no part of the reply, and so stays out of the history."""
    reply, aside, mid_thought = "", Console(stderr=True, style="dim", highlight=False), False
    async for event in remote.stream("/v1/chat/completions", body):
        for choice in event.get("choices", []):
            delta = choice.get("delta", {})
            if thought := delta.get("reasoning"):
                aside.out(CONTROL_CHARACTERS.sub("", thought), end="")
                mid_thought = not thought.endswith("\n")
            if text := delta.get("content"):
                if mid_thought:
                    aside.line()
                    mid_thought = False
                print(CONTROL_CHARACTERS.sub("", text), end="", flush=True)
                reply += text
    print()
    return reply


def _image(name: str) -> dict[str, Any]:
    """The server reads no files, so a file is sent along. A terminal may have quoted its name."""
    if not re.match("https?://|data:", name):
        try:
            data = base64.b64encode(Path(name.strip("'\"")).expanduser().read_bytes()).decode()
        except OSError as error:
            raise ConfigError(f"cannot read the image {name}: {error.strerror}") from None
        name = f"data:{mimetypes.guess_type(name)[0] or 'image/*'};base64,{data}"
    return {"type": "image_url", "image_url": {"url": name}}


def run(argv: list[str]) -> None:
    parser = Parser("host chat", "Chat with a running server. Ctrl-C stops a reply; Ctrl-D leaves.")
    parser.add_argument("--url", default=DEFAULT_URL, help="Default: %(default)s.")
    parser.add_argument("--api-key", metavar="KEY", help=KEY_HELP)
    parser.add_argument("--model", help="Default: the server's first.")
    parser.add_argument("--system-prompt", metavar="TEXT")
    parser.add_argument("--temperature", type=float, metavar="T")
    parser.add_argument("--max-tokens", type=positive_int, metavar="N")
    parser.add_argument(
        "--image",
        action="append",
        metavar="FILE",
        help="A file or URL to send with the first message. Later, type /image FILE.",
    )
    args = parser.parse(argv)
    images = [*map(_image, args.image or ())]

    interactive = sys.stdin.isatty()
    if not interactive and isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)
    with suppress(ImportError):
        import readline  # noqa: F401  (It gives `input` line editing and history.)
    history: list[dict[str, Any]] = []
    history += [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    with asyncio.Runner() as runner:
        remote = Remote(args.url, args.api_key or key_from_environment())
        body = {"model": args.model or runner.run(remote.first_model())}
        body |= {n: v for n in ("temperature", "max_tokens") if (v := getattr(args, n)) is not None}
        if interactive:
            print(f"Chatting with {body['model']}. Ctrl-D leaves.")
        while True:
            try:
                line = input("> " if interactive else "")
            except EOFError:
                break
            if not line.strip():
                continue
            try:
                if line.startswith("/image "):
                    images.append(_image(line.removeprefix("/image ").strip()))
                    continue
                content = [*images, {"type": "text", "text": line}] if images else line
                question, images = {"role": "user", "content": content}, []
                reply = runner.run(_answer(remote, body | {"messages": [*history, question]}))
            except KeyboardInterrupt:
                print("\n(stopped)")
            except (RemoteError, ConfigError) as error:
                if not interactive:
                    raise
                print(f"error: {error}", file=sys.stderr)  # The conversation so far is kept.
            else:
                history += [question, {"role": "assistant", "content": reply}]
        runner.run(remote.aclose())
