"""A streamed tool round trip with each SDK, connected as docs/clients.md says.

It runs in the clients' own environment: `python sdks.py NAME URL QUESTION` prints the cities for
which the tool ran, and the streamed text of the last reply.
"""

import asyncio
import json
import sys

NAME, URL, QUESTION = sys.argv[1:]
MODEL, KEY = "m", "key"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
cities = []


def weather(city: str) -> str:
    """The weather in a city."""
    cities.append(city)
    return "sunny"


async def anthropic_sdk():
    import anthropic

    client = anthropic.Anthropic(base_url=URL, api_key=KEY)
    asked = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 1000}
    tools = [anthropic.beta_tool(weather)]
    runner = client.beta.messages.tool_runner(model=MODEL, tools=tools, stream=True, **asked)
    return ["".join(stream.text_stream) for stream in runner][-1]


async def openai_sdk():
    import openai

    client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY)
    asked = {"model": MODEL, "tools": [{"type": "function", "name": "weather", "parameters": CITY}]}
    with client.responses.stream(input=QUESTION, **asked) as stream:
        first = stream.get_final_response()
    call = first.output[-1]
    output = weather(**json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    with client.responses.stream(input=[result], previous_response_id=first.id, **asked) as stream:
        return "".join(e.delta for e in stream if e.type == "response.output_text.delta")


async def agents_sdk(api):
    import agents
    import openai

    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY))
    agents.set_default_openai_api(api)
    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="Helper", model=MODEL, tools=[agents.function_tool(weather)])
    run = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in run.stream_events():
        pass
    return run.final_output


def _litellm(provider, messages, **fields):
    import litellm

    base = URL if provider == "anthropic" else f"{URL}/v1"
    return litellm.completion(f"{provider}/{MODEL}", messages, api_base=base, api_key=KEY, **fields)


async def litellm_sdk(provider):
    import litellm

    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    for _ in range(2):
        chunks = list(_litellm(provider, messages, tools=tools, stream=True))
        messages.append(reply := litellm.stream_chunk_builder(chunks).choices[0].message)
        for call in reply.tool_calls or ():
            output = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
    return reply.content


async def litellm_overflow(provider):
    try:
        _litellm(provider, [{"role": "user", "content": "word " * 100_000}])
    except Exception as error:
        return type(error).__name__


async def langchain_sdk(api):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    if api == "messages":
        model = ChatAnthropic(model=MODEL, base_url=URL, api_key=KEY)
    else:
        responses = api == "responses"
        model = ChatOpenAI(
            model=MODEL, base_url=f"{URL}/v1", api_key=KEY, use_responses_api=responses
        )
    messages, function = [("user", QUESTION)], tool(weather)
    for _ in range(2):
        first, *rest = model.bind_tools([function]).stream(messages)
        reply = sum(rest, first)
        messages += [reply, *map(function.invoke, reply.tool_calls)]
    return reply.text


async def pydantic_ai_sdk(api):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=URL, api_key=KEY))
    else:
        kind = OpenAIResponsesModel if api == "responses" else OpenAIChatModel
        model = kind(MODEL, provider=OpenAIProvider(base_url=f"{URL}/v1", api_key=KEY))
    async with Agent(model, tools=[weather]).run_stream(QUESTION) as run:
        return "".join([text async for text in run.stream_text(delta=True)])


function, *arguments = NAME.split()
answer = asyncio.run(globals()[function](*arguments))
print(json.dumps([cities, answer]))
