"""The formats of released models, under the names that vLLM's flags have for them."""

from dataclasses import replace

from hookspecs.formats import CallFormat, Literals, Reasoning, Tags

PARAMETERS = Tags("<parameter=$key>\n$value\n</parameter>\n")
FUNCTION = "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>"
TAGGED_JSON = CallFormat("<tool_call>$json</tool_call>")

HERMES = CallFormat(
    '<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>',
    separator="\n",
    slips=[TAGGED_JSON, CallFormat(FUNCTION, PARAMETERS)],
)
QWEN_XML = CallFormat(
    FUNCTION,
    PARAMETERS,
    separator="\n",
    other_heads=["<function=$name>\n"],
    slips=[TAGGED_JSON],
    fallback=HERMES,
)
LLAMA_3 = CallFormat(
    '{"name": "$name", "parameters": $arguments}',
    separator="; ",
    parallel=False,
    other_heads=['<|python_tag|>{"name": "$name", "parameters": '],
    slips=[
        CallFormat("<|python_tag|>$json", separator="; "),
        CallFormat('{"name": "$name", "arguments": $arguments}', separator="; "),
        CallFormat(
            '{"type": "function", "name": "$name", "parameters": $arguments}', separator="; "
        ),
    ],
)
GEMMA_4 = CallFormat(
    "<|tool_call>call:$name{$arguments}<tool_call|>",
    Literals(assign=":", separator=",", quote='<|"|>', nested=True, sort_keys=True),
)
GLM_4_5 = CallFormat(
    "<tool_call>$name\n$arguments</tool_call>",
    Tags("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
    separator="\n",
)
GLM_4_7 = CallFormat(
    "<tool_call>$name$arguments</tool_call>",
    Tags("<arg_key>$key</arg_key><arg_value>$value</arg_value>"),
)
MISTRAL_PLAIN = CallFormat("[TOOL_CALLS]$name[ARGS]$arguments")
MISTRAL_WITH_ID = CallFormat("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments")
MISTRAL_LIST = CallFormat(
    '{"name": "$name", "arguments": $arguments}', separator=", ", start="[TOOL_CALLS][", end="]"
)
MISTRAL_SLIPS = MISTRAL_PLAIN, MISTRAL_WITH_ID, CallFormat("[TOOL_CALLS]$json")
MISTRAL = [
    replace(one, slips=MISTRAL_SLIPS) for one in (MISTRAL_PLAIN, MISTRAL_WITH_ID, MISTRAL_LIST)
]
HARMONY = CallFormat(
    " to=functions.$name<|channel|>commentary json<|message|>$arguments",
    parallel=False,  # The reply ends at <|call|>, which is a stop token.
    other_heads=["<|channel|>commentary to=functions.$name <|constrain|>json<|message|>"],
    slips=[
        CallFormat(f"{head}{kind}<|message|>$arguments")
        for channel in ("commentary", "analysis")
        for head in (
            f"<|channel|>{channel} to=functions.$name",
            f" to=functions.$name<|channel|>{channel}",
        )
        for kind in (" $id", " <|constrain|>$id")
    ],
)
DEEPSEEK_V3_1 = CallFormat(
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    start="<｜tool▁calls▁begin｜>",
    end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    separator="\n",
)
PYTHONIC = CallFormat("$name($arguments)", Literals(), separator=", ", start="[", end="]")
LFM_2 = replace(PYTHONIC, start="<|tool_call_start|>[", end="]<|tool_call_end|>")
LFM_2_5 = replace(LFM_2, arguments=Literals(quote="'"))

CALLS = {
    # Where a name has several formats, the template chooses. Else the first applies.
    "hermes": [HERMES],
    "qwen3_xml": [QWEN_XML],
    "qwen3_coder": [QWEN_XML],
    "gemma4": [GEMMA_4],
    "glm45": [GLM_4_5, GLM_4_7],
    "glm47": [GLM_4_7],
    "mistral": MISTRAL,
    "openai": [HARMONY],
    "deepseek_v3": [DEEPSEEK_V3],
    "deepseek_v31": [DEEPSEEK_V3_1],
    "lfm2": [LFM_2, LFM_2_5],
    "llama3_json": [LLAMA_3],
    "pythonic": [PYTHONIC],
}
TOOL_LISTS = {"<|tool_list_start|>": LFM_2}
"""For templates that list tools and never write a call: the format, by a marker of the list."""

THINK = Reasoning("<think>", "</think>", gap="\n\n")
CHANNELS = Reasoning(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    gap="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    ignored=["<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"],
    efforts=["low", "medium", "high"],
)

REASONING = {
    "openai_gptoss": CHANNELS,
    **dict.fromkeys(["qwen3", "deepseek_r1", "deepseek_v3", "glm45", "nemotron_v3"], THINK),
    "gemma4": Reasoning("<|channel>thought", "<channel|>"),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
    "none": None,
}
