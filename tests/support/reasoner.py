"""A tiny model whose template knows tools and reasoning, and some tools for it."""

import json
import shutil

from tokenizers import Tokenizer

from hookspecs import Config
from host.frontend.template import find_renderer
from host.plugins.manager import Plugins
from host.plugins.settings import Settings

TEMPLATE = """
{%- if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif eager %}<think>
{% endif %}
{%- endif %}"""

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"enum": [1, 2]}},
    "required": ["city"],
}
FUNCTIONS = [{"name": "weather", "parameters": CITY}, {"name": "time", "description": "Now."}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
VOCAB_SIZE = 263


def build_reasoner(tiny_checkpoint, folder, template=TEMPLATE, **config):
    shutil.copytree(tiny_checkpoint(vocab_size=VOCAB_SIZE, **config), folder, dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def renderer_of(tokenizer):
    return find_renderer(tokenizer, Plugins(Settings(Config(), {"chat_formats": {}})), Config())


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def play(*turns):
    """Text for a user's message, with which the sample plugin `puppet` says these turns."""
    return f"PLAY({json.dumps(turns).encode().hex()})"
