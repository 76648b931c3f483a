"""The Grafana dashboards, and the code that builds their JSON."""
