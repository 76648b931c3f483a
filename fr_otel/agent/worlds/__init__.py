"""The other worlds of the run: finding them, and telling each other a small state."""
