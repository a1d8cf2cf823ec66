import { chart, colour, draw, histogram } from "./charts.js";
import { card, chip, count, empty, ending, facts, figure, fill, filterForm, go, h, link, number, size, table, url } from "./elements.js";

export function showOverview(view) {
  const { where } = view.query;
  const figures = h("div.figures");
  const [timeline, returns, lengths] = [chart(270), chart(200), chart(200)];
  const [endings, extremes, details] = [h("span.row.push"), h("div"), h("div.grid")];
  const nothing = empty(where ? "No episode matches this filter." : "This store has no episodes yet.");
  const charts = h(
    "div.stack",
    { hidden: true },
    card([h("h2", "Return over time"), h("span.muted", "Click a point to open its episode"), endings], timeline),
    h("div.grid", card("Returns", returns), card("Lengths", lengths), card("Extremes", extremes)),
  );
  nothing.hidden = true;
  fill(view.root, figures, filterForm(view.query), nothing, charts, details);
  const list = (condition) => url("/episodes", { where: where ? `(${where}) and ${condition}` : condition });
  const pick = (field) => (low, high) => go(list(`${low} <= ${field} < ${high}`));

  view.follow("/overview", { where }, async (data) => {
    fill(figures, headline(data.store, data.matched, where));
    fill(details, spacesCard(data.store), tagsCard(data.tags), storageCard(data.store));
    charts.hidden = !data.matched.episodes;
    nothing.hidden = !charts.hidden;
    if (charts.hidden) return;
    const present = Object.entries(data.matched.endings).filter(([, amount]) => amount);
    fill(endings, present.map(([name, amount]) => h("a.muted", { href: list(`ending == "${name}"`) }, ending(name), " ", number(amount))));
    fill(extremes, extremesTable(data.extremes));
    await drawTimeline(timeline, data.timeline);
    await histogram(returns, data.returns, { y: { title: "episodes" } }, pick("return"));
    await histogram(lengths, data.lengths, { y: { title: "episodes" } }, pick("length"));
  });
}

function headline(store, matched, where) {
  const range = (summary) => summary && [number(summary.min), " to ", number(summary.max)];
  const held = store.capacity ? `${Math.floor((100 * store.transitions) / store.capacity)}% of ${number(store.capacity)}` : "no capacity set";
  return [
    figure("Transitions", number(store.transitions), held),
    figure("Episodes", number(matched.episodes), where ? `of ${number(store.episodes)}` : `${number(store.endings.open)} open`),
    figure("Mean return", number(matched.returns?.mean), range(matched.returns)),
    figure("Mean length", number(matched.lengths?.mean), range(matched.lengths)),
    figure("On disk", size(store.bytes_on_disk), `${size(store.raw_bytes)} of raw data`),
  ];
}

function drawTimeline(element, { points, mean }) {
  const crowded = points.length > 300;
  const dots = {
    x: points.map((point) => point.id),
    y: points.map((point) => point.total_reward),
    text: points.map((point) => `${count(point.length, "step")}, ${point.ending}`),
    mode: "markers",
    marker: { size: crowded ? 4.5 : 7, opacity: crowded ? 0.5 : 0.75, color: points.map((point) => point.ending).map(cached(colour)) },
    hovertemplate: "episode %{x:d}<br>return %{y:.5~g}<br>%{text}<extra></extra>",
  };
  const trend = { x: mean.id, y: mean.value, mode: "lines", line: { color: colour("ink"), width: 1.75 }, hoverinfo: "skip" };
  const layout = { x: { title: `episode (the line is the mean of the last ${mean.window})` }, y: { title: "return" } };
  return draw(element, [dots, trend], layout, { click: ({ points: [point] }) => go(`/episodes/${point.x}`) });
}

function cached(lookUp) {
  const known = {};
  return (key) => (known[key] ??= lookUp(key));
}

function extremesTable(extremes) {
  const href = (row) => `/episodes/${row.id}`;
  const columns = [
    ["", (row) => row.why],
    ["episode", (row) => link(href(row), row.id), true],
    ["return", (row) => number(row.total_reward), true],
    ["length", (row) => number(row.length), true],
  ];
  return table(columns, extremes, href);
}

function spacesCard(store) {
  return card("Spaces", facts(Object.entries(store.columns).map(([name, column]) => [name, h("code", column.space)])));
}

function tagsCard(tags) {
  const values = (tag) => [tag.values.map((value) => chip(value, `×${number(value.episodes)}`)), tag.more > 0 && h("span.muted", `and ${number(tag.more)} more`)];
  return card("Tags", tags.length ? facts(tags.map((tag) => [tag.name, values(tag)])) : h("span.muted", "No episode has tags."));
}

function storageCard(store) {
  const sets = store.priority_sets.map((name) => h("a.chip", { href: url("/priorities", { name }) }, name));
  return card(
    "Store",
    facts([
      ["path", store.path],
      ["ever added", count(store.num_added, "transition")],
      store.max_bytes && ["size limit", size(store.max_bytes)],
      ["priority sets", sets.length ? sets : "none"],
      ["snapshots", store.snapshots.length ? store.snapshots.map((label) => chip({ label })) : "none"],
      ["live writers", store.live_writers.length ? `pid ${store.live_writers.join(", ")}` : "none"],
    ]),
  );
}
