// jobctl decode --registry "exec:node decode.js"
const readline = require("node:readline");
const { read } = require("./jobs.js");

readline.createInterface({ input: process.stdin }).on("line", (line) => {
  const job = JSON.parse(line);
  const data = () => JSON.parse(Buffer.from(job.payload_base64, "base64"));
  const { verdict, detail } = read(job.wire_name, job.version ?? 1, data);
  console.log(JSON.stringify({ verdict, detail }));
});
