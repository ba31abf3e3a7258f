import pytest

from hookspecs import Config, ReplySpec, Tool, ToolCall
from hookspecs.testing import FakeTemplate, Reply, call_hook, load_plugin, read_reply
from hookspecs.testing.suites import ChatFormatSuite

# Put your model's chat template here.
TEMPLATE = """
{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning %}<plan>{{ message.reasoning }}</plan>{% endif %}{{ message.content }}
{%- if message.tool_calls %}<calls>
{% for call in message.tool_calls %}<invoke name="{{ call.function.name }}">
{% for key, value in call.function.arguments.items() %}
<arg name="{{ key }}">{{ value if value is string else value | tojson }}</arg>
{% endfor %}</invoke>
{% endfor %}</calls>
{%- endif %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


class TestConformance(ChatFormatSuite):
    plugin = "my_plugin"

    @pytest.fixture(scope="class")
    @classmethod
    def template(cls) -> FakeTemplate:
        return FakeTemplate(TEMPLATE)


def test_a_value_gets_its_schema_s_type() -> None:
    plugin, template = load_plugin("my_plugin"), FakeTemplate(TEMPLATE)
    format = call_hook(plugin, "host_chat_format", config=Config(), template=template)
    tool = Tool("wait", {"properties": {"seconds": {"type": "integer"}}})
    text = '<plan>Hm.</plan><calls><invoke name="wait"><arg name="seconds">5</arg></invoke></calls>'
    reply = read_reply(format.reply(ReplySpec(tools=[tool])), text)
    assert reply == Reply(reasoning="Hm.", calls=(ToolCall("wait", {"seconds": 5}),))
