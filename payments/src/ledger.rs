//! Stores a buyer's or a provider's leases and their money durably, in SQLite.

mod jobs;

use std::{
    collections::BTreeMap,
    fs::OpenOptions,
    mem::take,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use alloy::primitives::{Address, B256};
use gpumart_protocol::{LeaseId, Usdc};
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior, params, types::Value};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::oneshot;

pub use self::jobs::{JobFilter, JobRow};
use crate::{LedgerEntry, Settled, Settlement, x402::Scheme};

/// A ledger's version is the number of these that it has had.
const MIGRATIONS: [&str; 2] =
    [include_str!("ledger/1-leases.sql"), include_str!("ledger/2-jobs.sql")];
/// How long one process waits for another's write.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
/// Responses kept per lease, besides the one to its creation. Clients retry only recent requests.
const RECENT_RESPONSES: u32 = 16;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type Work = Box<dyn FnOnce(&Connection, &str) -> Result<(), BoxError> + Send>;
type Write = (Work, oneshot::Sender<Result<(), BoxError>>);

/// A ledger that could not be read or written. A failed write has changed nothing.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the ledger {}: {why}", path.display())]
pub struct LedgerError {
    path: PathBuf,
    why: BoxError,
}

/// The response to a paid request, stored so that a retry gets the same one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PaidResponse {
    /// A digest of the request's route, body and payment.
    pub request: B256,
    /// The `PAYMENT-RESPONSE` header.
    pub header: String,
    /// The body.
    pub body: String,
}

/// One network's part of a ledger file, which many processes may share.
#[derive(Clone)]
pub struct Ledger {
    path: PathBuf,
    network: String,
    connection: Arc<Mutex<Connection>>,
    waiting: Arc<Mutex<Vec<Write>>>,
}

impl Ledger {
    /// Opens the ledger at `path`, or makes one that only its owner can read.
    pub fn open(path: &Path, network: &str) -> Result<Self, LedgerError> {
        let connection = connect(path).map_err(|why| LedgerError { path: path.into(), why })?;
        let (network, connection) = (network.to_owned(), Arc::new(Mutex::new(connection)));
        Ok(Self { path: path.into(), network, connection, waiting: Arc::default() })
    }

