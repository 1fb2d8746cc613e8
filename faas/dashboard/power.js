// The power panel.

const MAX_POWER_ROWS = 12;

function energy(joules) {
  const [unit, size] = joules < 1e-3 ? ["µJ", 1e-6] : joules < 1 ? ["mJ", 1e-3] : ["J", 1];
  return `${Number((joules / size).toPrecision(3))} ${unit}`;
}

const watts = (value) => `${value.toFixed(1)} W`;

function plainTable(headings, rows) {
  const line = (tag, cells) =>
    html("tr", {}, cells.map((cell, index) => html(tag, { class: index ? "number" : "" }, cell)));
  return html("table", {}, html("thead", {}, line("th", headings)), html("tbody", {}, rows.map((row) => line("td", row))));
}

function machinePower({ tier, total, pools, frequency }) {
  const source = tier === "hardware" ? "measured by RAPL" : "modelled";
  const headline = html("div", {}, html("strong", {}, watts(total.watts)), " ", html("span", { class: tier }, source));
  const rows = pools.map((pool) => [`${pool.khz / 1000} MHz`, pool.cores, pool.boosted, watts(pool.watts)]);
  if (rows.length) return [headline, plainTable(["Pool", "Cores", "Boosted", "Estimate"], rows)];
  return [headline, note(frequency ? "No pools, since no call has had a target lately." : "Frequencies are not being set.")];
}

function targetsMet({ met, missed, is_unreachable: isUnreachable, best_ms: bestMs }) {
  if (isUnreachable) return html("span", { class: "bad" }, `best ${duration(bestMs * 1000)}`);
  if (met + missed === 0) return "";
  const percent = Math.floor((1000 * met) / (met + missed)) / 10;
  return html("span", { class: percent >= 99 ? "good" : "bad" }, `${percent}%`);
}

function showPower({ power: actions, machine }) {
  const rows = actions.slice(0, MAX_POWER_ROWS).map((action) => [
    action.name,
    action.joules_per_invocation === null ? "" : energy(action.joules_per_invocation),
    action.slo_ms === null ? "" : duration(action.slo_ms * 1000),
    targetsMet(action),
  ]);
  const perAction = rows.length ? plainTable(["Action", "Estimate a call", "Target", "Met"], rows) : note("No calls yet.");
  const power = machine?.agent?.power;
  show("power", power ? machinePower(power) : [], power?.boost ? boostPower(power.boost) : [], perAction);
}
