"""The commands. Only `cli` exits."""
