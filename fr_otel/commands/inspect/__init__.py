"""`fr-otel inspect`: finding a running job on this host, asking its agents, and showing the replies."""
