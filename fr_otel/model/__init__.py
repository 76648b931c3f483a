"""The records that every stage shares. No logic, no I/O."""
