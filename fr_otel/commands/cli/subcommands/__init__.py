"""One module a subcommand. Each imports what is slow to load inside its `run`."""
