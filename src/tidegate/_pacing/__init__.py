"""Waiting. Each flow is one coroutine, which a task awaits and a thread runs with `finish`."""
