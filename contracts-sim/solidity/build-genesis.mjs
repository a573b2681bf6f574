// Compiles the contracts in this folder and writes their runtime code to ../genesis.json.
// With --check it writes nothing, and fails if that file is not what the sources give.
//
// The file is committed so that running the devnet needs neither Node nor a Solidity compiler.

import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import process from "node:process";

import solc from "solc";

const GENESIS_PATH = join(import.meta.dirname, "..", "genesis.json");

// Stock clients hard-code all of these but the token's.
const ADDRESSES = {
  BatchSettlement: "0x4020074e9dF2ce1deE5A9C1b5c3f541D02a10003",
  Erc3009Collector: "0x4020806089470a89826cB9fB1f4059150b550004",
  Multicall3: "0xcA11bde05977b3631167028862bE2a173976CA11",
  TestUsdc: "0xf580c99f28035690ed5c5091f4b89c2968f684b4",
};

// The address of the key keccak256("gpumart devnet admin"), which TestUsdc.sol names too.
const ADMIN = "0x765fD6723ef5BE5cb794bd2DD84470BC26D401B7";
// A billion ETH: more than a faucet can give away, and well inside 128 bits.
const ADMIN_BALANCE_WEI = 10n ** 27n;

const CHAIN_CONFIG = {
  chainId: 31337,
  homesteadBlock: 0,
  eip150Block: 0,
  eip155Block: 0,
  eip158Block: 0,
  byzantiumBlock: 0,
  constantinopleBlock: 0,
  petersburgBlock: 0,
  istanbulBlock: 0,
  muirGlacierBlock: 0,
  berlinBlock: 0,
  londonBlock: 0,
  arrowGlacierBlock: 0,
  grayGlacierBlock: 0,
  mergeNetsplitBlock: 0,
  terminalTotalDifficulty: 0,
  shanghaiTime: 0,
  cancunTime: 0,
  blobSchedule: { cancun: { target: 3, max: 6, baseFeeUpdateFraction: 3338477 } },
};
const GAS_LIMIT = 30_000_000;
const BASE_FEE_WEI = 1_000_000_000;

const COMPILER_SETTINGS = {
  evmVersion: "cancun",
  optimizer: { enabled: true, runs: 200 },
  viaIR: true,
  // Without the metadata hash, the code does not depend on comments or on paths.
  metadata: { appendCBOR: false, bytecodeHash: "none" },
};

function fail(message) {
  process.stderr.write(`error: ${message}\n`);
  process.exit(1);
}

function hex(number) {
  return `0x${number.toString(16)}`;
}

function readSource(name) {
  const path = name.startsWith("@")
    ? createRequire(import.meta.url).resolve(name)
    : join(import.meta.dirname, name);
  return readFileSync(path, "utf8");
}

function resolveImport(name) {
  try {
    return { contents: readSource(name) };
  } catch (error) {
    return { error: error.message };
  }
}

/** Returns solc's output by file and contract. A warning is as fatal as an error. */
function compile(contracts) {
  const sources = {};
  const outputSelection = {};
  for (const contract of contracts) {
    const file = `${contract}.sol`;
    sources[file] = { content: readSource(file) };
    outputSelection[file] = {
      [contract]: ["evm.deployedBytecode.object", "evm.deployedBytecode.immutableReferences"],
    };
  }
  const input = { language: "Solidity", sources, settings: { ...COMPILER_SETTINGS, outputSelection } };
  const output = JSON.parse(solc.compile(JSON.stringify(input), { import: resolveImport }));
  if (output.errors?.length) {
    const messages = output.errors.map((error) => error.formattedMessage);
    fail(`solc did not compile the contracts cleanly\n\n${messages.join("")}`);
  }
  return output.contracts;
}

function runtimeCode(compiled, contract) {
  const { object, immutableReferences } = compiled[`${contract}.sol`][contract].evm.deployedBytecode;
  if (Object.keys(immutableReferences).length > 0) {
    fail(`${contract} has an immutable, and genesis runs no constructor to set it\n  use a constant`);
  }
  return `0x${object}`;
}

function buildGenesis() {
  const compiled = compile(Object.keys(ADDRESSES));
  const alloc = { [ADMIN.toLowerCase()]: { balance: hex(ADMIN_BALANCE_WEI) } };
  for (const [contract, address] of Object.entries(ADDRESSES)) {
    // A deployed contract starts at nonce 1 (EIP-161).
    alloc[address.toLowerCase()] = { balance: hex(0), nonce: hex(1), code: runtimeCode(compiled, contract) };
  }
  const genesis = {
    config: CHAIN_CONFIG,
    difficulty: hex(0),
    gasLimit: hex(GAS_LIMIT),
    baseFeePerGas: hex(BASE_FEE_WEI),
    alloc,
  };
  return `${JSON.stringify(genesis, null, 2)}\n`;
}

const args = process.argv.slice(2);
if (args.length === 0) {
  writeFileSync(GENESIS_PATH, buildGenesis());
} else if (args.length > 1 || args[0] !== "--check") {
  fail(`unknown arguments: ${args.join(" ")}\n  usage: node build-genesis.mjs [--check]`);
} else if (!existsSync(GENESIS_PATH) || readFileSync(GENESIS_PATH, "utf8") !== buildGenesis()) {
  fail(
    "contracts-sim/genesis.json is not what the Solidity sources compile to\n" +
      "  run `npm run build` in contracts-sim/solidity and commit the result",
  );
}
