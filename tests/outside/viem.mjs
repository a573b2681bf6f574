// Uses a devnet through viem, and prints what it saw. Usage: node viem.mjs RPC TOKEN
import { argv, stdout } from "node:process";
import * as viem from "viem";
import { privateKeyToAccount } from "viem/accounts";
import { foundry } from "viem/chains";

const [rpc, address] = argv.slice(2);
const abi = [...viem.erc20Abi, viem.parseAbiItem("function mint(address to, uint256 amount)")];
const account = privateKeyToAccount(viem.keccak256(viem.toHex("gpumart devnet admin")));
const transport = viem.http(rpc, { batch: true });
const client = viem
  .createWalletClient({ account, chain: foundry, transport, pollingInterval: 50 })
  .extend(viem.publicActions);
const call = (functionName, ...args) => ({ address, abi, functionName, args });

const hash = await client.writeContract(call("mint", account.address, 42n));
const { blockNumber } = await client.waitForTransactionReceipt({ hash });
const block = await client.getBlock({ blockNumber, includeTransactions: true });
const [balance] = await client.multicall({
  contracts: [call("balanceOf", account.address)],
  multicallAddress: "0xcA11bde05977b3631167028862bE2a173976CA11",
  allowFailure: false,
});
const events = await client.getContractEvents({ address, abi, eventName: "Transfer", fromBlock: 0n });
const reverted = await client.simulateContract(call("transfer", address, 43n)).then(
  () => false,
  (error) => error.cause instanceof viem.ContractFunctionRevertedError,
);

stdout.write(
  JSON.stringify({
    balance: Number(balance),
    logged: events.map((event) => Number(event.args.value)),
    in_block: block.transactions[0].hash === hash,
    reverted,
  }),
);
