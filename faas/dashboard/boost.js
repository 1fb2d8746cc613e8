// Boosts, within the power panel.

const MAX_BOOST_ROWS = 8;

function timeLeft(seconds) {
  const [unit, size] = seconds < 120 ? ["s", 1] : seconds < 7200 ? ["min", 60] : ["h", 3600];
  return `${Math.floor(Math.max(seconds, 0) / size)} ${unit}`;
}

function boostPower({ draw, share, grants, refusals, signals, lifetime }) {
  const drawn = draw ? watts(draw[0]) : "No reading";
  const headline = html("div", {}, html("strong", {}, "Boosts"), ` ${drawn} of ${share ? `a share of ${share[0]} W` : "no share"}`);
  const granted = grants.map((grant) => [grant.workload, html("span", { class: "good" }, `${grant.khz / 1000} MHz on ${grant.cores}`)]);
  const refused = refusals.map(({ workload, why, ended_seconds_ago: ago }) => [
    workload,
    html("span", { class: ago === null ? "bad" : "faint" }, `refused${ago === null ? "" : ` ${timeLeft(ago)} ago`}: ${why}`),
  ]);
  const rows = [...granted, ...refused].slice(0, MAX_BOOST_ROWS);
  const worn = lifetime?.budgets[0];
  return [
    headline,
    rows.length ? plainTable(["Workload", "Boost"], rows) : note("Nothing wants a boost."),
    signals.length ? note(`Scaling out: ${signals.map((signal) => signal.workload).join(", ")}.`) : null,
    worn ? note(`The most worn core has ${timeLeft(worn.left_seconds)} left of ${timeLeft(lifetime.weekly_seconds)} a week.`) : null,
  ].filter((part) => part !== null);
}
