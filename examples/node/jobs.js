// An application's jobs. Its BullMQ worker runs `processor`, and decode.js asks `read`.
const jobs = {
  "send-email": {
    version: 1,
    parse({ to, subject = "" }) {
      if (typeof to !== "string") throw new TypeError("to must be text");
      return { to, subject };
    },
    async run(email) {
      // Send it.
    },
  },
};

// Gives the task to run, or the verdict on a job that this code cannot take.
function read(name, version, data) {
  if (!Object.hasOwn(jobs, name)) return { verdict: "no-handler", detail: name };
  if (version > jobs[name].version) return { verdict: "future-version", detail: `${version}` };
  try {
    const payload = jobs[name].parse(data());
    return { verdict: "ok", payload, task: () => jobs[name].run(payload) };
  } catch (error) {
    return { verdict: "undecodable", detail: error.name }; // its message may quote a value
  }
}

async function processor(job) {
  const version = job.opts.payload_version ?? job.data?._v ?? 1;
  const { verdict, detail, task } = read(job.name, version, () => job.data);
  if (!task) throw new Error(`${verdict}: ${detail}`); // jobctl knows these errors
  return task();
}

module.exports = { read, processor };
