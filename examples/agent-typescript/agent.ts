// Runs a WASI program on the best offer, and pays for it with the stock x402 client.
// It needs USDC, but no ETH and no RPC address.
//
// Usage: AGENT_KEY=0x… npx tsx agent.ts NODE_URL PROGRAM [ARGS…]
// On a devnet, also set AGENT_TOKEN to the token's address: the client knows only real USDC.
import { readFile } from "node:fs/promises";
import { argv, env, stderr, stdout } from "node:process";
import { BatchSettlementEvmScheme } from "@x402/evm/batch-settlement/client";
import { wrapFetchWithPayment, x402Client } from "@x402/fetch";
import { isHex } from "viem";
import { privateKeyToAccount } from "viem/accounts";

type Offer = { id: string; lease_url: string };
type Status = { state: string; seconds: number; paid_seconds: number; receipt?: object | null };

const seconds = 30; // What each payment buys.
const [node, program, ...args] = argv.slice(2);
if (!node || !program || !isHex(env.AGENT_KEY)) {
  throw new Error("usage: AGENT_KEY=0x… agent NODE_URL PROGRAM [ARGS…]");
}

const client = new x402Client();
client.register("eip155:*", new BatchSettlementEvmScheme(privateKeyToAccount(env.AGENT_KEY)));
if (env.AGENT_TOKEN) {
  client.setSpendControls({ allowedAssets: [{ network: "eip155:*", asset: env.AGENT_TOKEN }] });
}
const pay = wrapFetchWithPayment(fetch, client); // Answers each 402 with a payment.
const headers = new Headers({ "Content-Type": "application/json" });
const post = (url: string, body: object) => pay(url, { method: "POST", headers, body: JSON.stringify(body) });

async function ok(answer: Response): Promise<Response> {
  if (!answer.ok) throw new Error(`HTTP ${answer.status}: ${await answer.text()}`);
  return answer;
}
const json = async <T>(answer: Response) => (await (await ok(answer)).json()) as T;

/** Starts the job on the first offer that is still free, and returns the lease's address. */
async function create(offers: Offer[], job: object): Promise<string> {
  for (const offer of offers) {
    const answer = await post(offer.lease_url, { offer: offer.id, seconds, job });
    if (answer.status === 409) continue;
    const { id, token } = await json<{ id: string; token: string }>(answer);
    headers.set("Authorization", `Bearer ${token}`);
    return `${offer.lease_url}/${id}`;
  }
  throw new Error("no offer is free");
}

const { items } = await json<{ items: Offer[] }>(await post(`${node}/v1/quotes`, { seconds }));
const lease = await create(items, { wasm: { base64: await readFile(program, "base64") }, args });

// Stay paid ahead of the meter until there is a receipt. What is not used is refunded.
let status: Status;
do {
  status = await json<Status>(await fetch(`${lease}?wait=5`, { headers }));
  if (status.state !== "ended" && status.paid_seconds - status.seconds < 20) {
    const answer = await post(`${lease}/extend`, { seconds });
    if (answer.status !== 409) await ok(answer); // A 409: the job has just ended.
  }
} while (!status.receipt);

const log = await ok(await fetch(`${lease}/logs`, { headers }));
stderr.write(Buffer.from(await log.arrayBuffer()));
stdout.write(`${JSON.stringify(status.receipt, null, 2)}\n`);
