// `node schemas.js` writes the folder for `jobctl preflight --registry schemas`. It needs zod 4.
const fs = require("node:fs");
const { z } = require("zod");
const { handlers, payloads } = require("./jobs.js");

fs.rmSync("schemas", { recursive: true, force: true }); // a removed job must lose its file
fs.mkdirSync("schemas");
for (const name of Object.keys(handlers)) { // a type can outlive its handler
  const type = payloads[name];
  if (!type) throw new Error(`${name} has a handler but no type in payloads`);
  // "input" describes what the worker takes: a field with a default may be missing.
  const schema = z.toJSONSchema(type, { io: "input" });
  fs.writeFileSync(`schemas/${encodeURIComponent(name)}.json`, JSON.stringify(schema, null, 2));
}
