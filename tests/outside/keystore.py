"""Opens ours.json with web3.py's own library, and writes a keystore of each kind.

It works in the current folder, whose file `password` holds the password.
"""

import json
from pathlib import Path

from eth_account import Account

password = Path("password").read_text(encoding="utf-8")
key = Account.decrypt(Path("ours.json").read_text(), password)
seen = {"opened": Account.from_key(key).address}
for kdf in ("scrypt", "pbkdf2"):
    account = Account.create()
    keystore = account.encrypt(password, kdf=kdf, iterations=1024)
    Path(f"{kdf}.json").write_text(json.dumps(keystore))
    seen[kdf] = account.address
print(json.dumps(seen))
