// Runs several calls at once, each with its own log and its own variables.
"use strict";

const { AsyncLocalStorage } = require("node:async_hooks");
const net = require("node:net");

// Kinds of frame, as in ring.h.
const STREAMS = { stdout: 5, stderr: 6 };
// The action may replace this.
const nextTurn = setImmediate;

/** `run` gives a status and a text. Returns a function that finds the current call, if any. */
exports.serve = (node, socket, run) => {
  const calls = new AsyncLocalStorage();

  for (const [name, kind] of Object.entries(STREAMS)) {
    const writeToPipe = process[name].write.bind(process[name]);
    process[name].write = (chunk, ...rest) => {
      const call = calls.getStore();
      if (!call) return writeToPipe(chunk, ...rest);
      const encoding = rest.find((it) => typeof it === "string");
      node.sendFrame(socket, call.id, kind, Buffer.from(chunk, encoding));
      const done = rest.find((it) => typeof it === "function");
      if (done) process.nextTick(done);
      return true;
    };
  }

  process.env = new Proxy(process.env, {
    get: (shared, name) => calls.getStore()?.variables.get(name) ?? shared[name],
    set: (shared, name, value) => Reflect.set(shared, name, value),
  });

  function start(id, deadline, payload) {
    const variables = new Map([
      ["__OW_ACTIVATION_ID", id],
      ["__OW_DEADLINE", String(deadline)],
    ]);
    const finish = ([status, text]) => node.sendFrame(socket, id, status, Buffer.from(text));
    // The turn before the reply puts a stray rejection in this call's log.
    const begin = () => run(payload).then((outcome) => nextTurn(finish, outcome));
    calls.run({ id, variables, abandon: null }, begin);
  }

  function takeCalls() {
    for (let call; (call = node.detachCall()); ) start(...call);
  }

  const wakes = new net.Socket({ fd: socket, writable: false });
  wakes.on("data", takeCalls).on("close", () => process.exit(0));
  nextTurn(takeCalls);
  return () => calls.getStore();
};
