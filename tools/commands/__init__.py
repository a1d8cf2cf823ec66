"""The commands. Each module has a `register(app)`, and imports what is slow only inside a command."""
