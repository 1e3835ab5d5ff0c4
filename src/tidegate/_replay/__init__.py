"""Runs recorded traffic through limiters, to show what they would have done."""
