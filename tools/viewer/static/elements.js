// Builds the page from nodes. Strings only ever become text nodes, so nothing from a store is read as HTML.

export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (content[0]?.constructor === Object) Object.assign(element, content.shift());
  return fill(element, content);
}

export function fill(element, ...content) {
  element.replaceChildren(...content.flat(Infinity).filter((each) => each !== null && each !== undefined && each !== false));
  return element;
}

export function url(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value || value === 0)).toString();
  return search ? `${path}?${search}` : path;
}

export function go(href) {
  history.pushState(null, "", href);
  dispatchEvent(new PopStateEvent("popstate"));
}

export const link = (href, ...content) => h("a", { href }, content);
export const button = (href, label) => (href ? h("a.button", { href }, label) : h("span.button", label));
export const card = (title, ...content) => h("section.card", h("div.row", typeof title === "string" ? h("h2", title) : title), content);
export const empty = (...content) => h("div.card.empty", content);
export const ending = (name) => h(`span.dot.${name}`, name);
export const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
export const figure = (label, value, note) => h("div.card", h("span.muted", label), h("strong", value), h("span.muted", note));
export const facts = (pairs) => h("dl", pairs.filter(Boolean).map(([name, value]) => [h("dt", { title: name }, name), h("dd", value)]));

// The server spells NaN and the infinities as strings.
export function number(value) {
  if (value === null || value === undefined) return "–";
  if (typeof value === "string") return h("span.alarm", value);
  if (typeof value === "boolean") return String(value);
  const magnitude = Math.abs(value);
  if (magnitude >= 1e12 || (magnitude < 1e-4 && value !== 0)) return value.toExponential(3);
  const digits = magnitude >= 1e4 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: magnitude >= 1000 ? 5 : 4 };
  return value.toLocaleString("en", digits);
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function chip({ label, where }, note) {
  const content = [label, note && h("span.muted", ` ${note}`)];
  return where ? h("a.chip", { href: url("/episodes", { where }), title: label }, content) : h("span.chip", { title: label }, content);
}

// columns: [heading, cell(row), numeric]. With `href`, a click anywhere on a row follows it.
export function table(columns, rows, href) {
  const kind = (numeric) => (numeric ? ".number" : "");
  const line = (row) => {
    const cells = columns.map(([, cell, numeric]) => h(`td${kind(numeric)}`, cell(row)));
    const onclick = (event) => event.target.closest("a") || String(getSelection()) || go(href(row));
    return href ? h("tr.linked", { onclick }, cells) : h("tr", cells);
  };
  const head = h("thead", h("tr", columns.map(([heading, , numeric]) => h(`th${kind(numeric)}`, heading))));
  return h("div.scroll", h("table", head, h("tbody", rows.map(line))));
}

export function choice(label, options, chosen, onchoose) {
  const items = options.map(([value, name]) => h("option", { value, selected: String(value) === String(chosen) }, name));
  return h("select", { ariaLabel: label, onchange: (event) => onchoose(event.target.value) }, items);
}

export function filterForm(query) {
  const placeholder = 'Filter, such as  return > 100 and tags.run == "a"';
  const input = h("input", { type: "search", value: query.where ?? "", placeholder, ariaLabel: "Filter", spellcheck: false });
  const onsubmit = (event) => {
    event.preventDefault();
    go(url(location.pathname, { ...query, where: input.value.trim(), page: null }));
  };
  return h("form.row", { onsubmit }, input, h("button", "Filter"));
}
