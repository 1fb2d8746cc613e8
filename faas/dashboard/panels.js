// One function for each panel.

const STATUSES = ["success", "application error", "action developer error", "whisk internal error"];
const MAX_LOG_LINES = 1000;
const MAX_RESULT_CHARS = 20_000;

const total = (history, field) => history.reduce((sum, point) => sum + point[field], 0);

function showLatency(overview, chosen) {
  const busiestFirst = (one, other) =>
    total(other.history, "calls") - total(one.history, "calls") || one.name.localeCompare(other.name);
  const action = [...overview.actions].sort(busiestFirst).find(({ name }) => !chosen || name === chosen);
  byId("chosen").textContent = action?.name ?? "";
  if (!action?.history.length) {
    return show("chart", note(`No calls in the last ${overview.span_ms / 60_000} minutes.`));
  }
  const legend = [
    html("span", { class: "p50_us" }, "━ p50"),
    html("span", { class: "p99_us" }, "━ p99"),
    html("span", { class: "faint" }, `from admission to result, for each ${overview.slot_ms / 1000} s`),
  ];
  const chart = latencyChart(action.history, timeRange(overview), byId("chart").clientWidth);
  show("chart", chart, html("div", { class: "legend" }, legend));
}

function showActions(overview, chosen, choose) {
  const { actions, action_count: all } = overview;
  byId("action-count").textContent = all > actions.length ? `${actions.length} of ${count(all)}` : count(all);
  if (all === 0) return show("actions", note("None yet. Add one with manx action create."));
  const range = timeRange(overview);
  const rows = [...actions]
    .sort((one, other) => !one.history.length - !other.history.length || one.name.localeCompare(other.name))
    .map(({ name, kind, handlers, history }) => {
      const [latest, errors] = [history.at(-1), total(history, "errors")];
      const values = [
        name,
        kind,
        count(handlers),
        count(total(history, "calls")),
        html("span", { class: errors ? "bad" : "" }, count(errors)),
        latest ? duration(latest.p50_us) : "",
        latest ? duration(latest.p99_us) : "",
        sparkline(history, range),
      ];
      return { key: name, isChosen: name === chosen, choose: () => choose(name), values };
    });
  const numbers = ["Handlers", "Calls", "Failed", "Last p50", "Last p99"].map((heading) => [heading, "number"]);
  show("actions", table([["Name"], ["Kind", "faint"], ...numbers, ["Latency"]], rows));
}

function pathOf(record) {
  const path = record.annotations.find(({ key }) => key === "path")?.value ?? record.name;
  return path.startsWith(`${record.namespace}/`) ? path.slice(record.namespace.length + 1) : path;
}

const statusOf = (code) => html("span", { class: code ? "bad" : "good" }, STATUSES[code]);

function showActivations(records, chosen, choose) {
  if (records.length === 0) return show("activations", note("None yet."));
  const rows = records.map((record) => {
    const id = record.activationId;
    const time = record.duration ? duration(record.duration * 1000) : "< 1 ms";
    const values = [clock(record.start), pathOf(record), statusOf(record.statusCode), time, html("code", {}, id)];
    return { key: id, isChosen: id === chosen, choose: () => choose(id), values };
  });
  show("activations", table([["Start"], ["Name"], ["Status"], ["Duration", "number"], ["Id", "faint"]], rows));
}

function showDetail(record) {
  const result = JSON.stringify(record.response.result, null, 2);
  const lines = record.logs.slice(-MAX_LOG_LINES).map((line) => line.replace(/^\S+T([\d:]+\.\d{3})\d*Z /, "$1 "));
  byId("detail-panel").hidden = false;
  byId("detail-id").textContent = pathOf(record);
  show(
    "detail",
    html("div", {}, statusOf(record.statusCode), " ", html("code", { class: "faint" }, record.activationId)),
    html("h3", {}, lines.length < record.logs.length ? `Log, last ${count(lines.length)} lines (UTC)` : "Log (UTC)"),
    lines.length ? html("pre", { id: "log" }, lines.join("\n")) : note("Empty."),
    html("h3", {}, "Result"),
    html("pre", {}, result.length > MAX_RESULT_CHARS ? `${result.slice(0, MAX_RESULT_CHARS)}…` : result),
  );
}

function showCores(agent) {
  if (!agent) return show("cores", note("No agent answers."));
  const primaries = agent.workloads.filter(({ role }) => role === "primary").map(({ name }) => name);
  const colour = ({ role, owners }) => {
    const index = primaries.indexOf(owners[0]);
    if (index >= 0) return `hsl(${(218 + index * 137) % 360} 65% 52%)`;
    return role === "harvest" ? "var(--tail)" : "var(--faint)";
  };
  const share = (role, percent) => {
    const part = html("span", { class: role });
    part.style.width = `${percent}%`;
    return part;
  };
  const tiles = agent.cores.map((core) => {
    const [primary, harvest] = [core.primary_percent, core.harvest_percent].map(Math.round);
    const owner = core.owners.join(", ") || core.role;
    const tile = html(
      "div",
      { class: "core", title: `${owner} (${core.role}): ${primary}% Primary, ${harvest}% Harvest, on node ${core.node}` },
      html("div", { class: "faint" }, `core ${core.core}`),
      html("div", {}, owner),
      html("div", { class: "use" }, share("primary", primary), share("harvest", harvest)),
    );
    tile.style.setProperty("--owner", colour(core));
    return tile;
  });
  const legend = note("Bars show the owner's use, and then Harvest work's in orange.");
  show("cores", html("div", { class: "core-map" }, tiles), legend, agent.notes.map(note));
}

function showMechanisms({ mechanisms, sandbox, agent }) {
  const wasOpen = [...byId("mechanisms").children].map((item) => item.open);
  const item = (name, tier, label, notes) =>
    html(
      "details",
      { class: "mechanism" },
      html("summary", {}, name, html("span", { class: tier }, label)),
      notes.filter(Boolean).map(note),
    );
  const items = Object.entries(mechanisms).map(([name, finding]) => {
    const tier = name === "lending" && agent ? agent.tier : finding.tier;
    const label = finding.is_used ? tier : `${tier}, not in use`;
    return item(name, tier, label, [finding.reason, finding.fix, finding.scenario && `To simulate it: ${finding.scenario}`, ...finding.warnings]);
  });
  const parts = (isInForce) => sandbox.filter(([, state]) => state === isInForce).map(([name]) => name);
  const missing = parts(false).filter((name) => name !== "landlock");
  const lists = [`In force: ${parts(true).join(", ") || "nothing"}.`, missing.length && `Missing: ${missing.join(", ")}.`];
  items.push(item("sandbox", missing.length ? "bad" : "good", missing.length ? "incomplete" : "whole", lists));
  items.forEach((each, index) => (each.open = wasOpen[index] ?? false));
  show("mechanisms", items);
}
