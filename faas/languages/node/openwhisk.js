// Stands in for the `openwhisk` package, which OpenWhisk's own runtime provides and Composer's
// conductors need. It invokes and reads; an action that manages entities brings the real package.
"use strict";

const { decode, encode } = require("./codec.js");

function notHere(target, name) {
  if (name in target || typeof name === "symbol" || name === "then") return target[name];
  throw new Error(`the built-in openwhisk module has no '${name}'; put the npm package in the zip`);
}

const only = (members) => new Proxy(members, { get: notHere });

module.exports = (options) => {
  const host = options?.apihost ?? process.env.__OW_API_HOST;
  const key = options?.api_key ?? process.env.__OW_API_KEY;
  if (!key) throw new Error("openwhisk needs api_key, or the annotation provide-api-key");

  async function send(method, collection, { name, namespace }, tail, params) {
    const [owner, ...rest] = name.startsWith("/")
      ? name.slice(1).split("/")
      : [namespace ?? options?.namespace ?? "_", ...name.split("/")];
    const path = [owner, collection, ...rest].map(encodeURIComponent).join("/");
    const url = `${host.includes("://") ? "" : "https://"}${host}/api/v1/namespaces/${path}${tail}`;
    const authorization = `Basic ${Buffer.from(key).toString("base64")}`;
    const headers = { authorization, "content-type": "application/json" };
    const rejectUnauthorized = !(options?.ignore_certs ?? process.env.__OW_IGNORE_CERTS === "true");
    const response = await new Promise((resolve, reject) => {
      const { request } = require(url.startsWith("https") ? "node:https" : "node:http");
      const settings = { method, headers, rejectUnauthorized, agent: false };
      request(url, settings, resolve).on("error", reject).end(encode(params));
    });
    const { statusCode } = response;
    const text = await require("node:stream/consumers").text(response);
    const body = text && decode(text);
    if (statusCode < 300) return body;
    const problem = JSON.stringify(body.response?.result?.error ?? body.error);
    const error = new Error(`${method} ${url} returned HTTP ${statusCode}: ${problem}`);
    throw Object.assign(error, { name: "OpenWhiskError", statusCode, error: body });
  }

  const named = (request, alias) =>
    typeof request === "string"
      ? { name: request }
      : { ...request, name: request.name ?? request[alias] };
  const eachOf = (call) => (request) =>
    Array.isArray(request) ? Promise.all(request.map(call)) : call(request);
  const invoke = eachOf(async (request) => {
    const tail = request.blocking ? "?blocking=true" : "";
    const reply = await send("POST", "actions", named(request, "actionName"), tail, request.params);
    return request.result && reply.response ? reply.response.result : reply;
  });
  const fire = eachOf((request) =>
    send("POST", "triggers", named(request, "triggerName"), "", request.params),
  );
  const read = (tail) => (request) =>
    send("GET", "activations", named(request, "activationId"), tail);
  return only({
    actions: only({ invoke }),
    triggers: only({ invoke: fire }),
    activations: only({ get: read(""), logs: read("/logs"), result: read("/result") }),
  });
};
