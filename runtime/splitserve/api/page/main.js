// Asks the server for its state once a second while the page is in view, and for the key if it wants one.

const POLL_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 10000;
const KEY_ITEM = "splitserve-api-key";

class KeyNeeded extends Error {}

async function callServer(path, settings) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...settings, headers });
  if (response.status === 401) throw new KeyNeeded("the server wants an API key");
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.message ?? `status ${response.status}`);
}

const main = document.querySelector("main");
const rates = new Rates();
const plots = new Plots(byId("plots"));
new Chat(callServer);

function showStatus(tint, words) {
  byId("status").className = `pill ${tint}`;
  if (byId("status").textContent !== words) byId("status").textContent = words; // a screen reader says each change
  main.classList.toggle("stale", tint === "unreachable");
}

function showState(state) {
  const isServing = !state.refusal && state.engines.some((engine) => engine.state === "ready");
  showStatus(isServing ? "ready" : "draining", isServing ? "serving" : (state.refusal ?? "waiting for a worker"));
  document.title = state.model ? `${state.model} · Splitserve` : "Splitserve";
  byId("model").textContent = state.model;
  byId("version").textContent = `v${state.version}`;
  const totals = [counted(state.num_open_calls, "open request"), counted(state.num_migrations, "migration")];
  byId("totals").textContent = totals.join(" · ");
  main.classList.toggle("pooling", state.is_pooling);
  rates.update(state.engines);
  plots.update(state, rates);
  showWorkers(byId("workers"), state.engines, rates);
  main.hidden = false;
}

function askForKey() {
  showStatus("starting", "locked");
  if (sessionStorage.getItem(KEY_ITEM)) byId("key-hint").textContent = "The server did not accept that key.";
  sessionStorage.removeItem(KEY_ITEM);
  main.hidden = true;
  byId("key-form").hidden = false;
  byId("key").focus();
  return new Promise((resolve) => {
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY_ITEM, byId("key").value.trim());
      byId("key").value = "";
      byId("key-form").hidden = true;
      resolve();
    };
  });
}

for (;;) {
  try {
    if (!document.hidden) {
      const response = await callServer("ui/state", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
      showState(await response.json());
    }
  } catch (error) {
    if (error instanceof KeyNeeded) {
      await askForKey();
      continue;
    }
    console.warn(error);
    showStatus("unreachable", "no connection");
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
}
