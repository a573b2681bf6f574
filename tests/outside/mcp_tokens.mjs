// Buys tokens through two MCP servers that share one budget, until that is spent.
// Usage: node mcp_tokens.mjs GPUMART_BINARY
import assert from "node:assert/strict";
import { attempt, call, refused, withServer } from "./mcp_client.mjs";

// Each of these costs 0.001 USDC.
const chat = { model: "m", prompt: "a secret prompt", max_tokens: 99 };
const flags = ["--budget", "0.0045", "--tokenizer", "words"];

await withServer(flags, async () => {
  assert.equal((await call("list_models", {})).offers[0].output_price, "10.00");
  const answer = await call("chat", chat);
  assert.deepEqual([answer.text, answer.usage.cost, answer.budget_left], [" word".repeat(99), 0.001, "0.0035"]);
  await refused("chat", { ...chat, model: "other" }, /nobody sells/);
});

await withServer(flags, async () => {
  const answers = await Promise.all(Array.from({ length: 6 }, () => attempt("chat", chat)));
  assert.equal(answers.filter((answer) => answer.text).length, 3);
  await refused("chat", chat, /budget/);
  await refused("run_job", { image: "any", budget: "0.001" }, /is over the 0.0005 that is left/);
});
