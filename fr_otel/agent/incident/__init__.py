"""What the agent does about trouble: it tells the job's log, and saves the evidence."""
