// Asks for a key, and keeps the panels current. The key lives only in this variable.

const REFRESH_MS = 2000;
const PATIENCE_MS = 15_000;
const RECORDS = "api/v1/namespaces/_/activations";
const RUNS = "manx/v1/workflows/runs?limit=30";

let session = null;

async function get(path, { key }) {
  const headers = { Authorization: `Basic ${btoa(key)}` };
  const options = { headers, credentials: "omit", cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) };
  const response = await fetch(new URL(`/${path}`, location.href), options);
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

function setSession(next) {
  session = next;
  document.querySelector("main").hidden = byId("sign-out").hidden = byId("detail-panel").hidden = true;
  byId("sign-in").hidden = false;
  byId("key").value = byId("identity").textContent = byId("problem").textContent = "";
}

function complain(error) {
  if (error.status === 401) setSession(null);
  byId("problem").textContent = error.status ? error.message : "The node does not answer.";
}

function chooseAction(name) {
  session.action = session.action === name ? null : name;
  refresh();
}

async function chooseActivation(id) {
  const asked = session;
  asked.activation = id;
  refresh();
  try {
    const record = await get(`${RECORDS}/${id}`, asked);
    if (session === asked && asked.activation === id) showDetail(record);
  } catch (error) {
    complain(error);
  }
}

function render(overview, records, runs) {
  byId("sign-in").hidden = true;
  document.querySelector("main").hidden = byId("sign-out").hidden = false;
  byId("problem").textContent = "";
  byId("identity").textContent = `${overview.node} · ${overview.namespace} · ${overview.release}`;
  for (const panel of document.querySelectorAll(".machine")) panel.hidden = !overview.machine;
  showLatency(overview, session.action);
  showActions(overview, session.action, chooseAction);
  showPower(overview);
  showWorkflow(runs, session);
  // Rows must not move from under the pointer.
  const filter = `${session.action} ${session.activation}`;
  if (!byId("activations").matches(":hover") || session.shown !== filter) {
    showActivations(records, session.activation, chooseActivation);
  }
  session.shown = filter;
  if (overview.machine) {
    showCores(overview.machine.agent);
    showMechanisms(overview.machine);
  }
}

async function refresh() {
  if (!session) return;
  const [asked, action] = [session, session.action];
  try {
    const list = `${RECORDS}?limit=30&name=${encodeURIComponent(action ?? "")}`;
    const answers = await Promise.all(["manx/v1/overview", list, RUNS].map((path) => get(path, asked)));
    if (session === asked && asked.action === action) render(...answers);
  } catch (error) {
    if (session === asked) complain(error);
  }
}

async function keepRefreshing() {
  if (!document.hidden) await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.replace(/[^!-~]/g, "");
  setSession({ key, action: null, activation: null });
  refresh();
});
byId("sign-out").addEventListener("click", () => setSession(null));
keepRefreshing();
