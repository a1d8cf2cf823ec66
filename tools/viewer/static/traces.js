// An episode's columns over its steps. The charts share one zoom and one cursor.

import { chart, colour, draw, PALETTE } from "./charts.js";
import { card, choice, fill, h } from "./elements.js";
import { coalesced } from "./view.js";

const MARGIN = { l: 52, r: 10, t: 4, b: 22 };

export class Traces {
  element = h("div.stack.traces");
  #view;
  #id;
  #onpick;
  #episode;
  #step = 0;
  #range = [0, 1];
  #panels = new Map();
  #load = coalesced(() => this.#fetchAndDraw());

  constructor(view, id, onpick) {
    this.#view = view;
    this.#id = id;
    this.#onpick = onpick;
  }

  update(episode) {
    this.#episode = episode;
    return this.#load();
  }

  mark(step) {
    this.#step = step;
    const share = (step - this.#range[0]) / (this.#range[1] - this.#range[0]);
    for (const { cursor } of this.#panels.values()) {
      cursor.hidden = share < 0 || share > 1;
      cursor.style.left = `calc(${MARGIN.l}px + ${share} * (100% - ${MARGIN.l + MARGIN.r}px))`;
    }
  }

  #change(query) {
    this.#view.remember(query);
    this.#load().catch(this.#view.report);
  }

  async #fetchAndDraw() {
    const { from, to, ...rest } = this.#view.query;
    const dimensions = Object.fromEntries(Object.entries(rest).filter(([key]) => key.startsWith("dim:")));
    const { start, stop, traces } = await this.#view.get(`/episodes/${this.#id}/traces`, { from, to, ...dimensions });
    const padding = Math.max(0.25, (stop - start) / 200);
    this.#range = [start - padding, stop + padding];
    for (const trace of traces) {
      if (!this.#panels.has(trace.name)) this.#panels.set(trace.name, this.#addPanel(trace));
      await this.#draw(this.#panels.get(trace.name), trace);
    }
    this.mark(this.#step);
  }

  #addPanel(trace) {
    const panel = { plot: chart(trace.dimensions > 1 ? 170 : 104), cursor: h("div.cursor", { hidden: true }), keys: h("span.row.push"), off: new Set() };
    const groups = [];
    for (let first = 0; first < trace.dimensions; first += trace.at_once) {
      groups.push([first, `${first}–${Math.min(first + trace.at_once, trace.dimensions) - 1} of ${trace.dimensions}`]);
    }
    const chooser = groups.length > 1 && choice("Dimensions", groups, trace.first, (first) => this.#change({ [`dim:${trace.name}`]: first }));
    this.element.append(card([h("h2", trace.name), chooser, panel.keys], h("div.plot", panel.plot, panel.cursor)));
    return panel;
  }

  #draw(panel, trace) {
    const key = (line, index) => {
      const onclick = () => {
        if (!panel.off.delete(line.label)) panel.off.add(line.label);
        this.#draw(panel, trace);
      };
      const element = h("button.key.dot", { onclick, ariaPressed: String(!panel.off.has(line.label)) }, line.label);
      element.style.setProperty("--dot", PALETTE[index % PALETTE.length]);
      return element;
    };
    const faults = [...new Set(trace.lines.flatMap((line) => line.t.filter((_, index) => typeof line.values[index] === "string")))].sort((a, b) => a - b);
    const warning = faults.length > 0 && h("button.key", { onclick: () => this.#onpick(faults[0]) }, h("span.alarm", `not finite at step ${faults[0]}`));
    fill(panel.keys, warning, trace.dimensions > 1 && trace.lines.map(key));

    const lines = trace.lines.map((line, index) => ({
      x: line.t,
      y: line.values.map((value) => (typeof value === "string" ? null : value)),
      name: line.label, // only ever indices
      visible: !panel.off.has(line.label),
      mode: line.t.length < 40 ? "lines+markers" : "lines",
      marker: { size: 4 },
      line: { width: 1.4, shape: trace.discrete ? "hvh" : "linear", color: PALETTE[index % PALETTE.length] },
      hovertemplate: `${line.label} %{y:.5~g}<extra></extra>`,
    }));
    const crosses = { x: faults, y: faults.map(() => 0), yaxis: "y2", mode: "markers", marker: { symbol: "x", color: colour("alarm") }, hoverinfo: "none" };
    const layout = {
      margin: MARGIN,
      x: { range: [...this.#range], hoverformat: "d", tickformat: ",d", ...wholeTicks(this.#range[1] - this.#range[0]) },
      y: { fixedrange: true, nticks: 5, ...(trace.discrete && wholeTicks(spread(lines), 4)) },
      yaxis2: { overlaying: "y", visible: false, fixedrange: true },
      hovermode: "x unified",
      uirevision: undefined,
    };
    const events = { click: ({ points }) => this.#onpick(points[0].x), relayout: (change) => this.#zoom(change) };
    return draw(panel.plot, [...lines, crosses], layout, events);
  }

  #zoom(change) {
    if (change["xaxis.autorange"]) this.#change({ from: null, to: null });
    else if ("xaxis.range[0]" in change) this.#change({ from: Math.floor(change["xaxis.range[0]"]), to: Math.ceil(change["xaxis.range[1]"]) });
  }
}

const wholeTicks = (span, most = 12) => (span <= most ? { dtick: 1 } : {});

function spread(lines) {
  const values = lines.flatMap((line) => line.y);
  return Math.max(...values) - Math.min(...values);
}
