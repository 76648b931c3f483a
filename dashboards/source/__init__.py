"""What each dashboard shows. `python -m dashboards.build` turns it into JSON."""
