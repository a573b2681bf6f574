// A devnet in the current folder, for the explorer's scripts that start their own market.
// Their arguments are the gpumart executable and the folder tests/programs.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { copyFileSync, mkdirSync, symlinkSync } from "node:fs";
import { delimiter, join, resolve } from "node:path";
import { argv, env, stdout } from "node:process";
import { setTimeout as sleep } from "node:timers/promises";
import { TIMEOUT_MS, withBrowser } from "./explorer_browser.mjs";

/** A command ends by itself after this long, even if the script is killed. */
const LIFETIME_SECONDS = 600;

const [executable, programs] = argv.slice(2);
const running = new Set();
const variables = Object.fromEntries(Object.entries(env).filter(([name]) => !name.startsWith("GPUMART_")));
variables.PATH = `${resolve("bin")}${delimiter}${env.PATH}`;

/** Starts a command line through a shell, as its user would, for the member whose folder is `home`. */
export function start(home, line, more = {}) {
  const child = spawn("timeout", ["--foreground", LIFETIME_SECONDS, "sh", "-c", `exec ${line}`], {
    env: { ...variables, GPUMART_HOME: resolve(home), ...more },
    stdio: ["ignore", "pipe", "pipe"],
  });
  const command = { stdout: "", stderr: "" };
  for (const stream of ["stdout", "stderr"]) child[stream].setEncoding("utf8").on("data", (text) => (command[stream] += text));
  command.exit = new Promise((done) => child.on("close", done)).finally(() => running.delete(command));
  command.stop = () => {
    child.kill();
    return command.exit;
  };
  running.add(command);
  return command;
}

/** Runs a command line that must succeed, and returns what it printed. */
export async function run(home, line, more) {
  const command = start(home, line, more);
  assert.equal(await command.exit, 0, `${line}\n${command.stderr}`);
  return command.stdout;
}

export const json = async (home, line, more) => JSON.parse(await run(home, `${line} --json`, more));

/** Repeats `check` until it stops throwing, and returns its result. */
export async function eventually(check) {
  const deadline = Date.now() + TIMEOUT_MS;
  for (;;) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
    await sleep(100);
  }
}

/** Starts a daemon, and returns the fields of its ready line with its `stop`. */
export async function daemon(home, line, more) {
  const command = start(home, `${line} --json`, more);
  await eventually(() => assert(command.stdout.endsWith("\n") || !running.has(command), `${line} is not ready\n${command.stderr}`));
  assert(running.has(command), `${line}\n${command.stderr}`);
  return { ...JSON.parse(command.stdout), stop: command.stop };
}

export const provide = (home, flags) => daemon(home, `gpumart provide ${flags}`);

/** Runs each step in turn, and says which, so that a failure can be placed. */
export async function runSteps(steps, ...context) {
  for (const step of steps) {
    stdout.write(`${step.name}\n`);
    await step(...context);
  }
}

/** Runs `test` with a browser and a devnet's ready line. `buyer` has 500 USDC, and job.wasm and sleep.wasm are at hand. */
export async function withMarket(test) {
  assert(programs, "usage: node SCRIPT GPUMART_EXECUTABLE PROGRAMS_FOLDER");
  mkdirSync("bin");
  symlinkSync(resolve(executable), "bin/gpumart");
  copyFileSync(join(programs, "hello.wat"), "job.wasm");
  copyFileSync(join(programs, "sleep.wat"), "sleep.wasm");
  try {
    const devnet = await daemon("devnet", "gpumart devnet --dir net");
    variables.GPUMART_NETWORK = devnet.network;
    await run("buyer", "gpumart wallet fund 500");
    await withBrowser(() => test(devnet));
  } finally {
    // The devnet goes last, since the others settle on its chain.
    const [devnet, ...others] = running;
    await Promise.all(others.map((command) => command.stop()));
    await start("buyer", "gpumart engine stop").exit;
    await devnet?.stop();
  }
}