    /// Writes a lease, and the answer that acknowledges its newest payment, to disk together.
    ///
    /// It is an error to reopen a final lease, or to use one `exact` payment for two leases.
    pub async fn write<R: Serialize>(
        &self,
        entry: &LedgerEntry<R>,
        answer: Option<PaidResponse>,
    ) -> Result<(), LedgerError> {
        let (id, store) = (entry.channel.lease().to_string(), storing(entry));
        self.write_with(move |transaction, network| {
            store(transaction, network)?;
            if let Some(PaidResponse { request, header, body }) = answer {
                let sql = "INSERT INTO answers VALUES (?1, ?2, ?3, ?4)";
                transaction.prepare_cached(sql)?.execute(params![id, request.0, header, body])?;
                let mut prune = transaction.prepare_cached(
                    "DELETE FROM answers WHERE rowid IN (
                         SELECT rowid FROM answers WHERE lease = ?1
                             AND rowid > (SELECT min(rowid) FROM answers WHERE lease = ?1)
                         ORDER BY rowid DESC LIMIT -1 OFFSET ?2)",
                )?;
                prune.execute(params![id, RECENT_RESPONSES])?;
            }
            Ok(())
        })
        .await
    }

    /// Like [`Self::write`], for a lease that other processes write too. `entry` may be a stale
    /// copy, so it first gains what the stored one has. `catch_up` does that for the record, and
    /// returns whether the stored lease is known to be the later one.
    pub async fn merge<R>(
        &self,
        mut entry: LedgerEntry<R>,
        catch_up: fn(&mut R, R) -> bool,
    ) -> Result<(), LedgerError>
    where
        R: Serialize + DeserializeOwned + Send + 'static,
    {
        self.write_with(move |transaction, network| {
            let id = entry.channel.lease().to_string();
            if let Some(stored) = select(transaction, network, "id = ?2", id.into())?.pop() {
                entry.catch_up(stored, catch_up);
            }
            storing(&entry)(transaction, network)
        })
        .await
    }

    /// Looks up a lease.
    pub async fn get<R>(&self, id: LeaseId) -> Result<Option<LedgerEntry<R>>, LedgerError>
    where
        R: DeserializeOwned + Send + 'static,
    {
        Ok(self.select("id = ?2", id.to_string().into()).await?.pop())
    }

    /// The leases that are not final, and those settled at `since` or later, oldest first.
    pub async fn list<R>(&self, since: u64) -> Result<Vec<LedgerEntry<R>>, LedgerError>
    where
        R: DeserializeOwned + Send + 'static,
    {
        self.select("(NOT is_final OR settled_at >= ?2)", integer(since)).await
    }

    /// Waits for the writes that have begun, even those whose callers were cancelled.
    pub async fn sync(&self) -> Result<(), LedgerError> {
        self.write_with(|_, _| Ok(())).await
    }

    /// Deletes the leases that were settled before `before`, and all but the newest `most` others.
    pub async fn prune(&self, before: u64, most: u32) -> Result<(), LedgerError> {
        self.write_with(move |transaction, _| {
            let sql = "DELETE FROM leases WHERE is_final AND (settled_at < ?1 OR id IN (
                           SELECT id FROM leases WHERE is_final ORDER BY settled_at DESC LIMIT -1 OFFSET ?2))";
            Ok(transaction.execute(sql, params![integer(before), most]).map(drop)?)
        })
        .await
    }

    /// Records gas that was spent on a lease.
    pub async fn add_gas(&self, id: LeaseId, wei: u64) -> Result<(), LedgerError> {
        let row = (id.to_string(), integer(wei));
        self.write_with(|transaction, _| {
            Ok(transaction.execute("INSERT INTO gas VALUES (?1, ?2)", row).map(drop)?)
        })
        .await
    }

    /// The wei that were spent on each lease.
    pub async fn gas(&self) -> Result<BTreeMap<LeaseId, u128>, LedgerError> {
        self.with(|connection, _| {
            let read = |row: &Row<'_>| {
                Ok((row.get::<_, String>(0)?.parse()?, row.get::<_, i64>(1)?.try_into()?))
            };
            let mut sums = connection.prepare("SELECT lease, sum(wei) FROM gas GROUP BY lease")?;
            sums.query_and_then([], read)?.collect()
        })
        .await
    }

    /// Whether any lease has used this `exact` payment.
    pub async fn has_transfer(&self, payer: Address, nonce: B256) -> Result<bool, LedgerError> {
        self.with(move |connection, _| {
            let mut find =
                connection.prepare("SELECT 1 FROM transfers WHERE payer = ?1 AND nonce = ?2")?;
            Ok(find.exists(params![payer.as_slice(), nonce.0])?)
        })
        .await
    }

    /// Looks up the stored response to the request with this digest.
    pub async fn answer(
        &self,
        id: LeaseId,
        request: B256,
    ) -> Result<Option<PaidResponse>, LedgerError> {
        self.with(move |connection, _| {
            let sql = "SELECT header, body FROM answers WHERE lease = ?1 AND request = ?2";
            let read = |row: &Row<'_>| {
                Ok(PaidResponse { request, header: row.get(0)?, body: row.get(1)? })
            };
            let mut find = connection.prepare_cached(sql)?;
            Ok(find.query_row(params![id.to_string(), request.0], read).optional()?)
        })
        .await
    }

    async fn select<R>(
        &self,
        test: &'static str,
        value: Value,
    ) -> Result<Vec<LedgerEntry<R>>, LedgerError>
    where
        R: DeserializeOwned + Send + 'static,
    {
        self.with(move |connection, network| select(connection, network, test, value)).await
    }

    /// Runs `work` atomically, and returns once it is on disk. Writes that arrive during a commit
    /// are grouped into the next one, so a busy provider needs one sync for many leases.
    async fn write_with(
        &self,
        work: impl FnOnce(&Connection, &str) -> Result<(), BoxError> + Send + 'static,
    ) -> Result<(), LedgerError> {
        let (report, written) = oneshot::channel();
        let is_first = {
            let mut waiting = self.waiting.lock();
            waiting.push((Box::new(work), report));
            waiting.len() == 1
        };
        if is_first {
            let Self { connection, network, waiting, .. } = self.clone();
            tokio::task::spawn_blocking(move || {
                let mut connection = connection.lock();
                let writes = take(&mut *waiting.lock());
                commit(&mut connection, &network, writes);
            });
        }
        let written = written.await.unwrap_or_else(|lost| Err(lost.into()));
        written.map_err(|why| LedgerError { path: self.path.clone(), why })
    }

    /// Runs `work` on a blocking thread, because the connection may be waiting for the disk.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection, &str) -> Result<T, BoxError> + Send + 'static,
    ) -> Result<T, LedgerError> {
        let Self { connection, network, path, .. } = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&mut connection.lock(), &network));
        let done = done.await.unwrap_or_else(|panic| Err(panic.into()));
        done.map_err(|why| LedgerError { path, why })
    }
}

fn select<R: DeserializeOwned>(
    connection: &Connection,
    network: &str,
    test: &str,
    value: Value,
) -> Result<Vec<LedgerEntry<R>>, BoxError> {
    let sql = format!("SELECT * FROM leases WHERE network = ?1 AND {test} ORDER BY rowid");
    connection.prepare_cached(&sql)?.query_and_then(params![network, value], entry)?.collect()
}

