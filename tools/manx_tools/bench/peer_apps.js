// The no-op as a bare application, for Bun and for Node.js. The port is the first argument.
"use strict";

const [hostname, port, workers] = ["127.0.0.1", +process.argv[2], +process.argv[3]];
const main = (args) => args;

function answer(request, response) {
  const chunks = [];
  request.on("data", (chunk) => chunks.push(chunk));
  request.on("end", () => {
    const body = JSON.stringify(main(JSON.parse(Buffer.concat(chunks))));
    const length = Buffer.byteLength(body);
    response.writeHead(200, { "content-type": "application/json", "content-length": length });
    response.end(body);
  });
}

const cluster = require("node:cluster");
if (globalThis.Bun) {
  const fetch = async (request) => Response.json(main(await request.json()));
  Bun.serve({ hostname, port, fetch });
} else if (workers > 1 && cluster.isPrimary) {
  for (let worker = 0; worker < workers; worker++) cluster.fork();
} else {
  require("node:http").createServer(answer).listen(port, hostname);
}
