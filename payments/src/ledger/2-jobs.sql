-- Version 2 adds a buyer's jobs.

CREATE TABLE jobs (
    id           TEXT PRIMARY KEY,
    network      TEXT NOT NULL,
    name         TEXT,
    submitted_at INTEGER NOT NULL,
    -- JSON: what was fixed at its submission. It holds no secret.
    header       TEXT NOT NULL,
    -- Null until the job has ended, and all of its leases are settled.
    closed_at    INTEGER
) STRICT;

CREATE INDEX jobs_by_closing ON jobs (network, closed_at);
CREATE INDEX jobs_by_name ON jobs (network, name);

-- Each job's journal. Rows are only added, and a job's state is what they come to, in order.
CREATE TABLE job_entries (
    number INTEGER PRIMARY KEY,
    job    TEXT NOT NULL REFERENCES jobs (id),
    at     INTEGER NOT NULL,
    entry  TEXT NOT NULL
) STRICT;

CREATE INDEX job_entries_by_job ON job_entries (job);
