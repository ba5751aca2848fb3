"""Fetches pages in an anyio task group, with at most three requests to a host from all crawlers together.

Usage: AIOLOCKS_URL=redis://localhost python examples/crawler.py PAGE...
"""

import os
import sys

import anyio
import httpx

import aiolocks


async def fetch(locks, http, page):
    async with locks.semaphore(f"host:{httpx.URL(page).host}", 3):
        response = await http.get(page)
    print(response.status_code, page)


async def main(pages):
    async with (
        aiolocks.connect(os.environ["AIOLOCKS_URL"]) as locks,
        httpx.AsyncClient() as http,
        anyio.create_task_group() as tasks,
    ):
        for page in pages:
            tasks.start_soon(fetch, locks, http, page)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1:])
