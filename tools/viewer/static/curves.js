import { chart, colour, draw } from "./charts.js";
import { card, empty, fill, h, number } from "./elements.js";

export function showCurves(view) {
  const grid = h("div.grid");
  const panels = new Map();

  view.follow("/curves", {}, async ({ curves }) => {
    if (!curves.length) return fill(view.root, empty("No learning curves. They come from the ", h("code", "metrics.jsonl"), " of a run folder."));
    if (!grid.isConnected) fill(view.root, grid);
    for (const { name } of curves.filter((curve) => !panels.has(curve.name))) {
      const panel = { plot: chart(210), latest: h("span.push.muted") };
      grid.append(card([h("h2", name), panel.latest], panel.plot));
      panels.set(name, panel);
    }
    for (const { name, steps, values } of curves) {
      const { plot, latest } = panels.get(name);
      fill(latest, number(values.at(-1)));
      const line = {
        x: steps,
        y: values.map((value) => (typeof value === "string" ? null : value)),
        mode: steps.length < 30 ? "lines+markers" : "lines",
        line: { color: colour("accent"), width: 1.75 },
        hovertemplate: "%{y:.5~g} at step %{x:,}<extra></extra>",
      };
      await draw(plot, [line], { x: { title: "steps" }, hovermode: "x" });
    }
  });
}
