"""Runs a WASI program on the best offer, and pays for it with the stock x402 client.

It needs USDC, but no ETH and no RPC address.

Usage: AGENT_KEY=0x… python agent.py NODE_URL PROGRAM [ARGS…]
On a devnet, also set AGENT_TOKEN to the token's address: the client knows only real USDC.
"""

import asyncio
import base64
import json
import os
import sys
from pathlib import Path

import httpx
from eth_account import Account
from x402 import x402Client
from x402.http.clients.httpx import wrapHttpxWithPayment
from x402.mechanisms.evm.batch_settlement.client import BatchSettlementEvmScheme

SECONDS = 30  # What each payment buys.


def ok(answer: httpx.Response) -> httpx.Response:
    if not answer.is_success:
        sys.exit(f"{answer.url}: {answer.status_code} {answer.text}")
    return answer


async def create(http: httpx.AsyncClient, node: str, job: dict[str, object]) -> str:
    """Starts the job on the first offer that is still free, and returns the lease's address."""
    quotes = ok(await http.post(f"{node}/v1/quotes", json={"seconds": SECONDS})).json()
    for offer in quotes["items"]:
        body = {"offer": offer["id"], "seconds": SECONDS, "job": job}
        answer = await http.post(offer["lease_url"], json=body)
        if answer.status_code != 409:
            created = ok(answer).json()
            http.headers["Authorization"] = f"Bearer {created['token']}"
            return f"{offer['lease_url']}/{created['id']}"
    sys.exit("no offer is free")


async def main(node: str, program: str, *args: str) -> None:
    client = x402Client()
    account = Account.from_key(os.environ["AGENT_KEY"])
    client.register("eip155:*", BatchSettlementEvmScheme(account))
    if token := os.environ.get("AGENT_TOKEN"):
        client.set_spend_controls(
            {"allowed_assets": [{"network": "eip155:*", "asset": token}]}
        )
    wasm = base64.b64encode(Path(program).read_bytes()).decode()

    # This client answers each 402 with a payment.
    async with wrapHttpxWithPayment(client, timeout=120) as http:
        lease = await create(http, node, {"wasm": {"base64": wasm}, "args": args})

        # Stay paid ahead of the meter until there is a receipt. What is not used is refunded.
        while True:
            status = ok(await http.get(f"{lease}?wait=5")).json()
            if status.get("receipt"):
                break
            ahead = status["paid_seconds"] - status["seconds"]
            if status["state"] != "ended" and ahead < 20:
                answer = await http.post(f"{lease}/extend", json={"seconds": SECONDS})
                if answer.status_code != 409:  # A 409: the job has just ended.
                    ok(answer)

        sys.stderr.buffer.write(ok(await http.get(f"{lease}/logs")).content)
    print(json.dumps(status["receipt"], indent=2))


if __name__ == "__main__":
    if len(sys.argv) < 3 or "AGENT_KEY" not in os.environ:
        sys.exit("usage: AGENT_KEY=0x… agent NODE_URL PROGRAM [ARGS…]")
    asyncio.run(main(*sys.argv[1:]))
