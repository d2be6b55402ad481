// An application's jobs. Its BullMQ worker runs `processor`, and schemas.js exports its types.
const { z } = require("zod");

const payloads = {
  "send-email": z.object({
    to: z.email(),
    subject: z.string().default(""),
    priority: z.enum(["low", "high"]),
  }),
};

const handlers = {
  "send-email": async (email) => email, // Send it.
};

async function processor(job) {
  if (!Object.hasOwn(handlers, job.name)) throw new Error(`no-handler: ${job.name}`);
  const parsed = payloads[job.name].safeParse(job.data);
  if (!parsed.success) throw new Error("undecodable: ZodError"); // jobctl knows these errors
  return handlers[job.name](parsed.data);
}

module.exports = { handlers, payloads, processor };
