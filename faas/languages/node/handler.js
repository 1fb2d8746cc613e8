// A Node.js handler. The runtime cannot be forked, so each one loads its action for itself.
"use strict";

const fs = require("node:fs");
const { isNativeError } = require("node:util").types;
const { decode, encode, forgetInput, recallInput } = require("./codec.js");
const { load } = require("./loader.js");

// How a call ended; the dispatcher's reply.rs reads these. All but RETURNED carry plain text.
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

/** The call that the running code works for. Its `abandon` rejects what it awaits, if anything. */
let currentCall = ((only) => () => only)({ abandon: null });

function settled(value) {
  const call = currentCall();
  return new Promise((resolve, reject) => {
    call.abandon = reject;
    Promise.resolve(value).then(resolve, reject);
  }).finally(() => (call.abandon = null));
}

const isError = (value) => value instanceof Error || isNativeError(value);

/** Logs the stack, and returns a one-line summary. */
function describe(error) {
  console.error(error);
  return isError(error) ? `${error.name}: ${error.message}` : String(error);
}

/** Returns a status and a text. */
async function run(main, payload) {
  let result, input;
  try {
    const parameters = decode(payload);
    input = forgetInput();
    result = main(parameters);
    if (typeof result?.then === "function") result = await settled(result);
  } catch (error) {
    if (isError(error)) return [RAISED, describe(error)];
    // As in OpenWhisk, what a promise is rejected with becomes the error.
    result = { error: error ?? {} };
  }
  try {
    recallInput(input);
    return [RETURNED, encode(result ?? {}) ?? typeof result];
  } catch (error) {
    return [INVALID_RESULT, String(error)];
  } finally {
    forgetInput();
  }
}

function serve(main) {
  const idleSince = now();
  const payload = node.take();
  const finish = ([status, text]) => {
    node.reply(status, text);
    serve(main);
  };
  // The turn before the reply puts a stray rejection in this call's log.
  const start = () => run(main, payload).then((outcome) => nextTurn(finish, outcome));
  if (now() - idleSince > STALE_MS) nextTurn(start);
  else start();
}

/** By default these would end the process, and so fail whichever call came next. */
function watchForStrayErrors() {
  const abandon = () => currentCall()?.abandon;
  const neverSettles = () => abandon()?.(new Error("it returned a promise that can never settle"));
  process.on("beforeExit", () => abandon() && nextTurn(neverSettles));
  process.on("unhandledRejection", (error) => console.error("Unhandled rejection:", error));
  process.on("uncaughtException", (error) => (abandon() ?? describe)(error));
}

async function followOrders() {
  // The library is loaded by now, and programs that functions start must not load it.
  delete process.env.LD_PRELOAD;
  // Otherwise, what does not fit in the pipe would land in a later call's log.
  for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
  watchForStrayErrors();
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
  const [memory, bell, stdout, stderr, socket] = node.receive();
  node.attach(memory, bell, stdout, stderr);
  if (socket === undefined) nextTurn(serve, main);
  else currentCall = require("./concurrent.js").serve(node, socket, (input) => run(main, input));
}

followOrders();
