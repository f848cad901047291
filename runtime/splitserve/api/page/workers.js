// The workers, in a group for each role and revision.

const ROLES = ["prefill", "decode", "unified", null];
const COPY_TIME_MS = 4000; // for which the cards hold still once text in them is selected, such as a pid

let selectedAt = 0;
document.onselectionchange = () => (selectedAt = performance.now());

function showWorkers(container, engines, rates) {
  const hasSelection = !getSelection().isCollapsed && container.contains(getSelection().anchorNode);
  if (hasSelection && performance.now() < selectedAt + COPY_TIME_MS) return;
  const ordered = engines.toSorted(
    (a, b) =>
      ROLES.indexOf(a.role) - ROLES.indexOf(b.role) || a.revision.localeCompare(b.revision) || a.dp_rank - b.dp_rank,
  );
  const groups = Map.groupBy(ordered, (engine) => `${engine.role} ${engine.revision}`);
  container.replaceChildren(...[...groups.values()].map((members) => workerGroup(members, rates)));
  if (!engines.length) container.append(element("p", "", "No worker is running. A request waits for one."));
}

function workerGroup(members, rates) {
  const { role, revision } = members[0];
  const title = role ? role[0].toUpperCase() + role.slice(1) : "Starting";
  const numReady = members.filter((engine) => engine.state === "ready").length;
  const note = `${revision ? `revision ${revision} · ` : ""}${numReady} of ${members.length} ready`;
  return element(
    "div",
    `group ${role ?? "starting"}`,
    element("h3", "", title, element("span", "", note)),
    ...members.map((engine) => workerCard(engine, rates.of(engine))),
  );
}

function workerCard(engine, rate) {
  const state = engine.state === "ready" && engine.load?.is_paused ? "paused" : engine.state;
  const name = engine.dp_rank === null ? "new worker" : `${engine.role}-${engine.dp_rank}`;
  const address = engine.url.replace(/^https?:\/\//, "") + (engine.pid ? ` · pid ${engine.pid}` : "");
  return element(
    "article",
    "worker card",
    element("div", "heading", element("strong", "", name), element("span", `pill ${state}`, state)),
    element("div", "address", address),
    ...(engine.load ? [loadFigures(engine.load, rate), kvMeter(engine.load), transfers(engine.load)] : []),
  );
}

function loadFigures(load, rate) {
  const figures = Object.entries({ running: load.num_running, queued: load.num_queued, "tokens/s": rate });
  const figure = ([label, value]) => element("div", "", element("dt", "", label), element("dd", "", amount(value)));
  return element("dl", "", ...figures.map(figure));
}

function kvMeter(load) {
  const parts = [load.num_used_tokens, load.num_cached_tokens].map((numTokens) => {
    const part = element("i");
    part.style.width = percent(numTokens / load.max_tokens);
    part.style.minWidth = numTokens ? "3px" : "0";
    return part;
  });
  const capacity = load.max_tokens.toLocaleString("en", { notation: "compact" });
  const words = `KV: ${amount(load.num_used_tokens)} in use, ${amount(load.num_cached_tokens)} cached, of ${capacity}`;
  return element("div", "", element("small", "", words), element("div", "meter", ...parts));
}

function transfers(load) {
  const received = Object.entries(load.received_bytes).map(([way, bytes]) => `${size(bytes)} received by ${way}`);
  const parts = [
    load.num_transfers && `${amount(load.num_transfers)} under way`,
    load.num_sent && `${amount(load.num_sent)} sent`,
    ...received,
    load.num_failed_transfers && `${amount(load.num_failed_transfers)} failed`,
  ];
  return element("small", "", `Transfers: ${parts.filter(Boolean).join(", ") || "none"}`);
}
