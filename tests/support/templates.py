"""Small chat templates that write calls and reasoning as released models' templates do."""

from functools import cache

from hookspecs import Config
from hookspecs.testing import FakeTemplate, call_hook, load_plugin

FRAME = """
{%- macro text(v) %}{{ v if v is string else v | tojson }}{% endmacro %}
{%- macro gemma(v) %}
{%- if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k, w in v | dictsort %}{{ k }}:{{ gemma(w) }}
{{- ',' if not loop.last }}{% endfor %}}
{%- elif v is sequence %}[{% for w in v %}{{ gemma(w) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}
{%- for c in m.tool_calls or [] %}
{%- set name, values, first, last = c.function.name, c.function.arguments, loop.first, loop.last %}
{%- set json = values | tojson %}CALL{% endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:{% endif %}{# MARKERS #}"""


def _template(call, markers=""):
    return FRAME.replace("CALL", call.replace("\n", "{{ '\\n' }}")).replace("MARKERS", markers)


def _each(pair):
    return "{% for k, v in values.items() %}" + pair + "{% endfor %}"


def _xml(value):
    pairs = _each(f"<parameter={{{{ k }}}}>\n{value}\n</parameter>\n")
    return LINE + "<tool_call>\n<function={{ name }}>\n" + pairs + "</function>\n</tool_call>"


def _glm(gap):
    pairs = _each("<arg_key>{{ k }}</arg_key>~<arg_value>{{ text(v) }}</arg_value>~")
    return ("~<tool_call>{{ name }}~" + pairs + "</tool_call>").replace("~", gap)


def _deepseek(separator, call):
    return (
        f"{{% if first %}}<｜tool▁calls▁begin｜>{{% else %}}{separator}{{% endif %}}"
        f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>{{{{ '<｜tool▁calls▁end｜>' if last }}}}"
    )


def _python(value, start, end):
    pairs = _each(f"{{{{ k }}}}={value}{{{{ ', ' if not loop.last }}}}")
    before = f"{{{{ '{start}[' if first else ', ' }}}}"
    return before + "{{ name }}(" + pairs + f"){{{{ ']{end}' if last }}}}"


LINE, THINK = "{% if not first %}\n{% endif %}", "<think></think>"
LFM_VALUE = """{{ "'" ~ v ~ "'" if v is string else v | tojson if v is mapping else v }}"""
TEMPLATES = {
    "hermes": _template(LINE + "<tool_call>\n{{ c.function | tojson }}\n</tool_call>", THINK),
    "qwen3_coder": _template(_xml("{{ text(v) if v is iterable else v }}")),
    "qwen3_xml": _template(_xml("{{ text(v) }}"), THINK),
    "llama3": _template('{"name": "{{ name }}", "parameters": {{ json }}}', "<|python_tag|>"),
    "gemma4": _template(
        "<|tool_call>call:{{ name }}{{ gemma(values) }}<tool_call|>", "<|channel> <channel|>"
    ),
    "glm45": _template(_glm("\n"), THINK),
    "glm47": _template(_glm(""), THINK),
    "ministral": _template("[TOOL_CALLS]{{ name }}[ARGS]{{ json }}", "[THINK][/THINK]"),
    "mistral": _template("[TOOL_CALLS]{{ name }}[CALL_ID]{{ c.id }}[ARGS]{{ json }}"),
    "mistral_list": _template(
        "{{ '[TOOL_CALLS][' if first else ', ' }}{{ c.function | tojson }}{{ ']' if last }}"
    ),
    "gpt_oss": _template(
        " to=functions.{{ name }}<|channel|>commentary json<|message|>{{ json }}",
        "<|channel|>final<|message|> <|end|> <|start|> <|constrain|> reasoning_effort",
    ),
    "deepseek_v3": _template(
        _deepseek("\n", "function<｜tool▁sep｜>{{ name }}\n```json\n{{ '' + values }}\n```"), THINK
    ),
    "deepseek_v31": _template(_deepseek("", "{{ name }}<｜tool▁sep｜>{{ json }}"), THINK),
    "lfm25": _template(_python(LFM_VALUE, "<|tool_call_start|>", "<|tool_call_end|>"), THINK),
    "pythonic": _template(_python("{{ ([v] | string)[1:-1] }}", "", "")),
}


@cache
def bundled(name, **config):
    """One of these templates, and the format that the bundled plugin gives it."""
    template, plugin = FakeTemplate(TEMPLATES.get(name, name)), load_plugin("chat_formats")
    return template, call_hook(
        plugin, "host_chat_format", config=Config(**config), template=template
    )
