"""Stays under an LLM provider's limits on requests and on tokens. Usage: llm_client.py BASE_URL PROMPT..."""

import asyncio
import sys

import httpx

from tidegate import Concurrent, Limiter

MAX_TOKENS = 500
llm = Limiter({"requests": "500/minute", "tokens": "90000/minute", "calls": Concurrent(8, lease=120)})


async def complete(client: httpx.AsyncClient, prompt: str) -> str:
    estimate = len(prompt) // 3 + MAX_TOKENS  # An estimate that is too high is safe: the rest comes back.
    async with llm.hold(cost={"tokens": estimate}) as ticket:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": MAX_TOKENS}
        answer = (await client.post("/v1/chat/completions", json=body)).raise_for_status().json()
        await llm.settle_async(ticket, {"tokens": answer["usage"]["total_tokens"]})
    return answer["choices"][0]["message"]["content"]


async def main(url: str, *prompts: str) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=100) as client:
        print(*await asyncio.gather(*(complete(client, prompt) for prompt in prompts)), sep="\n")
    print(llm.peek().limits["tokens"].remaining, "tokens left this minute")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
