// jobctl decode --registry "exec:node decode.js"
const readline = require("node:readline");
const { read } = require("./jobs.js");

const isObject = (value) => typeof value === "object" && value !== null;

// Gives the path of the first stored key that parsing has dropped, at any depth.
function droppedKey(stored, parsed, path = "") {
  if (!isObject(stored) || !isObject(parsed)) return null;
  for (const key of Object.keys(stored)) {
    if (!path && key === "_v") continue;
    const shown = /^[A-Za-z_]+$/.test(key) ? key : "*"; // other keys may be data
    if (!(key in parsed)) return path + shown;
    const inner = droppedKey(stored[key], parsed[key], `${path}${shown}.`);
    if (inner) return inner;
  }
  return null;
}

function judge(job) {
  const data = () => JSON.parse(Buffer.from(job.payload_base64, "base64"));
  const { verdict, detail, payload } = read(job.wire_name, job.version ?? 1, data);
  const dropped = verdict === "ok" && droppedKey(data(), payload);
  if (dropped) return { verdict: "lossy", detail: `stored key '${dropped}' is dropped` };
  return { verdict, detail };
}

readline.createInterface({ input: process.stdin }).on("line", (line) => {
  console.log(JSON.stringify(judge(JSON.parse(line))));
});
