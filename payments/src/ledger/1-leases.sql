-- Version 1 of the ledger. Amounts are millionths of a USDC, and times are Unix seconds.

CREATE TABLE leases (
    id         TEXT PRIMARY KEY,
    network    TEXT NOT NULL,
    opened_at  INTEGER NOT NULL,
    -- JSON: the channel's configuration, newest voucher and deposit authorizations.
    channel    TEXT NOT NULL,
    -- JSON: what the buyer or the provider keeps of the lease itself.
    record     TEXT NOT NULL,
    -- Null until the chain has settled the lease.
    settled_at INTEGER,
    deposited  INTEGER,
    charged    INTEGER,
    refunded   INTEGER,
    -- Whether the settlement has outlasted any reorganisation. The row then never changes.
    is_final   INTEGER NOT NULL
) STRICT;

CREATE INDEX leases_by_settlement ON leases (network, settled_at);
CREATE INDEX leases_by_finality ON leases (network, is_final);

-- What paid requests were answered, so that a repeated request is not paid for twice.
CREATE TABLE answers (
    lease   TEXT NOT NULL REFERENCES leases (id),
    request BLOB NOT NULL,
    header  TEXT NOT NULL,
    body    TEXT NOT NULL,
    UNIQUE (lease, request)
) STRICT;

-- Which lease each `exact` payment belongs to.
CREATE TABLE transfers (
    payer BLOB NOT NULL,
    nonce BLOB NOT NULL,
    lease TEXT NOT NULL REFERENCES leases (id),
    PRIMARY KEY (payer, nonce)
) STRICT;

-- Each transaction's gas, or a lease's share of it.
CREATE TABLE gas (
    lease TEXT NOT NULL REFERENCES leases (id),
    wei   INTEGER NOT NULL
) STRICT;
