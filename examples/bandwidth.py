"""Downloads two files over a link of 10 MB/s. Video is sure of 8, and bulk takes whatever video leaves.

Usage: bandwidth.py VIDEO_URL BULK_URL
"""

import asyncio
import sys
import time

import httpx

from tidegate import Hierarchy, Share
from tidegate.shaping import Shaper

link = Hierarchy(
    {
        "link": Share("10MB/s"),
        "video": Share("8MB/s", ceil="10MB/s", parent="link"),
        "bulk": Share("2MB/s", ceil="10MB/s", parent="link", priority=1),
    }
)


async def download(client: httpx.AsyncClient, share: str, url: str) -> None:
    size, start = 0, time.monotonic()
    async with client.stream("GET", url) as response:
        async for piece in Shaper(link, key=share).chunks_async(response.aiter_raw()):
            size += len(piece)
    print(f"{share}: {size} bytes at {size / (time.monotonic() - start) / 1e6:.1f} MB/s")


async def main(video: str, bulk: str) -> None:
    async with httpx.AsyncClient() as client:
        await asyncio.gather(download(client, "bulk", bulk), download(client, "video", video))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
