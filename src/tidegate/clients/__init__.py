"""Pacing for HTTP clients: `tidegate.clients.httpx`, `.requests` and `.aiohttp`."""
