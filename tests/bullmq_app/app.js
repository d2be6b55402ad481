// BullMQ's and Bull's own producers and workers: one JSON request a line in, one answer out.
const fs = require("node:fs");
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const Redis = require("ioredis");

const HOUR = 3_600_000;
const sites = new Map();
const quiet = (emitter) => emitter.on("error", () => {});

class Site {
  constructor({ url, prefix, release }) {
    this.library = require(`bullmq${release}`);
    this.redis = quiet(new Redis(url, { maxRetriesPerRequest: null, retryStrategy: () => 20 }));
    this.options = { connection: this.redis, prefix };
    this.queues = new Map();
    this.takers = new Map();
  }

  queue(name) {
    if (!this.queues.has(name)) {
      this.queues.set(name, quiet(new this.library.Queue(name, this.options)));
    }
    return this.queues.get(name);
  }

  // A worker that takes jobs only when it is asked to.
  taker(name, lockDuration) {
    const key = `${lockDuration} ${name}`;
    if (!this.takers.has(key)) {
      const options = { ...this.options, lockDuration, autorun: false };
      this.takers.set(key, quiet(new this.library.Worker(name, null, options)));
    }
    return this.takers.get(key);
  }

  async open({ queue }) {
    await this.queue(queue).waitUntilReady();
    await this.queue(queue).getWaitingCount();
  }

  // Each payload is JSON text. What JavaScript cannot spell, such as a long integer, is set after.
  async add({ queue, name, payloads, options, child }) {
    const own = this.queue(queue);
    const specs = payloads.map((text) => ({ name, data: JSON.parse(text), opts: { ...options } }));
    const jobs = child
      ? (await this.flows({ queue, specs, child })).map((node) => node.job)
      : await own.addBulk(specs);
    for (const [at, job] of jobs.entries()) {
      if (JSON.stringify(job.data) !== payloads[at]) {
        await this.redis.hset(own.toKey(job.id), "data", payloads[at]);
      }
    }
    return jobs.map((job) => job.id);
  }

  flows({ queue, specs, child }) {
    this.producer ??= quiet(new this.library.FlowProducer(this.options));
    const children = () => [{ queueName: queue, data: {}, ...structuredClone(child) }];
    return this.producer.addBulk(
      specs.map((spec) => ({ ...spec, queueName: queue, children: children() })),
    );
  }

  async flow({ tree }) {
    this.producer ??= quiet(new this.library.FlowProducer(this.options));
    await this.producer.add(tree);
  }

  // Takes the jobs `only`, or every ready one, and gives each one's id and stored payload.
  async take({ queue, only, outcome, error }) {
    const worker = this.taker(queue, outcome === "stall" ? 1 : HOUR);
    const wait = worker.toKey("wait");
    const first = this.redis.multi();
    for (const id of only ?? []) first.lrem(wait, 1, id).rpush(wait, id);
    await first.exec();
    const one = async () => {
      const job = await worker.getNextJob("token", { block: false });
      if (!job) return null;
      const data = await this.redis.hget(worker.toKey(job.id), "data");
      if (outcome === "complete") await job.moveToCompleted(null, "token", false);
      if (outcome === "fail") {
        await job.moveToFailed(new Error(error ?? `no-handler: ${job.name}`), "token", false);
      }
      if (outcome === "delay") await job.moveToDelayed(Date.now() + HOUR, "token");
      return [job.id, data];
    };
    const taken = [];
    for (let width = 1; ; width = Math.min(200, width * 4)) {
      const length = only ? Math.min(200, only.length - taken.length) : width;
      const some = (await Promise.all(Array.from({ length }, one))).filter(Boolean);
      taken.push(...some);
      if (!some.length) break;
    }
    if (outcome === "stall") await sleep(3);
    return taken;
  }

  async onQueue({ queue, method, words }) {
    await this.queue(queue)[method](...words);
  }

  async onJob({ queue, id, method, words }) {
    await (await this.queue(queue).getJob(id))[method](...words);
  }

  // A running worker. Its processor logs each job, or is the one that `module` exports.
  async start({ queue, log, module, options }) {
    const record = async (job) => {
      fs.appendFileSync(log, `${JSON.stringify({ id: `${queue}:${job.id}`, task: job.data })}\n`);
    };
    const processor = async (job) => {
      const result = module && (await require(module).processor(job));
      await record(job);
      return result;
    };
    this.worker = quiet(new this.library.Worker(queue, processor, { ...this.options, ...options }));
    await this.worker.waitUntilReady();
  }

  async stop() {
    await this.worker?.close();
    this.worker = null;
  }

  async rest() {
    await Promise.all([...this.takers.values()].map((each) => each.close(true)));
    this.takers.clear();
  }

  async close() {
    await Promise.all([this.stop(), this.rest(), this.producer?.close()]);
    await Promise.all([...this.queues.values()].map((each) => each.close()));
    this.redis.disconnect();
  }
}

// Bull 4, which came before BullMQ.
class BullSite {
  constructor({ url, prefix }) {
    this.create = (name) => quiet(new (require("bull"))(name, url, { prefix }));
    this.queues = new Map();
  }

  async onQueue({ queue, method, words }) {
    if (!this.queues.has(queue)) this.queues.set(queue, this.create(queue));
    return (await this.queues.get(queue)[method](...words))?.id;
  }

  // A running worker with a handler for each of `names`. A job's data may say `fail` or `hang`.
  async start({ queue, names }) {
    this.worker = this.create(queue);
    for (const name of names) {
      this.worker.process(name, async ({ data }) => {
        if (data.hang) await new Promise(() => {});
        if (data.fail) throw new Error(data.fail);
      });
    }
    await this.worker.isReady();
  }

  async stop() {
    await this.worker?.close(true);
    this.worker = null;
  }

  async close() {
    await Promise.all([this.stop(), ...[...this.queues.values()].map((each) => each.close())]);
  }
}

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const { site, op, ...request } = JSON.parse(line);
    try {
      const Kind = site.release === "bull" ? BullSite : Site;
      if (!sites.has(site.id)) sites.set(site.id, new Kind(site));
      const ok = await sites.get(site.id)[op](request);
      if (op === "close") sites.delete(site.id);
      console.log(JSON.stringify({ ok: ok ?? null }));
    } catch (error) {
      console.log(JSON.stringify({ error: error.stack }));
    }
  }
  process.exit();
})();
