// One visit to one URL: its query, its requests and its timers, which all end when the reader moves on.

import { url } from "./elements.js";

const POLL_MILLISECONDS = 2000;

export class View {
  #ended = new AbortController();
  signal = this.#ended.signal;
  query = Object.fromEntries(new URLSearchParams(location.search));
  #saving;

  constructor(root, report) {
    this.root = root;
    this.report = (error) => this.signal.aborted || report(error);
  }

  end() {
    this.#ended.abort();
    clearTimeout(this.#saving);
  }

  async #request(address) {
    const response = await fetch(address, { signal: this.signal });
    const body = await response.text();
    if (!response.ok) throw new Error(body);
    return body;
  }

  async get(path, query) {
    return JSON.parse(await this.#request(url(`/api${path}`, query)));
  }

  // Draws now, and again whenever the answer changes.
  async follow(path, query, draw) {
    let drawn;
    while (!this.signal.aborted) {
      try {
        const body = document.hidden && drawn ? drawn : await this.#request(url(`/api${path}`, query));
        if (body !== drawn) {
          this.report(null);
          await draw(JSON.parse(body));
        }
        drawn = body;
      } catch (error) {
        drawn = undefined;
        this.report(error);
      }
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    }
  }

  // Keeps the address in step with the page. It waits for a pause, because browsers ration history updates.
  remember(changes) {
    Object.assign(this.query, changes);
    clearTimeout(this.#saving);
    this.#saving = setTimeout(() => history.replaceState(null, "", url(location.pathname, this.query)), 150);
  }
}

// Runs one call of `task` at a time. Calls made meanwhile fold into one more, so a fast scrub leaves no backlog.
export function coalesced(task) {
  let running = null;
  let again = false;
  const loop = async () => {
    try {
      while (again) {
        again = false;
        await task();
      }
    } finally {
      running = null;
    }
  };
  return () => {
    again = true;
    return (running ??= loop());
  };
}
