"""Pure: how fast a job goes, where it loses time, and which rank keeps the others waiting."""
