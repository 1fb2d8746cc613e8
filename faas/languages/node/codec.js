// JSON to and from a function. A Number only approximates an integer past 2^53, so the digits of
// each such integer are kept, and are written again wherever the function hands it back.
"use strict";

// The action may replace these.
const { parse, stringify } = JSON;

const LONG_INTEGER = /(?<![\d.])\d{16}/;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
// JSON's functions neither show nor take a number's text, so it passes them in a marked string.
const MARK = `integer${Math.random().toString(36).slice(2)}${Math.random().toString(36).slice(2)}:`;
const MARKED = new RegExp(`"${MARK}(-?\\d+)"`, "g");

/** The digits of this call's long integers by each of their labels, or null where they differ. */
let spellings = new Map();
/** A number for each object and array that held one. */
let holders = new Map();

/**
 * Several integers can round to one Number, so a Number is labelled first by its exact place, then
 * by its key, as in a copy of its object, and last by its value alone.
 */
function labels(holder, key, number) {
  const place = `${number} in ${holders.get(holder)} at ${key}`;
  if (Array.isArray(holder)) return [`${place} of ${holder.length}`, number];
  return [place, `${number} at ${key}`, number];
}

function markLong(token) {
  return /^-?\d{16,}$/.test(token) && !Number.isSafeInteger(+token) ? `"${MARK}${token}"` : token;
}

function remember(key, value) {
  if (typeof value !== "string" || !value.startsWith(MARK)) return value;
  const digits = value.slice(MARK.length);
  const number = Number(digits);
  if (!holders.has(this)) holders.set(this, holders.size);
  for (const label of labels(this, key, number)) {
    const differs = spellings.has(label) && spellings.get(label) !== digits;
    spellings.set(label, differs ? null : digits);
  }
  return number;
}

function recall(key, value) {
  if (typeof value !== "number" || !spellings.has(value)) return value;
  const digits = labels(this, key, value)
    .map((label) => spellings.get(label))
    .find(Boolean);
  if (digits) return MARK + digits;
  throw new RangeError(
    `the input has several integers that JavaScript rounds to ${value}, and which is meant at '${key}' is not known; send them as strings`,
  );
}

exports.decode = (text) =>
  LONG_INTEGER.test(text) ? parse(text.replace(STRING_OR_NUMBER, markLong), remember) : parse(text);

exports.encode = (value) =>
  spellings.size === 0 ? stringify(value) : stringify(value, recall)?.replace(MARKED, "$1");

/** Returns what `recallInput` needs, so that other calls can be decoded meanwhile. */
exports.forgetInput = () => {
  if (spellings.size === 0) return null;
  const forgotten = [spellings, holders];
  [spellings, holders] = [new Map(), new Map()];
  return forgotten;
};

exports.recallInput = (forgotten) => {
  if (forgotten) [spellings, holders] = forgotten;
};
