"""The part that runs inside a rank. Standard library and torch only."""
