"""Limiting HTTP requests, with no framework: who is asking, what to charge, and what to answer."""
