"""The commands, which `cli.py` lists. Each imports what is slow only when it runs."""
