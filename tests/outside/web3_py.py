"""Uses a devnet through web3.py, and prints what it saw.

Usage: python web3_py.py RPC TOKEN
"""

import json
import sys

from web3 import Web3
from web3.exceptions import ContractLogicError
from web3.middleware import SignAndSendRawMiddlewareBuilder


def function(name, inputs, output):
    return {
        "type": "function",
        "name": name,
        "inputs": [{"name": "", "type": kind} for kind in inputs],
        "outputs": [{"name": "", "type": output}],
    }


rpc, address = sys.argv[1:]
web3 = Web3(Web3.HTTPProvider(rpc))
admin = web3.eth.account.from_key(Web3.keccak(text="gpumart devnet admin"))
web3.middleware_onion.inject(SignAndSendRawMiddlewareBuilder.build(admin), layer=0)
web3.eth.default_account = admin.address
abi = [
    function("mint", ["address", "uint256"], "bool"),
    function("transfer", ["address", "uint256"], "bool"),
    function("balanceOf", ["address"], "uint256"),
]
token = web3.eth.contract(address, abi=abi).functions

sent = token.mint(admin.address, 42).transact()
receipt = web3.eth.wait_for_transaction_receipt(sent)
block = web3.eth.get_block(receipt.blockHash, full_transactions=True)
logs = web3.eth.get_logs({"fromBlock": 0, "address": address})
try:
    token.transfer(address, 43).call()
    reverted = False
except ContractLogicError:
    reverted = True

seen = {
    "balance": token.balanceOf(admin.address).call(),
    "logged": [int.from_bytes(log.data, "big") for log in logs],
    "in_block": block.transactions[0].hash == sent,
    "reverted": reverted,
}
print(json.dumps(seen))
