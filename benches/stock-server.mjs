// The stock x402 resource server, as a baseline. It sells `POST /paid` for 1000 millionths of a
// devnet's token, by batch-settlement, and prints its address. Usage: node stock-server.mjs RPC TOKEN DIR
//
// It is given its best case: bare node:http, a facilitator in the same process, and no claims. It
// checks a voucher without the chain, unless the channel's `payerAuthorizer` is zero. Its file
// storage renames a file into place, and never calls fsync.
import { once } from "node:events";
import { createServer } from "node:http";
import { argv, stderr, stdout } from "node:process";
import { x402Facilitator } from "@x402/core/facilitator";
import { x402HTTPResourceServer, x402ResourceServer } from "@x402/core/server";
import { toFacilitatorEvmSigner } from "@x402/evm";
import { BatchSettlementEvmScheme as FacilitatorScheme } from "@x402/evm/batch-settlement/facilitator";
import { BatchSettlementEvmScheme as ServerScheme } from "@x402/evm/batch-settlement/server";
import { FileChannelStorage } from "@x402/evm/batch-settlement/server/file-storage";
import * as viem from "viem";
import { generatePrivateKey, privateKeyToAccount } from "viem/accounts";
import { foundry } from "viem/chains";

const [rpc, asset, directory] = argv.slice(2);
const network = `eip155:${foundry.id}`;
const admin = privateKeyToAccount(viem.keccak256(viem.toHex("gpumart devnet admin")));
const receiver = privateKeyToAccount(generatePrivateKey());

const wallet = viem
  .createWalletClient({ account: admin, chain: foundry, transport: viem.http(rpc), pollingInterval: 50 })
  .extend(viem.publicActions);
// Deposits that come at once are sent in turn, so that their nonces do not collide.
let sent = Promise.resolve();
const writeContract = (call) => (sent = sent.catch(() => {}).then(() => wallet.writeContract(call)));
const signer = toFacilitatorEvmSigner({ ...wallet, address: admin.address, writeContract });
const facilitator = new x402Facilitator().register(network, new FacilitatorScheme(signer));

const scheme = new ServerScheme(receiver.address, {
  storage: new FileChannelStorage({ directory }),
  receiverAuthorizerSigner: receiver,
  withdrawDelay: 86_400,
  onchainStateTtlMs: 3_600_000, // So that no run reads a channel from the chain again.
});
const price = { amount: "1000", asset, extra: { name: "USDC", version: "2" } };
const accepts = { scheme: "batch-settlement", network, payTo: receiver.address, price, maxTimeoutSeconds: 120 };
// Without a facilitator of its own, the server would call a public one.
const resources = new x402ResourceServer(facilitator).register(network, scheme);
const x402 = new x402HTTPResourceServer(resources, { "POST /paid": { accepts } });
await x402.initialize();

/** Verifies a request's payment, then settles it, as the stock middleware does around a handler. */
async function answer({ method, url: path, headers }) {
  const adapter = {
    getHeader: (name) => headers[name.toLowerCase()],
    getMethod: () => method,
    getPath: () => path,
    getUrl: () => `http://${headers.host}${path}`,
    getAcceptHeader: () => headers.accept ?? "",
    getUserAgent: () => headers["user-agent"] ?? "",
  };
  const request = { adapter, method, path };
  const checked = await x402.processHTTPRequest(request);
  if (checked.type === "no-payment-required") return { status: 404 };
  if (checked.type === "payment-error") return checked.response;

  const { paymentPayload, paymentRequirements, declaredExtensions } = checked;
  const settled = await x402.processSettlement(paymentPayload, paymentRequirements, declaredExtensions, { request });
  return settled.success ? { status: 200, headers: settled.headers } : settled.response;
}

const server = createServer(async (request, response) => {
  const { status, headers, body } = await answer(request).catch((error) => {
    stderr.write(`${error.stack}\n`);
    return { status: 500 };
  });
  response.statusCode = status;
  response.setHeader("Content-Type", "application/json");
  for (const [name, value] of Object.entries(headers ?? {})) response.setHeader(name, value);
  response.end(JSON.stringify(body ?? {}));
});
await once(server.listen(0, "127.0.0.1"), "listening");
stdout.write(`${JSON.stringify({ url: `http://127.0.0.1:${server.address().port}/paid` })}\n`);
