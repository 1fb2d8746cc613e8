// Runs one of a composition's inline functions, which sees the variables of the `let`s around it.
"use strict";

const compiled = new Map();

/** Returns the function, and a way to read its variables. Code from `Function` is not strict. */
function instantiate(code, variables) {
  const names = Object.keys(variables);
  const key = `${names}:${code}`;
  if (!compiled.has(key)) {
    compiled.set(key, new Function("require", ...names, `return [(${code}\n), () => ({ ${names} })]`));
  }
  return compiled.get(key)(require, ...Object.values(variables));
}

async function main({ code, place, variables, params }) {
  let result;
  try {
    const [run, readVariables] = instantiate(code, variables);
    try {
      result = run(params);
    } finally {
      // As in Composer, what a promise assigns later is not kept.
      variables = JSON.parse(JSON.stringify(readVariables()));
    }
    result = await result;
  } catch (error) {
    console.error(error);
    result = { error: `Function combinator threw an exception at AST node ${place} (see log for details)` };
  }
  if (typeof result === "function") {
    result = { error: `Function combinator evaluated to a function type at AST node ${place}` };
  }
  return { params: result === undefined ? params : result, variables };
}

exports.main = main;
