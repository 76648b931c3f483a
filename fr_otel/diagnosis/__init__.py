"""Pure: rank snapshots to a verdict, and a verdict to words."""
