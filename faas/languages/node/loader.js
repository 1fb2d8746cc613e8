// Finds an action's function, however its code is written: as a script, as CommonJS or as a module.
"use strict";

const fs = require("node:fs");
const Module = require("node:module");
const path = require("node:path");
const { pathToFileURL } = require("node:url");
const vm = require("node:vm");

const IDENTIFIER = /^[A-Za-z_$][\w$]*$/;
const COMMON_JS = ["exports", "require", "module", "__filename", "__dirname"];
const MODULE_SYNTAX = /Unexpected token 'export'|outside a module|await is only valid/;

const resolve = Module._resolveFilename;
Module._resolveFilename = function (request, ...rest) {
  try {
    return resolve.call(this, request, ...rest);
  } catch (error) {
    if (request !== "openwhisk" || error.code !== "MODULE_NOT_FOUND") throw error;
    return path.join(__dirname, "openwhisk.js");
  }
};

const readText = (file) => fs.readFileSync(file, "utf8").replace(/^\uFEFF/, "");

function findEntry(folder) {
  const manifest = path.join(folder, "package.json");
  const { main, type } = fs.existsSync(manifest) ? JSON.parse(readText(manifest)) : {};
  const names = main ? [main, `${main}.js`, `${main}/index.js`] : [];
  const file = [...names, "index.js", "index.mjs", "index.cjs"]
    .map((name) => path.join(folder, name))
    .find((file) => fs.existsSync(file) && fs.statSync(file).isFile());
  if (!file) throw new Error(`there is no ${main ?? "index.js"}`);
  const isModule = file.endsWith(".mjs") || (type === "module" && !file.endsWith(".cjs"));
  return { file, isModule };
}

function hasModuleSyntax(file, source) {
  try {
    vm.compileFunction(source, COMMON_JS, { filename: file });
    return false;
  } catch (error) {
    if (MODULE_SYNTAX.test(error.message)) return true;
    throw error;
  }
}

/** A script need not export its function, so a line that looks it up is added to it. */
function runScript(file, source, name) {
  const script = new Module(file);
  Object.assign(script, { filename: file, paths: Module._nodeModulePaths(path.dirname(file)) });
  require.cache[file] = script;
  const lookup = IDENTIFIER.test(name) ? `typeof ${name} === "function" && ${name}` : "false";
  const declared = script._compile(`${source}\n;return ${lookup};`, file);
  script.loaded = true;
  return declared && !script.exports?.[name] ? { [name]: declared } : script.exports;
}

async function exportsOf(folder, name) {
  const { file, isModule } = findEntry(folder);
  if (isModule) return import(pathToFileURL(file));
  const source = readText(file).replace(/^#!/, "//");
  if (!hasModuleSyntax(file, source)) return runScript(file, source, name);
  // Other handlers of the action may be doing the same.
  const [copy, partial] = [`${file}.mjs`, `${file}.${process.pid}`];
  fs.writeFileSync(partial, source);
  fs.renameSync(partial, copy);
  return import(pathToFileURL(copy));
}

exports.load = async (folder, name) => {
  const found = await exportsOf(folder, name);
  const keys = name.split(".");
  const method = keys.pop();
  const member = (object) => {
    const owner = keys.reduce((outer, key) => outer?.[key], object);
    return owner?.[method]?.bind?.(owner);
  };
  const whole = name === "main" ? [found, found?.default] : [];
  const main = [member(found), member(found?.default), ...whole].find(
    (candidate) => typeof candidate === "function",
  );
  const verb = found?.[Symbol.toStringTag] === "Module" ? "exports" : "defines";
  if (!main) throw new ReferenceError(`the code ${verb} no function named '${name}'`);
  return main;
};
