// The timeline of one run of a workflow.

const MAX_TIMELINE_ROWS = 40;
const KEPT_FATES = ["committed", "skipped"];

function stageBars({ start_us: start, end_us: end, turn_us: turn, fate }, whole) {
  const percent = (time) => `${((100 * time) / whole).toFixed(2)}%`;
  const bar = (kind, from, to) =>
    svg("rect", { class: kind, x: percent(from), width: percent(Math.max(to - from, whole / 400)), height: "100%" });
  if (!KEPT_FATES.includes(fate)) return [bar("squashed", start, end)];
  if (turn === null) return [bar("due", start, end)];
  if (turn < end) return [bar("early", start, turn), bar("due", turn, end)];
  return [bar("waiting", end, turn), bar("early", start, end)];
}

/** Shows the run of the chosen activation, or else the chosen action's latest, or else the latest. */
function showWorkflow(runs, { activation, action }) {
  const run = runs.find(({ id }) => id === activation) ?? runs.find(({ name }) => name === action) ?? runs[0];
  byId("workflow-panel").hidden = !run;
  if (!run) return;
  const whole = Math.max(1, ...run.stages.map((stage) => Math.max(stage.end_us, stage.turn_us ?? 0)));
  const row = (stage) =>
    html(
      "tr",
      {},
      html("td", { title: stage.place ?? "called by a function" }, stage.action),
      html("td", { class: "timeline" }, svg("svg", { width: "100%", height: 12 }, stageBars(stage, whole))),
      html("td", { class: "number" }, duration(stage.end_us - stage.start_us)),
      KEPT_FATES.includes(stage.fate) ? html("td", {}, stage.fate) : html("td", { class: "bad" }, `squashed: ${stage.fate}`),
    );
  const kinds = { due: "in its turn", early: "early", waiting: "waiting for its turn", squashed: "squashed" };
  const legend = Object.entries(kinds).map(([kind, text]) => html("span", { class: kind }, `■ ${text}`));
  const hidden = run.stages.length - MAX_TIMELINE_ROWS;
  byId("workflow-run").textContent = `${run.name} · ${clock(run.start_epoch_ms)} · ${duration(whole)}`;
  show(
    "workflow",
    html("table", {}, html("tbody", {}, run.stages.slice(0, MAX_TIMELINE_ROWS).map(row))),
    hidden > 0 ? note(`And ${hidden} more, which manx workflow trace shows.`) : null,
    html("div", { class: "legend" }, legend),
  );
}
