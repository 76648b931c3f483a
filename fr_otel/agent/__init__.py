"""The process on each node that turns what the hooks send into telemetry. Never imports torch."""
