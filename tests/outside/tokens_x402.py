"""Buys short calls on one tab, 16 at a time, with the stock OpenAI and x402 clients.

Usage: python tokens_x402.py GATEWAY_URL TOKEN_ADDRESS PRIVATE_KEY MODEL CALLS

It prints the sum of their usage, and what the tab was charged.
"""

import asyncio
import json
import sys
from collections import Counter

import httpx
from eth_account import Account
from openai import AsyncOpenAI
from x402 import x402Client
from x402.http.clients.httpx import wrapHttpxWithPayment
from x402.mechanisms.evm.batch_settlement.client import BatchSettlementEvmScheme

gateway, asset, key, model, calls = sys.argv[1:]
payer = x402Client()
payer.register("eip155:*", BatchSettlementEvmScheme(Account.from_key(key)))
payer.set_spend_controls({"allowed_assets": [{"network": "eip155:*", "asset": asset}]})

# Each offer's base URL names a fresh tab, which the first call opens.
offers = httpx.get(f"{gateway}/v1/token-offers", params={"model": model})
offer = offers.raise_for_status().json()["items"][0]
client = AsyncOpenAI(
    base_url=offer["base_url"],
    api_key="unused",
    http_client=wrapHttpxWithPayment(payer),
)
sums, numbers = Counter(), iter(range(int(calls)))


async def call(number):
    messages = [{"role": "user", "content": f"Tell me about the number {number}."}]
    stream = number % 2 == 1
    answer = await client.chat.completions.create(
        model=model, messages=messages, max_tokens=4, temperature=0, stream=stream
    )
    parts = [part async for part in answer] if stream else [answer]
    choices = [choice for part in parts for choice in part.choices]
    assert any((it.delta if stream else it.message).content for it in choices), parts
    assert any(it.finish_reason for it in choices), parts
    usage = parts[-1].usage
    sums.update(
        calls=1,
        input_tokens=usage.prompt_tokens,
        cached_tokens=usage.prompt_tokens_details.cached_tokens,
        output_tokens=usage.completion_tokens,
    )


async def work():
    for number in numbers:
        await call(number)


async def main():
    async with client:
        await asyncio.gather(*(work() for _ in range(16)))


asyncio.run(main())
# This has the rest of the deposit refunded now, and not only once the tab has been idle.
closed = httpx.delete(offer["base_url"].removesuffix("/v1"), timeout=60)
charged = closed.raise_for_status().json()["charged"]
print(json.dumps({"provider": offer["provider"], **sums, "charged": charged}))
