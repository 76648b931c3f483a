"""Pure: the bytes of a Flight Recorder dump to records, and the cursor over its ring."""
