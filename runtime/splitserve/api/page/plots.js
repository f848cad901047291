// The live plots. The server sends counts since its start, and a point is the change between two of them.

const WINDOW_S = 60;

class Plot {
  // A value of null is a second in which nothing was measured, and leaves a gap.
  constructor({ title, tint, format }) {
    Object.assign(this, { format, points: [] });
    this.value = element("strong", "", "–");
    this.peak = element("small");
    this.paths = Object.fromEntries(
      ["grid", "area", "curve", "dots", "marks"].map((name) => [name, shape("path", { class: name })]),
    );
    this.paths.grid.setAttribute("d", `M0 0H${WINDOW_S}M0 50H${WINDOW_S}M0 100H${WINDOW_S}`);
    const drawing = shape("svg", { viewBox: `0 0 ${WINDOW_S} 100`, preserveAspectRatio: "none", "aria-hidden": true });
    drawing.append(...Object.values(this.paths));
    this.element = element(
      "figure",
      `plot card ${tint}`,
      element("figcaption", "", title),
      element("div", "heading", this.value, this.peak),
      drawing,
      element("div", "heading", element("small", "", "1 min ago"), element("small", "", "now")),
    );
  }

  add(now, value, migrationTimes) {
    this.points = [...this.points.filter((point) => point.at > now - WINDOW_S), { at: now, value }];
    const measured = this.points.filter((point) => point.value !== null);
    const peak = Math.max(0, ...measured.map((point) => point.value));
    const x = (at) => (WINDOW_S - (now - at)).toFixed(1);
    const place = (point) => `${x(point.at)} ${(100 - (100 * point.value) / (peak || 1)).toFixed(1)}`;
    const runs = runsOf(this.points);
    const curve = (run) => `M${run.map(place).join("L")}`;
    this.draw("curve", runs.map(curve));
    this.draw("area", runs.map((run) => `${curve(run)}V100H${x(run[0].at)}Z`));
    this.draw("dots", runs.filter((run) => run.length === 1).map((run) => `${curve(run)}h0`));
    this.draw("marks", migrationTimes.map((at) => `M${x(at)} 0V100`));
    this.value.textContent = measured.length ? this.format(measured.at(-1).value) : "–";
    this.peak.textContent = peak ? `peak ${this.format(peak)}` : "";
  }

  draw(name, pieces) {
    this.paths[name].setAttribute("d", pieces.join(""));
  }
}

function runsOf(points) {
  const runs = [[]];
  for (const point of points) point.value === null ? runs.push([]) : runs.at(-1).push(point);
  return runs.filter((run) => run.length);
}

// Each engine's tokens per second, between two of its own heartbeats. Those do not come in step with our questions.
class Rates {
  byEngine = new Map();

  update(engines) {
    const entries = engines.filter((engine) => engine.load?.clock_s).map(({ id, load }) => {
      const last = this.byEngine.get(id);
      if (last && load.clock_s <= last.load.clock_s) return [id, last];
      const numTokens = last && load.num_tokens - last.load.num_tokens;
      return [id, { load, rate: last ? numTokens / (load.clock_s - last.load.clock_s) : 0 }];
    });
    this.byEngine = new Map(entries);
  }

  of(engine) {
    return this.byEngine.get(engine.id)?.rate ?? 0;
  }
}

// The title of the throughput, and those of the latencies by their names in the state.
const GENERATING = {
  throughput: "Generated tokens per second, on all workers",
  latencies: { first_token: "Time to first token, mean", next_token: "Time per token, mean" },
};
const POOLING = {
  throughput: "Prompt tokens per second, on all workers",
  latencies: { whole_answer: "Time per prompt, mean" },
};
const LATENCY_TINTS = ["prefill", "transfer"];

class Plots {
  migrationTimes = [];
  last = null;

  constructor(container) {
    this.container = container;
  }

  update(state, rates) {
    if (state.is_pooling !== this.last?.is_pooling) this.layOut(state.is_pooling ? POOLING : GENERATING);
    const now = performance.now() / 1000;
    const last = this.last?.server_id === state.server_id ? this.last : state;
    this.migrationTimes = this.migrationTimes.filter((at) => at > now - WINDOW_S);
    if (state.num_migrations > last.num_migrations) this.migrationTimes.push(now);
    this.throughput.add(now, sum(state.engines.map((engine) => rates.of(engine))), this.migrationTimes);
    for (const { name, plot } of this.latencies) plot.add(now, meanBetween(last[name], state[name]), this.migrationTimes);
    this.last = state;
  }

  layOut({ throughput, latencies }) {
    this.throughput = new Plot({ title: throughput, tint: "decode", format: amount });
    this.latencies = Object.entries(latencies).map(([name, title], index) => ({
      name,
      plot: new Plot({ title, tint: LATENCY_TINTS[index], format: duration }),
    }));
    this.container.replaceChildren(this.throughput.element, ...this.latencies.map(({ plot }) => plot.element));
  }
}

function meanBetween([countBefore, sumBefore], [count, total]) {
  return count > countBefore ? (total - sumBefore) / (count - countBefore) : null;
}
