"""Spans, metrics and logs, and their way out."""
