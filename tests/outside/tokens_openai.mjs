// Does what tokens_openai.py does, with OpenAI's client for Node.js.
// Usage: node tokens_openai.mjs BASE_URL API_KEY MODEL CALLS [extras|embeddings]
import assert from "node:assert/strict";
import { argv, stdout } from "node:process";
import OpenAI, { BadRequestError, NotFoundError } from "openai";

const PROMPTS = [
  "Tell me a story.",
  "Erzähl mir von Köln und seinen Straßen.",
  "请用中文介绍一下北京。",
  "اكتب جملة عن البحر.",
  "What do 🦀🚀 and 👩‍👩‍👧 mean?",
  "def fib(n):\n\tif n < 2:\n\t\treturn",
];
// llama.cpp embeds no text that is longer than its batch, which may have only 16 tokens.
const TEXTS = ["Good morning.", "Schöne Grüße", "北京", "البحر", "🦀🚀", "def fib(n):"];
const CITY = { type: "string", enum: ["Oslo", "Paris", "Rome"] };
const WEATHER = {
  name: "weather",
  description: "The weather in a city",
  parameters: { type: "object", properties: { city: CITY }, required: ["city"] },
};

const [baseURL, apiKey, model, calls, mode] = argv.slice(2);
const client = new OpenAI({ baseURL, apiKey, maxRetries: 0 });
const chat = client.chat.completions;
const sums = { calls: 0, input_tokens: 0, cached_tokens: 0, output_tokens: 0, sellers: {} };
const user = (content) => ({ role: "user", content });

// Notes a call's seller and usage, and returns its answer, or the events of its stream.
async function call(route, body) {
  const { data, response } = await route.create({ model, ...body }).withResponse();
  const parts = [];
  for await (const part of body.stream ? data : [data]) parts.push(part);
  const { usage } = parts.at(-1);
  const { prompt_tokens: input, completion_tokens: output = 0 } = usage;
  const cached = usage.prompt_tokens_details?.cached_tokens ?? 0;
  const most = (body.max_tokens ?? 0) * (body.n ?? 1);
  assert(input > 0 && cached <= input && output <= most, JSON.stringify(usage));
  assert.equal(usage.total_tokens, input + output);
  const seller = response.headers.get("gpumart-provider");
  assert(seller, "the answer names no seller");
  sums.calls += 1;
  sums.input_tokens += input;
  sums.cached_tokens += cached;
  sums.output_tokens += output;
  sums.sellers[seller] = (sums.sellers[seller] ?? 0) + 1;
  return parts;
}

async function generate(number) {
  // There are five kinds of call and six prompts, so each kind gets each prompt.
  const [prompt, kind] = [PROMPTS[number % PROMPTS.length], number % 5];
  const body = { max_tokens: 4, temperature: 0, stream: [1, 2, 4].includes(kind) };
  if (kind === 2) body.stream_options = { include_usage: true };
  const parts = await (kind < 3
    ? call(chat, { messages: [user(prompt)], ...body })
    : call(client.completions, { prompt, ...body }));
  const choices = parts.flatMap((it) => it.choices);
  assert.match(choices.map((it) => it.finish_reason).join(""), /^(stop|length)$/);
  // Only a stream that asks for it may have an event without choices, and that is its last.
  const bare = parts.filter((it) => it.choices.length === 0);
  assert.deepEqual(bare, kind === 2 ? parts.slice(-1) : []);
  assert(kind >= 3 || choices.some((it) => (it.delta ?? it.message).content), JSON.stringify(parts));
}

async function embed(number) {
  const input = number % 2 ? TEXTS : TEXTS[(number / 2) % TEXTS.length];
  const [{ data }] = await call(client.embeddings, { input });
  const indices = data.map((it) => it.index);
  assert.deepEqual(indices, [...[input].flat().keys()]);
  assert(data.every((it) => Math.abs(Math.hypot(...it.embedding) - 1) < 0.01));
}

const toolTurn = (city, toolCall) => [
  user(`What is the weather in ${city}?`),
  { role: "assistant", content: null, tool_calls: [toolCall] },
  { role: "tool", tool_call_id: toolCall.id, content: "sunny" },
];

async function useTools() {
  // So small a model calls a tool only after examples.
  const examples = ["Rome", "Oslo"].flatMap((city) => [
    ...toolTurn(city, { id: city, type: "function", function: { name: "weather", arguments: `{"city": "${city}"}` } }),
    { role: "assistant", content: "It is sunny." },
  ]);
  const body = { tools: [{ type: "function", function: WEATHER }], temperature: 0 };
  const question = user("What is the weather in Paris?");
  const asked = { messages: [...examples, question], tool_choice: "required", max_tokens: 48, ...body };

  const [whole] = await call(chat, asked);
  const streamed = await call(chat, { ...asked, stream: true });
  for (const parts of [[whole], streamed]) {
    const choices = parts.flatMap((it) => it.choices);
    const pieces = choices.flatMap((it) => (it.delta ?? it.message).tool_calls ?? []);
    assert.equal(choices.map((it) => it.finish_reason).join(""), "tool_calls");
    assert.equal(pieces.map((it) => it.function.name).join(""), "weather");
    assert.deepEqual(JSON.parse(pieces.map((it) => it.function.arguments).join("")), { city: "Paris" });
  }

  const messages = [...examples, ...toolTurn("Paris", whole.choices[0].message.tool_calls[0])];
  const [answer] = await call(chat, { messages, max_tokens: 8, ...body });
  assert(answer.choices[0].message.content, JSON.stringify(answer));
}

function refusal(kind, code, name, prompt) {
  const answer = chat.create({ model: name, messages: [user(prompt)], max_tokens: 4 });
  return assert.rejects(answer, (error) => error instanceof kind && error.code === code);
}

let begun = 0;
async function work() {
  while (begun < Number(calls)) await (mode === "embeddings" ? embed : generate)(begun++);
}
await Promise.all(Array.from({ length: 16 }, work));
if (mode === "extras") {
  await useTools();
  const [{ choices }] = await call(chat, { messages: [user(PROMPTS[0])], max_tokens: 4, n: 2 });
  assert.deepEqual(choices.map((it) => it.index).sort(), [0, 1]);
  assert((await client.models.list()).data.some((it) => it.id === model));
  await refusal(BadRequestError, "context_length_exceeded", model, "word ".repeat(20_000));
  await refusal(NotFoundError, "model_not_found", "no-such-model", PROMPTS[0]);
}
stdout.write(JSON.stringify(sums));
