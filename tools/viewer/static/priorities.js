import { chart, histogram } from "./charts.js";
import { card, choice, count, empty, figure, fill, go, h, link, number, table, url } from "./elements.js";

export function showPriorities(view) {
  const [figures, top, distribution] = [h("div.figures"), h("div"), chart(420)];
  const href = (row) => url(`/episodes/${row.episode_id}`, { t: row.t });
  const columns = [
    ["episode", (row) => link(href(row), row.episode_id)],
    ["step", (row) => number(row.t), true],
    ["priority", (row) => number(row.priority), true],
    ["probability", (row) => number(row.probability), true],
  ];

  view.follow("/priorities", { name: view.query.name }, ({ names, report }) => {
    if (!report) return fill(view.root, empty("This store has no priority set. A sampler keeps one here when it is given ", h("code", 'Prioritized("name")'), "."));
    if (!figures.isConnected) {
      const chooser = choice("Priority set", names.map((name) => [name, name]), report.name, (name) => go(url("/priorities", { name })));
      const charts = h("div.grid", card("Distribution", distribution), card("Highest priorities", top));
      fill(view.root, h("div.row", h("span.muted", "Priority set"), chooser), figures, charts);
    }
    const share = report.transitions ? `${number((100 * report.effective_sample_size) / report.transitions)}% of ` : "";
    fill(
      figures,
      figure("Effective sample size", number(Math.round(report.effective_sample_size)), share + count(report.transitions, "transition")),
      figure("Median priority", number(report.quantiles["0.5"]), ["mean ", number(report.mean)]),
      figure("Highest priority", number(report.quantiles["1"]), ["99th percentile ", number(report.quantiles["0.99"])]),
    );
    fill(top, table(columns, report.top, href));
    return histogram(distribution, report.histogram, { x: { title: "priority", type: "log", exponentformat: "power", dtick: 1 }, y: { title: "transitions" } });
  });
}
