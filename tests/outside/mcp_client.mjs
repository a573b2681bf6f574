// The official MCP client, on a `gpumart mcp` of its own.
import assert from "node:assert/strict";
import { argv, env } from "node:process";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

export let client;

/** Runs `steps` against a new server. The executable is the script's first argument. */
export async function withServer(flags, steps) {
  client = new Client({ name: "gpumart-tests", version: "1" });
  await client.connect(new StdioClientTransport({ command: argv[2], args: ["mcp", ...flags], env }));
  try {
    return await steps();
  } finally {
    await client.close();
  }
}

/** Calls a tool, and returns its answer, which has `error` exactly if it is one. */
export async function attempt(name, args) {
  const result = await client.callTool({ name, arguments: args }, undefined, { timeout: 200_000 });
  const [{ text }] = result.content;
  assert.doesNotMatch(text, /[A-Za-z0-9+/]{100}/, `${name} has encoded bytes`);
  const answer = result.structuredContent ?? { error: text };
  assert.equal(Boolean(result.isError), "error" in answer, text);
  return answer;
}

export async function call(name, args) {
  const answer = await attempt(name, args);
  assert.ok(!answer.error, `${name}: ${JSON.stringify(answer)}`);
  return answer;
}

export async function refused(name, args, cause) {
  const answer = await attempt(name, args);
  assert.match(answer.error ?? "no error", cause, `${name} ${JSON.stringify([args, answer])}`);
  return answer;
}

/** Watches a job until it has ended. */
export async function outcome({ job }) {
  for (;;) {
    const seen = await attempt("watch_lease", { lease: job, wait_seconds: 50 });
    if (seen.error || ["succeeded", "cancelled"].includes(seen.state)) return seen;
  }
}
