import { button, chip, count, empty, ending, fill, filterForm, h, link, number, table, url } from "./elements.js";

export function showEpisodes(view) {
  const { where, sort = "id", order = "descending", page } = view.query;
  const results = h("div.stack");
  fill(view.root, filterForm(view.query), results);
  const here = (changes) => url("/episodes", { ...view.query, ...changes });
  // The episode page steps through this same list.
  const href = (episode) => url(`/episodes/${episode.id}`, { where, sort, order });

  const heading = (label, field) => {
    const active = field === sort;
    const next = active && order === "ascending" ? "descending" : "ascending";
    const arrow = active && (order === "ascending" ? " ↑" : " ↓");
    return h("a", { href: here({ sort: field, order: next, page: null }), ariaCurrent: active ? "true" : null }, label, arrow);
  };

  view.follow("/episodes", { where, sort, order, page }, (data) => {
    if (!data.matched) return fill(results, empty(where ? "No episode matches this filter." : "This store has no episodes yet."));
    const some = (field) => data.episodes.some((episode) => episode[field]);
    const tagColumn = ({ name, field }) => [heading(name, field), (episode) => Object.hasOwn(episode.tags, name) && chip(episode.tags[name])];
    const columns = [
      [heading("episode", "id"), (episode) => link(href(episode), episode.id)],
      [heading("return", "return"), (episode) => number(episode.total_reward), true],
      [heading("length", "length"), (episode) => number(episode.length), true],
      some("first_step") && [heading("evicted steps", "first_step"), (episode) => number(episode.first_step), true],
      [heading("ending", "ending"), (episode) => ending(episode.ending)],
      some("seed") && [heading("seed", "seed"), (episode) => episode.seed, true],
      some("group") && [heading("group", "group"), (episode) => episode.group],
      ...data.tags.map(tagColumn),
    ];
    const turn = (to, label) => button(to >= 1 && to <= data.pages && to !== data.page && here({ page: to }), label);
    const pager = h(
      "div.row",
      h("span.muted", { id: "matched" }, where && `${number(data.matched)} of `, count(data.total, "episode")),
      h("span.push.muted", `page ${number(data.page)} of ${number(data.pages)}`),
      [turn(1, "First"), turn(data.page - 1, "Previous"), turn(data.page + 1, "Next"), turn(data.pages, "Last")],
    );
    fill(results, pager, h("div.card", table(columns.filter(Boolean), data.episodes, href)));
  });
}
