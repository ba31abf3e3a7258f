"""Measures the time and memory that refusing an input takes, just past a limit and at ten times it.

Usage: python benchmarks/refusals.py [--model ID] [--only WORD] [SERVER FLAGS]
"""

import argparse
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hookspecs.testing import Server
from nuisances import CHAT, COMPLETIONS, Call

USER = {"role": "user", "content": "a"}


def completion(**fields: Any) -> tuple[str, Any]:
    return COMPLETIONS, {"prompt": "a"} | fields


def chat(**fields: Any) -> tuple[str, Any]:
    return CHAT, {"messages": [USER]} | fields


def tools(count: int) -> list[Any]:
    return [{"type": "function", "function": {"name": f"f{n}"}} for n in range(count)]


def nested(depth: int) -> bytes:
    return b'{"prompt": "a", "x": %b%b}' % (b"[" * depth, b"]" * depth)


def cases(context: int) -> dict[str, tuple[int, Callable[[int], tuple[str, Any]]]]:
    """Each limit, and a route and body of any size."""
    characters = max(2**20, 16 * context)
    return {
        "Body": (2**24, lambda n: completion(prompt="a" * n)),
        "Context, as text": (context, lambda n: completion(prompt=" word" * n)),
        "Context, as ids": (context, lambda n: completion(prompt=[5] * n)),
        "Context, 30 prompts": (context, lambda n: completion(prompt=[" word" * n] * 30)),
        "Context, after spaces": (context, lambda n: completion(prompt=" " * 2**19 + " word" * n)),
        "Context, in messages": (context // 6, lambda n: chat(messages=[USER] * n)),
        "Characters": (characters, lambda n: completion(prompt=" " * n)),
        "Messages": (2**15, lambda n: chat(messages=[USER] * n)),
        "Fields": (2**12, lambda n: completion(**dict.fromkeys(map(str, range(n)), 1))),
        "Nesting": (64, lambda n: (COMPLETIONS, nested(n))),
        "Brackets": (10**6, lambda n: completion(x=[[]] * n)),
        "Strings": (2**19, lambda n: completion(x=[""] * n)),
        "Settings": (2**22, lambda n: completion(x="a" * n)),
        "Settings, as numbers": (2**21, lambda n: completion(x=[0] * n)),
        "Text to tokenize": (2**22, lambda n: ("/tokenize", {"prompt": "a" * n})),
        "Tokens to detokenize": (2**20, lambda n: ("/detokenize", {"tokens": [5] * n})),
        "n": (128, lambda n: completion(n=n)),
        "Choices": (2**12, lambda n: completion(prompt=["a"] * n)),
        "Stop strings": (256, lambda n: completion(stop=["a" * 1024] * n)),
        "Bad words": (1024, lambda n: completion(bad_words=["a" * 128] * n)),
        "Bad ids": (2**14, lambda n: completion(bad_words_ids=[[5]] * n)),
        "Tools": (1024, lambda n: chat(tools=tools(n))),
        "Schema": (2**20, lambda n: completion(guided_json={"description": "a" * n})),
        "Grammar": (2**20, lambda n: completion(guided_grammar=f'root ::= "{"a" * n}"')),
    }


def mebibytes(pid: int, field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def measure(server: Server, route: str, body: Any) -> str:
    data, pid = body if isinstance(body, bytes) else json.dumps(body).encode(), server.process.pid
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # This resets the peak.
    before, began = mebibytes(pid, "VmRSS"), time.monotonic()
    call = Call(server.url, route, data)
    call.thread.join()
    seconds = time.monotonic() - began
    call.close()
    growth = mebibytes(pid, "VmHWM") - before
    return f"{call.reply[9:12].decode()} in {seconds:.2f} s, {growth:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="Those whose name holds this.")
    args, flags = parser.parse_known_args()
    with Server(args.model, *flags) as server:
        context = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
        for name, (limit, make) in cases(context).items():
            if args.only in name:
                near, far = (measure(server, *make(size)) for size in (limit + 1, 10 * limit))
                print(f"{name}: {near}; at ten times, {far}", flush=True)


if __name__ == "__main__":
    main()
