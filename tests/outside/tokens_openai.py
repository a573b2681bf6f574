"""Makes short calls with OpenAI's client, 16 at a time, and prints the sum of their usage.

Usage: python tokens_openai.py BASE_URL API_KEY MODEL CALLS [extras|embeddings]

`extras` adds tool calls, which need the template tools.jinja, two answers to one call, and errors.
`embeddings` makes only embeddings.
"""

import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from openai import BadRequestError, NotFoundError, OpenAI

PROMPTS = [
    "Tell me a story.",
    "Erzähl mir von Köln und seinen Straßen.",
    "请用中文介绍一下北京。",
    "اكتب جملة عن البحر.",
    "What do 🦀🚀 and 👩‍👩‍👧 mean?",
    "def fib(n):\n\tif n < 2:\n\t\treturn",
]
# llama.cpp embeds no text that is longer than its batch, which may have only 16 tokens.
TEXTS = ["Good morning.", "Schöne Grüße", "北京", "البحر", "🦀🚀", "def fib(n):"]
CITY = {"type": "string", "enum": ["Oslo", "Paris", "Rome"]}
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": CITY},
        "required": ["city"],
    },
}

base_url, api_key, model, calls, *mode = sys.argv[1:]
client = OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
chat, completions, embeddings = (
    client.chat.completions,
    client.completions,
    client.embeddings,
)
bills = []


def call(route, **body):
    """Notes a call's seller and usage, and returns its answer, or the events of its stream."""
    response = route.with_raw_response.create(model=model, **body)
    parts = list(response.parse()) if body.get("stream") else [response.parse()]
    usage = parts[-1].usage.to_dict()
    tokens = Counter(
        input_tokens=usage["prompt_tokens"],
        cached_tokens=usage.get("prompt_tokens_details", {}).get("cached_tokens", 0),
        output_tokens=usage.get("completion_tokens", 0),
    )
    most = body.get("max_tokens", 0) * body.get("n", 1)
    assert tokens["cached_tokens"] <= tokens["input_tokens"] > 0, usage
    assert tokens["output_tokens"] <= most, usage
    assert usage["total_tokens"] == tokens["input_tokens"] + tokens["output_tokens"], (
        usage
    )
    bills.append((response.headers["gpumart-provider"], tokens))
    return parts


def user(content):
    return {"role": "user", "content": content}


def generate(number):
    # There are five kinds of call and six prompts, so each kind gets each prompt.
    prompt, kind = PROMPTS[number % len(PROMPTS)], number % 5
    body = {"max_tokens": 4, "temperature": 0, "stream": kind in (1, 2, 4)}
    if kind == 2:
        body["stream_options"] = {"include_usage": True}
    if kind < 3:
        parts = call(chat, messages=[user(prompt)], **body)
    else:
        parts = call(completions, prompt=prompt, **body)
    choices = [choice for part in parts for choice in part.choices]
    assert [it.finish_reason for it in choices if it.finish_reason] in (
        ["stop"],
        ["length"],
    ), parts
    # Only a stream that asks for it may have an event without choices, and that is its last.
    assert [it for it in parts if not it.choices] == (
        parts[-1:] if kind == 2 else []
    ), parts
    if kind < 3:
        assert any((it.delta if kind else it.message).content for it in choices), parts


def embed(number):
    texts = TEXTS if number % 2 else TEXTS[number // 2 % len(TEXTS)]
    [answer] = call(embeddings, input=texts)
    assert [it.index for it in answer.data] == list(
        range(len(TEXTS) if number % 2 else 1)
    )
    assert all(abs(sum(x * x for x in it.embedding) - 1) < 0.01 for it in answer.data)


def tool_turn(city, tool_call):
    return [
        user(f"What is the weather in {city}?"),
        {"role": "assistant", "content": None, "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": tool_call["id"], "content": "sunny"},
    ]


def use_tools():
    # So small a model calls a tool only after examples.
    examples = []
    for city in ("Rome", "Oslo"):
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        examples += tool_turn(
            city, {"id": city, "type": "function", "function": function}
        )
        examples.append({"role": "assistant", "content": "It is sunny."})
    body = {"tools": [{"type": "function", "function": WEATHER}], "temperature": 0}
    asked = {
        "messages": [*examples, user("What is the weather in Paris?")],
        "tool_choice": "required",
        "max_tokens": 48,
        **body,
    }

    [answer] = call(chat, **asked)
    assert answer.choices[0].finish_reason == "tool_calls", answer
    [tool_call] = answer.choices[0].message.tool_calls
    assert tool_call.function.name == "weather", answer
    assert json.loads(tool_call.function.arguments) == {"city": "Paris"}, answer

    choices = [it for part in call(chat, stream=True, **asked) for it in part.choices]
    pieces = [piece.function for it in choices for piece in it.delta.tool_calls or []]
    assert any(it.finish_reason == "tool_calls" for it in choices), choices
    assert "".join(it.name or "" for it in pieces) == "weather", pieces
    assert json.loads("".join(it.arguments or "" for it in pieces)) == {"city": "Paris"}

    messages = examples + tool_turn("Paris", tool_call.to_dict())
    [answer] = call(chat, messages=messages, max_tokens=8, **body)
    assert answer.choices[0].message.content, answer


def refusal(kind, name, prompt):
    try:
        chat.create(model=name, messages=[user(prompt)], max_tokens=4)
    except kind as error:
        return error.code
    raise AssertionError(f"no {kind.__name__} was raised")


with ThreadPoolExecutor(16) as pool:
    list(pool.map(embed if mode == ["embeddings"] else generate, range(int(calls))))
if mode == ["extras"]:
    use_tools()
    [answer] = call(chat, messages=[user(PROMPTS[0])], max_tokens=4, n=2)
    assert sorted(it.index for it in answer.choices) == [0, 1], answer
    assert model in [it.id for it in client.models.list()]
    assert (
        refusal(BadRequestError, model, "word " * 20_000) == "context_length_exceeded"
    )
    assert refusal(NotFoundError, "no-such-model", PROMPTS[0]) == "model_not_found"

sums = {name: sum(tokens[name] for _, tokens in bills) for name in bills[0][1]}
sellers = Counter(seller for seller, _ in bills)
print(json.dumps({"calls": len(bills), **sums, "sellers": sellers}))
