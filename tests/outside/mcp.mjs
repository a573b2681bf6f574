// Drives `gpumart mcp` with the official MCP client, and prints what is left of its budget.
// Each lease must cost 0.01. Usage: node mcp.mjs GPUMART_BINARY PROGRAMS_DIR
import assert from "node:assert/strict";
import { resolve } from "node:path";
import { argv, stdout } from "node:process";
import { setTimeout as sleep } from "node:timers/promises";
import { call, client, refused, withServer } from "./mcp_client.mjs";

const flags = ["--budget", "0.05"];
const signal = AbortSignal.timeout(120_000); // For the whole run.
const job = (name, budget) => ({ program_path: resolve(argv[3], name), budget });
const assertOverBudget = (args) => refused("run_job", args, /a budget of .* is over/);

async function watchUntil(lease, wait_seconds, isDone) {
  for (;;) {
    const seen = await call("watch_lease", { lease, wait_seconds });
    if (isDone(seen)) return seen;
    assert.ok(!seen.receipt, `the lease ended early: ${JSON.stringify(seen)}`);
    await sleep(50, undefined, { signal });
  }
}

await withServer(flags, async () => {
  const { tools } = await client.listTools();
  const { properties, required } = tools.find((tool) => tool.name === "run_job").inputSchema;
  assert.ok(["image", "gpu", "workdir", "each"].every((name) => name in properties));
  assert.deepEqual(required, ["budget"]);

  // With no folder, it learns nothing of a file that is no program.
  await refused("run_job", job("../../README.md", "0.01"), /README.md is no WASI program$/);
  await refused("read_file", { path: resolve(argv[3], "cat.wat") }, /outside this agent's folders/);

  const found = await call("search_offers", {});
  assert.ok(found.offers.length > 0, "no offers");
  assert.equal(found.budget_left, "0.05");

  const cat = await call("run_job", { ...job("cat.wat", "0.02"), stdin: "hi\n" });
  const done = await watchUntil(cat.lease, 30, (seen) => seen.receipt);
  assert.equal(done.stdout, "hi\n");
  assert.equal(done.receipt.exit_code, 0);
  assert.equal(done.receipt.charged, "0.01");
  assert.equal(done.budget_left, "0.04");

  await assertOverBudget(job("cat.wat", "1"));

  // A job's budget counts in full until its lease is settled.
  const spin = await call("run_job", job("spin.wat", "0.03"));
  assert.equal(spin.budget_left, "0.01");
  await watchUntil(spin.lease, 0, (seen) => seen.stdout.includes("spinning"));
  await assertOverBudget(job("cat.wat", "0.02"));
  const ended = await call("end_lease", { lease: spin.lease });
  assert.equal(ended.receipt.end_reason, "stopped");
  assert.equal(ended.budget_left, "0.03");
});

// A restart does not refill the budget.
await withServer(flags, async () => {
  await assertOverBudget(job("cat.wat", "0.04"));
  const { budget_left } = await call("search_offers", {});
  assert.equal(budget_left, "0.03");
  stdout.write(JSON.stringify({ budget_left }));
});
