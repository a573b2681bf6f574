// An agent's real work, through the official MCP client, in a folder with `project` and `private`.
// Usage: node mcp_containers.mjs GPUMART_BINARY IMAGE
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { resolve } from "node:path";
import { argv, stdout } from "node:process";
import { call, outcome, refused, withServer } from "./mcp_client.mjs";

const flags = ["--budget", "20", "--folder", "project", "--secret", "TOKEN=open-sesame"];
const small = { image: argv[3], slice: "1g.6gb", budget: "4" };

async function mendsAJob() {
  const job = { ...small, workdir: ".", args: ["python3", "train.py"], env: { STEPS: "3" }, secrets: ["TOKEN"] };
  const started = await call("run_job", job);
  assert.match(started.not_uploaded.join(), /withheld: .env/);
  const failed = await outcome(started);
  assert.equal(failed.error, "the job has failed: it exited with 1");
  assert.match(failed.stderr, /NameError: name 'stpes'/);
  assert.equal(failed.stdout, "logged in with ***\n");

  assert.match((await call("read_file", { path: "train.py" })).text, /stpes/);
  await refused("write_file", { path: "train.py", replaces: "os", text: "" }, /times, and not once/);
  await call("write_file", { path: "train.py", replaces: "stpes", text: "steps" });
  const done = await outcome(await call("run_job", job));
  assert.equal(done.receipt.exit_code, 0);
  assert.ok(JSON.stringify(done).length < 1000, JSON.stringify(done));
  assert.equal((await call("read_file", { path: done.files[0] })).text, "9");
}

async function staysInItsFolder(box) {
  for (const path of [resolve("private/diary"), "../private/diary", "away/diary", resolve("buyer/buyer/wallet.key")]) {
    await refused("read_file", { path }, /outside/);
    await refused("write_file", { path, text: "" }, /outside/);
    await refused("upload", { job: box, path }, /outside/);
    await refused("run_job", { program_path: path, budget: "1" }, /outside/);
  }
  await refused("run_job", { ...small, workdir: "away" }, /outside/);
  await refused("start_service", { model: resolve("private"), budget: "1" }, /an id on Hugging Face/);
  await refused("read_file", { path: ".env" }, /credentials/);
  await refused("run_job", { ...small, secrets: ["HOME"] }, /there is no secret `HOME`/);
  await refused("run_job", { ...small, data: ["s3://private"] }, /unknown field `data`/);
  await refused("exec", { job: "owners", args: ["true"] }, /this agent has no job/);
  await call("upload", { job: box, path: ".", to: "all" });
  await refused("exec", { job: box, args: ["cat", "all/away/diary", "all/.env"] }, /exited with 1/);
  assert.equal(readFileSync("private/diary", "utf8"), "dear diary");
}

async function worksInABox() {
  await call("rent_box", { ...small, name: "bench", secrets: ["TOKEN"] });
  await call("upload", { job: "bench", path: "train.py" });
  const script = "cat - train.py | wc -l > lines; echo $TOKEN $A";
  const ran = await call("exec", { job: "bench", args: ["sh", "-c", script], stdin: "one\n", env: { A: "b" } });
  assert.deepEqual([ran.exit_code, ran.stdout], [0, "*** b\n"]);
  const { path } = await call("download", { job: "bench", path: "lines" });
  assert.equal((await call("read_file", { path })).text, "5\n");
  const slow = { job: "bench", args: ["sh", "-c", "echo begun; sleep 999"], timeout_seconds: 8 };
  await refused("exec", slow, /hung up after 8 s/);
  await staysInItsFolder("bench");
}

async function sweepsAndServes() {
  const sweep = await call("run_job", { ...small, args: ["sh", "-c", "echo $n >&2; exit $n"], each: { n: [0, 7] }, parallel: 1 });
  const swept = await outcome(sweep);
  assert.match(swept.error, /1 of its 2 tasks failed/);
  assert.deepEqual([swept.stderr, swept.succeeded], ["7\n", 1]);

  const args = ["python3", "-m", "http.server", "8000"];
  await call("start_service", { ...small, name: "files", workdir: ".", args, port: 8000 });
  const page = await call("call_service", { job: "files", path: "/train.py", timeout_seconds: 150 });
  assert.match(page.body, /^import os/);
  await refused("call_service", { job: "files", path: "/missing" }, /answers 404/);
}

await withServer(flags, async () => {
  await mendsAJob();
  await worksInABox();
  await sweepsAndServes();
});

await withServer(flags, async () => {
  const { jobs, budget_left } = await call("list_jobs", {});
  assert.deepEqual(jobs.map((job) => job.state), ["running", "running", "failed", "succeeded", "failed"]);
  assert.ok(Number(budget_left) < 12);
  for (const [tool, more] of [["run_job", {}], ["rent_box", {}], ["start_service", { port: 80 }]]) {
    await refused(tool, { ...small, ...more, budget: "12" }, /is over the/);
  }
  await call("end_lease", { lease: "files" });
  stdout.write(JSON.stringify(await call("end_lease", { lease: "bench" })));
});