/// The work that stores a lease.
fn storing<R: Serialize>(entry: &LedgerEntry<R>) -> Work {
    let (channel, is_open) = (&entry.channel, entry.settled.is_none());
    let (id, payer, columns) = (channel.lease().to_string(), channel.payer(), columns(entry));
    let nonce =
        channel.transfers.last().filter(|_| channel.scheme == Scheme::Exact).map(|t| t.salt);
    Box::new(move |transaction, network| {
        let keys = [Value::from(id.clone()), Value::from(network.to_owned())];
        let mut upsert = transaction.prepare_cached(
            "INSERT INTO leases VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
             ON CONFLICT DO UPDATE SET channel = ?4, record = ?5, settled_at = ?6,
                 deposited = ?7, charged = ?8, refunded = ?9, is_final = ?10
             WHERE NOT is_final",
        )?;
        let row = keys.into_iter().chain(columns?);
        let changed = upsert.execute(rusqlite::params_from_iter(row))?;
        if changed == 0 && is_open {
            return Err(format!("lease {id} is closed").into());
        }
        if let Some(nonce) = nonce {
            let sql = "INSERT INTO transfers VALUES (?1, ?2, ?3)
                       ON CONFLICT DO UPDATE SET lease = ?3 WHERE lease = ?3";
            if transaction.execute(sql, params![payer.as_slice(), nonce.0, id])? == 0 {
                return Err("another lease has this payment".into());
            }
        }
        Ok(())
    })
}

/// Commits a group of writes. A failed write is rolled back alone, unless it aborted them all.
fn commit(connection: &mut Connection, network: &str, writes: Vec<Write>) {
    let (works, reports): (Vec<_>, Vec<_>) = writes.into_iter().unzip();
    let mut results = Vec::new();
    let all = || {
        let mut transaction =
            connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for work in works {
            let savepoint = transaction.savepoint()?;
            match work(&savepoint, network) {
                Ok(()) => savepoint.commit().map(|()| results.push(Ok(())))?,
                // A full disk makes SQLite roll back the whole transaction.
                Err(fault) if savepoint.is_autocommit() => return Err(fault),
                Err(fault) => results.push(Err(fault)),
            }
        }
        Ok::<(), BoxError>(transaction.commit()?)
    };
    if let Err(fault) = all() {
        results = reports.iter().map(|_| Err(fault.to_string().into())).collect();
    }
    for (report, result) in reports.into_iter().zip(results) {
        let _ = report.send(result);
    }
}

fn connect(path: &Path) -> Result<Connection, BoxError> {
    // SQLite does not wait while another process switches a new file to WAL, so take a lock.
    let mut private = OpenOptions::new();
    private.write(true).mode(0o600);
    let queue = private.clone().create(true).open(path.with_extension("lock"))?;
    queue.lock()?;
    if !path.try_exists()? {
        private.create_new(true).open(path)?;
    }

    let connection = Connection::open(path)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version as usize > MIGRATIONS.len() {
        return Err(format!("its version, {version}, needs a newer gpumart").into());
    }
    connection.pragma_update(None, "journal_mode", "WAL")?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    // A keeper deletes the keys of a lease that has ended.
    connection.pragma_update(None, "secure_delete", "ON")?;
    for (next, sql) in (1..).zip(MIGRATIONS).skip(version as usize) {
        connection.execute_batch(&format!("BEGIN; {sql} PRAGMA user_version = {next}; COMMIT"))?;
    }
    Ok(connection)
}

fn integer(value: u64) -> Value {
    Value::Integer(value.try_into().unwrap_or(i64::MAX))
}

/// The columns of `leases` that follow its keys.
fn columns<R: Serialize>(entry: &LedgerEntry<R>) -> Result<Vec<Value>, serde_json::Error> {
    let channel = serde_json::to_string(&entry.channel)?;
    let record = serde_json::to_string(&entry.record)?;
    let mut columns = vec![integer(entry.opened_at), channel.into(), record.into()];
    let numbers = |Settled { at, money, .. }| {
        [at, money.deposited.micros(), money.charged.micros(), money.refunded.micros()].map(integer)
    };
    columns.extend(entry.settled.map_or([const { Value::Null }; 4], numbers));
    columns.push(entry.is_final().into());
    Ok(columns)
}

fn entry<R: DeserializeOwned>(row: &Row<'_>) -> Result<LedgerEntry<R>, BoxError> {
    let number = |column| Ok::<_, BoxError>(u64::try_from(row.get::<_, i64>(column)?)?);
    let amount = |column| number(column).map(Usdc::from_micros);
    let settled = match row.get::<_, Option<i64>>("settled_at")? {
        None => None,
        Some(at) => {
            let (deposited, charged) = (amount("deposited")?, amount("charged")?);
            let money = Settlement { deposited, charged, refunded: amount("refunded")? };
            Some(Settled { at: at.try_into()?, money, is_final: row.get("is_final")? })
        }
    };
    Ok(LedgerEntry {
        opened_at: number("opened_at")?,
        channel: serde_json::from_str(&row.get::<_, String>("channel")?)?,
        record: serde_json::from_str(&row.get::<_, String>("record")?)?,
        settled,
    })
}

#[cfg(test)]
mod tests;
