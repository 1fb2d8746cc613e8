// A Node.js handler. The runtime cannot be forked, so each one loads its action for itself.
"use strict";

const fs = require("node:fs");
const { load } = require("./loader.js");

// How a call ended; dispatch/reply.rs reads these. All but RETURNED carry plain text.
const [RETURNED, RAISED, INVALID_RESULT] = [0, 1, 2];
const MAX_ERROR_CHARS = 4000;
// After a wait this long, timers and closed connections are attended to before the call starts.
const STALE_MS = 1;

const addon = { exports: {} };
process.dlopen(addon, `${__dirname}/libmanx_handler.so`);
const node = addon.exports;

// The action may replace these.
const { parse, stringify } = JSON;
const nextTurn = setImmediate;
const now = performance.now.bind(performance);
const report = (message) => node.report(stringify(message));

/** Rejects what is being awaited, if nothing is left that could settle it. */
let abandon = () => {};

function settled(value) {
  return new Promise((resolve, reject) => {
    abandon = () => reject(new Error("it returned a promise that can never settle"));
    Promise.resolve(value).then(resolve, reject);
  });
}

/** Logs the stack, and returns a one-line summary. */
function describe(error) {
  console.error(error);
  return error instanceof Error ? `${error.name}: ${error.message}` : String(error);
}

function answer(result) {
  let text;
  try {
    text = stringify(result ?? {}) ?? typeof result;
  } catch (error) {
    return node.reply(INVALID_RESULT, String(error));
  }
  node.reply(RETURNED, text);
}

async function run(main, payload) {
  let result;
  try {
    result = main(parse(payload));
    if (typeof result?.then === "function") result = await settled(result);
  } catch (error) {
    if (error instanceof Error) return node.reply(RAISED, describe(error));
    // As in OpenWhisk, what a promise is rejected with becomes the error.
    result = { error: error ?? {} };
  }
  answer(result);
}

function serve(main) {
  const idleSince = now();
  const payload = node.take();
  const start = () => run(main, payload).then(() => nextTurn(serve, main));
  if (now() - idleSince > STALE_MS) nextTurn(start);
  else start();
}

async function obey() {
  // The library is loaded by now, and programs that functions start must not load it.
  delete process.env.LD_PRELOAD;
  // Otherwise, what does not fit in the pipe would land in a later call's log.
  for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
  process.on("beforeExit", () => nextTurn(abandon));
  report({ report: "hello" });

  const [file] = node.receive();
  const request = parse(fs.readFileSync(file, "utf8"));
  fs.closeSync(file);
  process.chdir(request.folder);
  Object.assign(process.env, request.env);
  let main;
  try {
    main = await settled(load(request.folder, request.main));
  } catch (error) {
    report({ report: "failed", error: describe(error).slice(0, MAX_ERROR_CHARS) });
    process.exit(1);
  }
  report({ report: "loaded", obstacle: null });
  node.attach(...node.receive());
  nextTurn(serve, main);
}

obey();
