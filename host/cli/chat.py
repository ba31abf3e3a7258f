"""`host chat`."""

import asyncio
import io
import re
import sys
from contextlib import suppress
from typing import Any

from rich.console import Console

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


def run(argv: list[str]) -> None:
    parser = Parser("host chat", "Chat with a running server. Ctrl-C stops a reply; Ctrl-D leaves.")
    parser.add_argument("--url", default=DEFAULT_URL, help="Default: %(default)s.")
    parser.add_argument("--api-key", metavar="KEY", help=KEY_HELP)
    parser.add_argument("--model", help="Default: the server's first.")
    parser.add_argument("--system-prompt", metavar="TEXT")
    parser.add_argument("--temperature", type=float, metavar="T")
    parser.add_argument("--max-tokens", type=positive_int, metavar="N")
    args = parser.parse(argv)

    interactive = sys.stdin.isatty()
    if not interactive and isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)
    with suppress(ImportError):
        import readline  # noqa: F401  (It gives `input` line editing and history.)
    history = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    with asyncio.Runner() as runner:
        remote = Remote(args.url, args.api_key or key_from_environment())
        body = {"model": args.model or runner.run(remote.first_model())}
        body |= {n: v for n in ("temperature", "max_tokens") if (v := getattr(args, n)) is not None}
        if interactive:
            print(f"Chatting with {body['model']}. Ctrl-D leaves.")
        while True:
            try:
                question = {"role": "user", "content": input("> " if interactive else "")}
            except EOFError:
                break
            if not question["content"].strip():
                continue
            try:
                reply = runner.run(_answer(remote, body | {"messages": [*history, question]}))
            except KeyboardInterrupt:
                print("\n(stopped)")
            except RemoteError as error:
                if not interactive:
                    raise
                print(f"error: {error}", file=sys.stderr)  # The conversation so far is kept.
            else:
                history += [question, {"role": "assistant", "content": reply}]
        runner.run(remote.aclose())
