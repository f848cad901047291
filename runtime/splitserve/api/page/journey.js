// An answer's way through the engines: a lane of time for each engine, and the same in words.

const CACHE_PLACES = { device: "", host: "'s host memory", storage: "'s storage" };

const timeOf = (stage) => duration(stage.ended_s - stage.began_s);

function showJourney(container, journey) {
  container.replaceChildren(lanes(journey.stages), facts(journey));
}

function lanes(stages) {
  const total = Math.max(...stages.map((stage) => stage.ended_s));
  const byEngine = Map.groupBy(stages.filter((stage) => stage.engine), (stage) => stage.engine);
  const bar = (stage) => {
    const made = element("i", stage.name);
    made.style.left = percent(stage.began_s / total);
    made.style.width = percent((stage.ended_s - stage.began_s) / total);
    made.title = `${stage.name}: ${timeOf(stage)}`;
    return made;
  };
  const row = ([name, own]) => [element("span", "", name), element("div", "lane", ...own.map(bar))];
  return element("div", "lanes", ...[...byEngine].flatMap(row));
}

function facts(journey) {
  const rows = [["Cached", "", cacheWords(journey)], ...journey.stages.map(factOf).filter(Boolean)];
  const row = ([label, tint, words]) => [element("dt", tint, label), element("dd", "", words)];
  return element("dl", "facts", ...rows.flatMap(row));
}

function factOf(stage) {
  switch (stage.name) {
    case "prefill":
      return ["Prefilled", stage.name, `on ${stage.engine} in ${timeOf(stage)}`];
    case "transfer":
      return ["Transferred", stage.name, `the KV of ${counted(stage.num_tokens ?? 0, "prompt token")} in ${timeOf(stage)}`];
    case "decode":
      return ["Decoded", stage.name, `${counted(stage.num_tokens, "token")} on ${stage.engine} in ${timeOf(stage)}`];
    case "migration":
      return ["Migrated", stage.name, `to ${stage.engine ?? "no other engine"} in ${timeOf(stage)} (${stage.cause})`];
  }
}

// What the engines had of the prompt when the answer began. KV from a peer was computed for this very request.
function cacheWords({ stages, num_prompt_tokens }) {
  const opening = stages.slice(0, stages.findIndex((stage) => stage.name === "decode") + 1);
  const hits = opening.flatMap(({ engine, cached_tokens }) =>
    Object.entries(CACHE_PLACES)
      .filter(([source]) => cached_tokens?.[source])
      .map(([source, place]) => `${amount(cached_tokens[source])} in ${engine}${place}`),
  );
  const prompt = counted(num_prompt_tokens, "prompt token");
  return hits.length ? `${[...new Set(hits)].join(" and ")}, of ${prompt}` : `none of ${prompt}`;
}
