"""Makes a real engine say what a conversation asks for, so that any client can script it."""

import json
import math
import re

from msgspec.structs import replace

from hookspecs import Plugin, hookimpl


class Puppet(Plugin):
    """`PLAY(hex)` holds a JSON list with each of the assistant's turns. Grammars still apply."""

    requires_api = (1, 1)

    @hookimpl
    def host_wrap_generate(self, api, generate):
        def scripted(request):
            prompt = api.tokenizer.decode(request.prompt_token_ids)
            if play := re.search(r"PLAY\((\w+)\)", prompt):
                turns = json.loads(bytes.fromhex(play[1]))
                number = prompt.count("<|im_start|>assistant", play.end()) - 1
                words = api.tokenizer.encode(f"{turns[min(number, len(turns) - 1)]}<|im_end|>")
                request = replace(request, extensions={**request.extensions, "words": words})
            return generate(request)

        return scripted

    @hookimpl
    def host_logits_processor(self):
        return self

    def wants(self, request):
        return "words" in request.extensions

    def apply(self, request, tokens, row):
        row.fill_(-math.inf)
        row[request.extensions["words"][len(tokens) - len(request.prompt_token_ids)]] = 0
