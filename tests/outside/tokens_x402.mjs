// Does what tokens_x402.py does, with the stock clients for Node.js.
// Usage: node tokens_x402.mjs GATEWAY_URL TOKEN_ADDRESS PRIVATE_KEY MODEL CALLS
import assert from "node:assert/strict";
import { argv, stdout } from "node:process";
import { BatchSettlementEvmScheme } from "@x402/evm/batch-settlement/client";
import { wrapFetchWithPayment, x402Client } from "@x402/fetch";
import OpenAI from "openai";
import { privateKeyToAccount } from "viem/accounts";

const [gateway, asset, key, model, calls] = argv.slice(2);
const payer = new x402Client()
  .register("eip155:*", new BatchSettlementEvmScheme(privateKeyToAccount(key)))
  .setSpendControls({ allowedAssets: [{ network: "eip155:*", asset }] });

// Each offer's base URL names a fresh tab, which the first call opens.
const offers = await fetch(`${gateway}/v1/token-offers?model=${encodeURIComponent(model)}`);
const [{ provider, base_url: baseURL }] = (await offers.json()).items;
const client = new OpenAI({ baseURL, apiKey: "unused", fetch: wrapFetchWithPayment(fetch, payer) });

const sums = { calls: 0, input_tokens: 0, cached_tokens: 0, output_tokens: 0 };
async function call(number) {
  const messages = [{ role: "user", content: `Tell me about the number ${number}.` }];
  const stream = number % 2 === 1;
  const answer = await client.chat.completions.create({ model, messages, max_tokens: 4, temperature: 0, stream });
  const parts = [];
  for await (const part of stream ? answer : [answer]) parts.push(part);
  const choices = parts.flatMap((it) => it.choices);
  assert(choices.some((it) => (it.delta ?? it.message).content), JSON.stringify(parts));
  assert(choices.some((it) => it.finish_reason), JSON.stringify(parts));
  const { usage } = parts.at(-1);
  sums.calls += 1;
  sums.input_tokens += usage.prompt_tokens;
  sums.cached_tokens += usage.prompt_tokens_details.cached_tokens;
  sums.output_tokens += usage.completion_tokens;
}

let begun = 0;
async function work() {
  while (begun < Number(calls)) await call(begun++);
}
await Promise.all(Array.from({ length: 16 }, work));

// This has the rest of the deposit refunded now, and not only once the tab has been idle.
const closed = await fetch(baseURL.replace(/\/v1$/, ""), { method: "DELETE" });
if (!closed.ok) throw new Error(`the tab was not closed: ${closed.status} ${await closed.text()}`);
stdout.write(JSON.stringify({ provider, ...sums, charged: (await closed.json()).charged }));
