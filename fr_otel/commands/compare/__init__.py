"""What changed between two runs: the step time, its parts, and what they ran on."""
