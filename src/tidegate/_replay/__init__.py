"""Runs recorded traffic through limiters, to show what they would have done.

A file's `lines` lose any prefix. `recognise` picks one of the `formats`, which splits them, or has `records` do so.
The `reader` takes `times` and clients from the wanted `columns`. `measure` or `policies` replays them for a `report`.
"""
