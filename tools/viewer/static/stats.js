import { card, count, empty, fill, h, link, number, table, url } from "./elements.js";

// Reading every step is too much to repeat every two seconds, so this page waits to be asked.
export async function showStats(view) {
  fill(view.root, empty("Reading every step…"));
  try {
    const report = await view.get("/stats");
    const again = h("button.push", { onclick: () => showStats(view) }, "Read again");
    const example = ({ episode_id: id, t }) => id !== null && [" ", link(url(`/episodes/${id}`, { t }), "Show")];
    const warnings = report.warnings.map((warning) => h("li", warning.message, example(warning)));
    const numeric = (name) => [name, (row) => number(row[name]), true];
    const columns = [["column", (row) => row.name], ...["min", "max", "mean", "std"].map(numeric), ["not finite", (row) => row.not_finite > 0 && h("span.alarm", number(row.not_finite)), true]];
    fill(
      view.root,
      h("div.row", h("span.muted", `${count(report.transitions, "transition")} in ${count(report.episodes, "episode")}`), again),
      card("Warnings", warnings.length ? h("ul", warnings) : h("span.muted", "Nothing looks wrong.")),
      h("div.card", table(columns, report.rows)),
    );
  } catch (error) {
    if (!view.signal.aborted) fill(view.root);
    view.report(error);
  }
}
