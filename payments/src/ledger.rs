//! Each side's durable record of its leases and their money, in SQLite.

use std::{
    fs::OpenOptions,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use alloy::primitives::B256;
use gpumart_protocol::{LeaseId, Usdc};
use rusqlite::{Connection, OptionalExtension, Row, params, types::Value};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Channel, Settlement};

const VERSION: u32 = 1;
/// How long one process waits for another's write.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
/// Kept for each lease, beside the answer to its creation. A client repeats only a recent request.
const RECENT_ANSWERS: u32 = 16;

type Fault = Box<dyn std::error::Error + Send + Sync>;

/// A ledger that could not be read or written. A failed write has changed nothing.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the ledger {}: {why}", path.display())]
pub struct LedgerError {
    path: PathBuf,
    why: Fault,
}

/// One lease. `R` is what its side keeps beside the money.
#[derive(Debug, Clone, PartialEq)]
pub struct Entry<R> {
    /// In Unix seconds.
    pub opened_at: u64,
    /// Its channel.
    pub channel: Channel,
    /// The rest.
    pub record: R,
    /// When it was settled, and how.
    pub settled: Option<(u64, Settlement)>,
}

/// The answer to a paid request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Answer {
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
}

impl Ledger {
    /// Opens the ledger at `path`, or makes one that only its owner can read.
    pub fn open(path: &Path, network: &str) -> Result<Self, LedgerError> {
        let connection = connect(path).map_err(|why| LedgerError { path: path.into(), why })?;
        let connection = Arc::new(Mutex::new(connection));
        Ok(Self { path: path.into(), network: network.to_owned(), connection })
    }

    /// Writes a lease, and the answer that acknowledges its newest payment, to disk together.
    /// A settled lease stays as it is.
    pub async fn write<R: Serialize>(
        &self,
        entry: &Entry<R>,
        answer: Option<Answer>,
    ) -> Result<(), LedgerError> {
        let id = entry.channel.lease().to_string();
        let columns = columns(entry);
        self.with(move |connection, network| {
            let keys = [Value::from(id.clone()), Value::from(network.to_owned())];
            let transaction = connection.transaction()?;
            transaction.execute(
                "INSERT INTO leases VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)
                 ON CONFLICT DO UPDATE SET channel = ?4, record = ?5, settled_at = ?6,
                     deposited = ?7, charged = ?8, refunded = ?9
                 WHERE settled_at IS NULL",
                rusqlite::params_from_iter(keys.into_iter().chain(columns?)),
            )?;
            if let Some(Answer { request, header, body }) = answer {
                let row = params![id, request.0, header, body];
                transaction.execute("INSERT INTO answers VALUES (?1, ?2, ?3, ?4)", row)?;
                transaction.execute(
                    "DELETE FROM answers WHERE rowid IN (
                         SELECT rowid FROM answers WHERE lease = ?1
                             AND rowid > (SELECT min(rowid) FROM answers WHERE lease = ?1)
                         ORDER BY rowid DESC LIMIT -1 OFFSET ?2)",
                    params![id, RECENT_ANSWERS],
                )?;
            }
            Ok(transaction.commit()?)
        })
        .await
    }

    /// One lease.
    pub async fn get<R>(&self, id: LeaseId) -> Result<Option<Entry<R>>, LedgerError>
    where
        R: DeserializeOwned + Send + 'static,
    {
        Ok(self.select("id = ?2", id.to_string().into()).await?.pop())
    }

    /// The unsettled leases and those settled at `since` or later, oldest first.
    pub async fn list<R>(&self, since: u64) -> Result<Vec<Entry<R>>, LedgerError>
    where
        R: DeserializeOwned + Send + 'static,
    {
        self.select("(settled_at IS NULL OR settled_at >= ?2)", integer(since)).await
    }

    /// What a request with this digest was answered.
    pub async fn answer(&self, id: LeaseId, request: B256) -> Result<Option<Answer>, LedgerError> {
        self.with(move |connection, _| {
            let sql = "SELECT header, body FROM answers WHERE lease = ?1 AND request = ?2";
            let read =
                |row: &Row<'_>| Ok(Answer { request, header: row.get(0)?, body: row.get(1)? });
            Ok(connection.query_row(sql, params![id.to_string(), request.0], read).optional()?)
        })
        .await
    }

    async fn select<R>(&self, test: &str, value: Value) -> Result<Vec<Entry<R>>, LedgerError>
    where
        R: DeserializeOwned + Send + 'static,
    {
        let sql = format!("SELECT * FROM leases WHERE network = ?1 AND {test} ORDER BY rowid");
        self.with(move |connection, network| {
            connection.prepare(&sql)?.query_and_then(params![network, value], entry)?.collect()
        })
        .await
    }

    /// Runs `work` off the async threads, since a write waits for the disk.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection, &str) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, LedgerError> {
        let Self { connection, network, path } = self.clone();
        let done = tokio::task::spawn_blocking(move || {
            work(&mut connection.lock().unwrap_or_else(PoisonError::into_inner), &network)
        });
        done.await
            .unwrap_or_else(|panic| Err(panic.into()))
            .map_err(|why| LedgerError { path, why })
    }
}

