"""Where snapshots are kept and read from: run folders, dump files and Prometheus."""
