// The worker of a drain history, which tests/histories/systems/bullmq.py starts.
const fs = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const Redis = require("ioredis");

const { url, record, by, handlers, release, concurrency } = JSON.parse(process.argv[2]);
const { Worker } = require(`bullmq${release}`);

function note(what, facts) {
  const at = Number(process.hrtime.bigint()) / 1e9;
  fs.appendFileSync(record, `${JSON.stringify({ what, ...facts, by, at })}\n`);
}

async function processor({ name, attemptsMade }) {
  const [seconds, failures] = handlers[name];
  note("began", { name });
  for (let slept = 0; slept < seconds; slept += 0.05) await sleep(50); // a pause does no work
  note("ended", { name });
  if (attemptsMade < failures) throw new Error("not yet");
}

const connection = new Redis(url, { maxRetriesPerRequest: null, retryStrategy: () => 50 });
const worker = new Worker("default", processor, { connection, concurrency, stalledInterval: 200 });
for (const each of [connection, worker]) each.on("error", () => {});
process.on("SIGTERM", () => worker.close().then(() => process.exit()));
worker.waitUntilReady().then(() => note("up", { id: worker.id }));