fn connect(path: &Path) -> Result<Connection, Fault> {
    // SQLite does not wait for a process that is switching a new file to WAL, so openers queue.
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
    if version > VERSION {
        return Err(format!("its version, {version}, needs a newer gpumart").into());
    }
    connection.pragma_update(None, "journal_mode", "WAL")?;
    connection.pragma_update(None, "synchronous", "FULL")?;
    if version == 0 {
        let schema = include_str!("schema.sql");
        connection.execute_batch(&format!("BEGIN; {schema} PRAGMA user_version = 1; COMMIT"))?;
    }
    Ok(connection)
}

fn integer(value: u64) -> Value {
    Value::Integer(value.try_into().unwrap_or(i64::MAX))
}

/// The columns of `leases` that follow its keys.
fn columns<R: Serialize>(entry: &Entry<R>) -> Result<Vec<Value>, serde_json::Error> {
    let settled = entry.settled.map_or([const { Value::Null }; 4], |(at, money)| {
        [at, money.deposited.micros(), money.charged.micros(), money.refunded.micros()].map(integer)
    });
    let (channel, record) =
        (serde_json::to_string(&entry.channel)?, serde_json::to_string(&entry.record)?);
    Ok([integer(entry.opened_at), channel.into(), record.into()]
        .into_iter()
        .chain(settled)
        .collect())
}

fn entry<R: DeserializeOwned>(row: &Row<'_>) -> Result<Entry<R>, Fault> {
    let number = |column| Ok::<_, Fault>(u64::try_from(row.get::<_, i64>(column)?)?);
    let amount = |column| number(column).map(Usdc::from_micros);
    let settled = match row.get::<_, Option<i64>>("settled_at")? {
        None => None,
        Some(at) => {
            let (deposited, charged) = (amount("deposited")?, amount("charged")?);
            Some((at.try_into()?, Settlement { deposited, charged, refunded: amount("refunded")? }))
        }
    };
    Ok(Entry {
        opened_at: number("opened_at")?,
        channel: serde_json::from_str(&row.get::<_, String>("channel")?)?,
        record: serde_json::from_str(&row.get::<_, String>("record")?)?,
        settled,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::payee::tests::first_payment;

    fn open_entry(salt: u8) -> Entry<String> {
        Entry { opened_at: 1, channel: first_payment(salt).0, record: "open".into(), settled: None }
    }

    #[tokio::test]
    async fn a_lease_survives_a_reopening_and_is_final_once_settled() {
        let folder = tempfile::tempdir().unwrap();
        let reopen = |network| Ledger::open(&folder.path().join("ledger.sqlite"), network).unwrap();
        let [deposited, charged, refunded] = [3, 1, 2].map(Usdc::from_micros);
        let money = Settlement { deposited, charged, refunded };
        let settled = Entry { settled: Some((50, money)), ..open_entry(1) };
        for entry in [open_entry(1), open_entry(2), settled.clone(), open_entry(1)] {
            reopen("a").write(&entry, None).await.unwrap();
        }
        assert_eq!(reopen("a").list(50).await.unwrap(), [settled, open_entry(2)]);
        assert_eq!(reopen("a").list(51).await.unwrap(), [open_entry(2)]);
        assert_eq!(reopen("b").list::<String>(0).await.unwrap(), []);
    }

    #[tokio::test]
    async fn keeps_the_first_answer_and_the_recent_ones() {
        let folder = tempfile::tempdir().unwrap();
        let ledger = Ledger::open(&folder.path().join("ledger.sqlite"), "a").unwrap();
        let entry = open_entry(1);
        for request in (0..20).map(B256::repeat_byte) {
            let answer = Answer { request, header: "h".into(), body: "b".into() };
            ledger.write(&entry, Some(answer)).await.unwrap();
        }
        for (request, kept) in [(0, true), (3, false), (4, true), (19, true)] {
            let answer = ledger.answer(entry.channel.lease(), B256::repeat_byte(request)).await;
            assert_eq!(answer.unwrap().is_some(), kept, "answer {request}");
        }
    }

    #[test]
    fn a_newer_ledger_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ledger.sqlite");
        Connection::open(&path).unwrap().pragma_update(None, "user_version", 2).unwrap();
        let error = Ledger::open(&path, "a").err().unwrap().to_string();
        assert!(error.contains("needs a newer gpumart"), "{error}");
    }
}
