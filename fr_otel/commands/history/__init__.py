"""Past runs and the hosts that failed them, read from run folders or Prometheus. There is no database."""
