"""The ranks' Python stacks as a source: read with py-spy, and turned into what each rank waits in."""
