"""The `fr-otel` command: one module a subcommand. The only place that exits."""
