"""`replaystore view`: a read-only JSON API over one store, and the page in `static/` that draws it."""
