"""Runs four leases at once through a node, with one stock x402 client, and prints what it saw.

Usage: python stock.py NODE_URL TOKEN KEY SCHEME PROGRAM
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

import httpx
from eth_account import Account
from x402 import x402Client
from x402.extensions.bazaar import with_bazaar
from x402.http import FacilitatorConfig, HTTPFacilitatorClientSync
from x402.http.clients.httpx import wrapHttpxWithPayment
from x402.mechanisms.evm.batch_settlement.client import BatchSettlementEvmScheme
from x402.mechanisms.evm.exact import ExactEvmScheme

SCHEMES = {"batch-settlement": BatchSettlementEvmScheme, "exact": ExactEvmScheme}

node, asset, key, scheme, program = sys.argv[1:]
client = x402Client()
client.register("eip155:*", SCHEMES[scheme](Account.from_key(key)))
client.set_spend_controls({"allowed_assets": [{"network": "eip155:*", "asset": asset}]})
http = wrapHttpxWithPayment(client, timeout=None)
job = {"wasm": {"base64": base64.b64encode(Path(program).read_bytes()).decode()}}


async def call(method, url, token=None, **body):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    answer = await http.request(method, url, headers=headers, json=body or None)
    if not answer.is_success:
        raise RuntimeError(f"{method} {url}: {answer.status_code} {answer.text}")
    is_json = "json" in answer.headers.get("Content-Type", "")
    return answer.json() if is_json else answer.text


async def lease(offer):
    made = await call(
        "POST", offer["lease_url"], offer=offer["id"], seconds=30, job=job
    )
    url, token = f"{offer['lease_url']}/{made['id']}", made["token"]
    # The client deposits five times its first payment, so the last of these needs a top-up.
    for seconds in (30, 30, 300):
        await call("POST", f"{url}/extend", token, seconds=seconds)
    paid_seconds = (await call("GET", url, token))["paid_seconds"]

    while "spinning" not in (log := await call("GET", f"{url}/logs", token)):
        await asyncio.sleep(0.05)

    status = await call("DELETE", url, token)
    while not status.get("receipt"):
        status = await call("GET", f"{url}?wait=30", token)
    return {"paid_seconds": paid_seconds, "log": log, "receipt": status["receipt"]}


async def leases():
    async with http, asyncio.timeout(120):
        quotes = await call("POST", f"{node}/v1/quotes", seconds=30)
        return await asyncio.gather(*(lease(quotes["items"][0]) for _ in range(4)))


def discovered():
    """Counts what the stock discovery client finds, with the node as its facilitator."""
    with httpx.Client(trust_env=False) as direct:
        config = FacilitatorConfig(url=node, http_client=direct)
        bazaar = with_bazaar(HTTPFacilitatorClientSync(config)).extensions.bazaar
        return len(bazaar.list_resources().items)


# Discovery comes first, while every card is free.
print(json.dumps({"discovered": discovered(), "leases": asyncio.run(leases())}))
