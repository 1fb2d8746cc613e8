// Draws an action's history. Latency is on a logarithmic scale.

const CHART = { height: 210, left: 52, top: 8, bottom: 20, bars: 30 };
const SHORTEST_SPAN_MS = 60_000;

function scale(from, to, start, end) {
  return (value) => start + ((value - from) / (to - from)) * (end - start);
}

/** The times that the plots cover: as far back as any action has calls. */
function timeRange({ actions, now, slot_ms: slotMs }) {
  const end = now - (now % slotMs) + slotMs;
  const first = Math.min(end - SHORTEST_SPAN_MS, ...actions.flatMap(({ history }) => history[0]?.time ?? []));
  return { start: first, end, slotMs };
}

/** The powers of ten below and above every percentile. */
function decades(history) {
  const low = Math.floor(Math.log10(Math.min(...history.map((point) => point.p50_us))));
  const high = Math.ceil(Math.log10(Math.max(...history.map((point) => point.p99_us))));
  return [low, Math.max(high, low + 1)];
}

/** A line for each percentile, broken where there were no calls. */
function lines(history, slotMs, x, y) {
  return ["p99_us", "p50_us"].map((field) => {
    const steps = history.map((point, index) => {
      const place = `${x(point.time + slotMs / 2).toFixed(1)} ${y(Math.log10(point[field])).toFixed(1)}`;
      return history[index - 1]?.time === point.time - slotMs ? `L${place}` : `M${place}h0`;
    });
    return svg("path", { class: field, d: steps.join("") });
  });
}

function sparkline(history, { start, end, slotMs }) {
  const [width, height] = [110, 22];
  if (history.length === 0) return "";
  const y = scale(...decades(history), height - 2, 2);
  return svg("svg", { width, height, "aria-hidden": true }, lines(history, slotMs, scale(start, end, 0, width), y));
}

function latencyChart(history, { start, end, slotMs }, width) {
  const { height, left, top, bottom, bars } = CHART;
  const [low, high] = decades(history);
  const [x, floor] = [scale(start, end, left, width), height - bottom];
  const y = scale(low, high, floor - bars - 8, top);
  const grid = Array.from({ length: high - low + 1 }, (_, step) => low + step).flatMap((power) => [
    svg("line", { class: "grid", x1: left, x2: width, y1: y(power), y2: y(power) }),
    svg("text", { x: left - 6, y: y(power) + 4, "text-anchor": "end" }, duration(10 ** power)),
  ]);
  const most = Math.max(...history.map((point) => point.calls));
  const bar = (point, field) => {
    const size = point[field] && Math.max(1, (point[field] / most) * bars);
    const { time, calls, errors, p50_us: p50, p99_us: p99 } = point;
    const tip = `${clock(time)}: ${count(calls)} calls, ${count(errors)} failed, p50 ${duration(p50)}, p99 ${duration(p99)}`;
    const place = { x: x(time), y: floor - size, width: Math.max(1, x(time + slotMs) - x(time) - 1), height: size };
    return svg("rect", { class: field, ...place }, svg("title", {}, tip));
  };
  const label = (time, anchor) => svg("text", { x: x(time), y: height - 4, "text-anchor": anchor }, clock(time));
  return svg(
    "svg",
    { width, height, role: "img", "aria-label": "Latency and calls over time" },
    grid,
    history.flatMap((point) => [bar(point, "calls"), bar(point, "errors")]),
    svg("text", { x: left - 6, y: floor - 4, "text-anchor": "end" }, "calls"),
    lines(history, slotMs, x, y),
    [label(start, "start"), label((start + end) / 2, "middle"), label(end, "end")],
  );
}
