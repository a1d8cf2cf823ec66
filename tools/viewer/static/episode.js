import { button, chip, count, ending, fill, go, h, number, url } from "./elements.js";
import { Player } from "./player.js";
import { Traces } from "./traces.js";

export function showEpisode(view, id) {
  const { where, sort, order } = view.query;
  const list = { where, sort, order };
  const heading = h("div.row");
  const traces = new Traces(view, id, (step) => player.seek(step));
  const player = new Player(view, id, (step) => traces.mark(step));
  const body = h("div.episode", { hidden: true }, player.element, traces.element);
  fill(view.root, heading, body);
  let [previous, next, extent] = [];

  const onkeydown = (event) => {
    const to = { "[": previous, "]": next }[event.key];
    if (to && !event.metaKey) go(to);
  };
  document.addEventListener("keydown", onkeydown, { signal: view.signal });

  view.follow(`/episodes/${id}`, list, async (episode) => {
    [previous, next] = [episode.previous, episode.next].map((other) => other !== null && url(`/episodes/${other}`, list));
    const notes = [
      count(episode.length, "step"),
      episode.first_step > 0 && `the first ${number(episode.first_step)} evicted`,
      episode.seed && `seed ${episode.seed}`,
      episode.group && `group ${episode.group}`,
    ];
    fill(
      heading,
      h("h1", `Episode ${episode.id}`),
      ending(episode.ending),
      h("span", "return ", h("strong", number(episode.total_reward))),
      h("span.muted", notes.filter(Boolean).join(" · ")),
      Object.entries(episode.tags).map(([name, tag]) => chip({ ...tag, label: `${name}: ${tag.label}` })),
      h("span.push"),
      [button(previous, "Previous"), button(next, "Next")],
    );
    body.hidden = false;
    const held = `${episode.first_step} ${episode.length} ${episode.priorities}`;
    if (held === extent) return;
    player.update(episode);
    await traces.update(episode);
    extent = held;
  });
}
