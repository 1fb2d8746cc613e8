// Builds elements and formats values. Text enters the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const note = (text) => html("p", { class: "faint" }, text);

/** A column is a heading and a class. A row's first cell is its button, for the keyboard. */
function table(columns, rows) {
  const cells = (tag, contents) =>
    contents.map((content, index) => html(tag, { class: columns[index][1] ?? "" }, content));
  const row = ({ key, isChosen, choose, values: [first, ...rest] }) =>
    html(
      "tr",
      { class: isChosen ? "choice chosen" : "choice", click: choose },
      cells("td", [html("button", { "data-key": key }, first), ...rest]),
    );
  const headings = cells("th", columns.map(([heading]) => heading));
  return html("table", {}, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, rows.map(row)));
}

/** Leaves an unchanged panel alone, and keeps the keyboard's place in a changed one. */
function show(id, ...children) {
  const [panel, fresh] = [byId(id), html("div", {}, ...children)];
  if (panel.innerHTML === fresh.innerHTML) return;
  const key = panel.contains(document.activeElement) && document.activeElement.dataset.key;
  panel.replaceChildren(...fresh.childNodes);
  const buttons = [...panel.querySelectorAll("button")];
  buttons.find((button) => button.dataset.key === key)?.focus({ preventScroll: true });
}

function duration(microseconds) {
  const [unit, size] = microseconds < 1e3 ? ["µs", 1] : microseconds < 1e6 ? ["ms", 1e3] : ["s", 1e6];
  return `${Number((microseconds / size).toPrecision(3))} ${unit}`;
}

const count = (number) => number.toLocaleString("en");
const clock = (epochMs) => new Date(epochMs).toLocaleTimeString("en-GB");
