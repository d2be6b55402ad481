// An application's jobs. Its BullMQ worker runs `processor`, and schemas.js exports `payloads`.
const { z } = require("zod");

const payloads = {
  "send-email": z.object({
    to: z.email(),
    subject: z.string().default(""),
    priority: z.enum(["low", "high"]),
  }),
};

async function processor(job) {
  if (!Object.hasOwn(payloads, job.name)) throw new Error(`no-handler: ${job.name}`);
  const parsed = payloads[job.name].safeParse(job.data);
  if (!parsed.success) throw new Error("undecodable: ZodError"); // jobctl knows these errors
  return parsed.data; // Send it.
}

module.exports = { payloads, processor };
