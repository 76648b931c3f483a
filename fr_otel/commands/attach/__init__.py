"""`fr-otel attach`: a Job from the processes of one that runs without fr-otel."""
