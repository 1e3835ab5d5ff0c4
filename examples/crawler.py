"""Fetches pages in four processes, which together keep to 10 a second for each host and all heed `Retry-After`.

Usage: crawler.py URL...
"""

import functools
import sys
from concurrent.futures import ProcessPoolExecutor

import httpx

from tidegate import Limiter, TokenBucket
from tidegate.clients.httpx import Transport


@functools.cache
def client() -> httpx.Client:
    polite = Limiter(TokenBucket("10/s", burst=1), store="sqlite:///crawler.db", name="crawler")
    return httpx.Client(transport=Transport(polite, resend=2), follow_redirects=True)


def fetch(url: str) -> str:
    return f"{client().get(url).status_code} {url}"


if __name__ == "__main__":
    with ProcessPoolExecutor(4) as pool:
        print(*pool.map(fetch, sys.argv[1:]), sep="\n")
