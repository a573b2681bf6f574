-- Version 1 of the ledger. Amounts are millionths of a USDC, and times are Unix seconds.

CREATE TABLE leases (
    id         TEXT PRIMARY KEY,
    network    TEXT NOT NULL,
    opened_at  INTEGER NOT NULL,
    -- JSON: the channel's configuration, newest voucher and deposit authorizations.
    channel    TEXT NOT NULL,
    -- JSON: what the buyer or the provider keeps of the lease itself.
    record     TEXT NOT NULL,
    -- Null until the chain has settled the lease. The row does not change after that.
    settled_at INTEGER,
    deposited  INTEGER,
    charged    INTEGER,
    refunded   INTEGER
) STRICT;

CREATE INDEX leases_by_settlement ON leases (network, settled_at);

-- What paid requests were answered, so that a repeated request is not paid for twice.
CREATE TABLE answers (
    lease   TEXT NOT NULL REFERENCES leases (id),
    request BLOB NOT NULL,
    header  TEXT NOT NULL,
    body    TEXT NOT NULL,
    UNIQUE (lease, request)
) STRICT;
