//! A buyer's jobs in the ledger: a header for each, and a journal that any process may add to.

use rusqlite::{Row, params, types::Value};
use serde::{Serialize, de::DeserializeOwned};

use super::{BoxError, Ledger, LedgerError, integer};

const ADD_ENTRY: &str = "INSERT INTO job_entries (job, at, entry) VALUES (?1, ?2, ?3)";

/// A job, without its journal.
#[derive(Debug, Clone)]
pub struct JobRow<H> {
    /// Its id.
    pub id: String,
    /// The name that the buyer gave it.
    pub name: Option<String>,
    /// When it was submitted, in Unix seconds.
    pub submitted_at: u64,
    /// What was fixed then.
    pub header: H,
}

/// Which jobs to list.
#[derive(Debug, Clone, Copy)]
pub enum JobFilter<'a> {
    /// Those that are open, or were closed at this time or later.
    Since(u64),
    /// Those with this name or id.
    Named(&'a str),
}

impl Ledger {
    /// Writes a new job, together with the first entries of its journal.
    pub async fn add_job<H: Serialize, E: Serialize>(
        &self,
        job: &JobRow<H>,
        entries: &[E],
    ) -> Result<(), LedgerError> {
        let (id, name, at) = (job.id.clone(), job.name.clone(), integer(job.submitted_at));
        let header = serde_json::to_string(&job.header);
        let entries = Vec::from_iter(entries.iter().map(serde_json::to_string));
        self.write_with(move |transaction, network| {
            let sql = "INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, NULL)";
            transaction.execute(sql, params![id, network, name, at, header?])?;
            for entry in entries {
                transaction.execute(ADD_ENTRY, params![id, at, entry?])?;
            }
            Ok(())
        })
        .await
    }

    /// Adds an entry to a job's journal.
    pub async fn add_job_entry(
        &self,
        id: &str,
        at: u64,
        entry: &impl Serialize,
    ) -> Result<(), LedgerError> {
        let (id, entry) = (id.to_owned(), serde_json::to_string(entry));
        self.write_with(move |transaction, _| {
            let mut add = transaction.prepare_cached(ADD_ENTRY)?;
            Ok(add.execute(params![id, integer(at), entry?]).map(drop)?)
        })
        .await
    }

    /// Records that nothing is left to do for a job.
    pub async fn close_job(&self, id: &str, at: u64) -> Result<(), LedgerError> {
        let row = (id.to_owned(), integer(at));
        self.write_with(|transaction, _| {
            let sql = "UPDATE jobs SET closed_at = ?2 WHERE id = ?1 AND closed_at IS NULL";
            Ok(transaction.execute(sql, row).map(drop)?)
        })
        .await
    }

    /// Lists jobs, oldest first.
    pub async fn jobs<H>(&self, filter: JobFilter<'_>) -> Result<Vec<JobRow<H>>, LedgerError>
    where
        H: DeserializeOwned + Send + 'static,
    {
        // Each half of a union uses its own index, and an `OR` would use neither.
        let (tests, value) = match filter {
            JobFilter::Since(at) => (["closed_at IS NULL", "closed_at >= ?2"], integer(at)),
            JobFilter::Named(name) => (["id = ?2", "name = ?2"], Value::from(name.to_owned())),
        };
        let select = |test| format!("SELECT rowid, * FROM jobs WHERE network = ?1 AND {test}");
        let sql = tests.map(select).join(" UNION ") + " ORDER BY 1";
        self.with(move |connection, network| {
            let read = |row: &Row<'_>| {
                Ok(JobRow {
                    id: row.get("id")?,
                    name: row.get("name")?,
                    submitted_at: row.get::<_, i64>("submitted_at")?.try_into()?,
                    header: serde_json::from_str(&row.get::<_, String>("header")?)?,
                })
            };
            connection
                .prepare_cached(&sql)?
                .query_and_then(params![network, value], read)?
                .collect()
        })
        .await
    }

    /// Lists the ids of the jobs that are open, oldest first.
    pub async fn open_jobs(&self) -> Result<Vec<String>, LedgerError> {
        self.with(|connection, network| {
            let sql = "SELECT id FROM jobs WHERE network = ?1 AND closed_at IS NULL ORDER BY rowid";
            connection
                .prepare_cached(sql)?
                .query_and_then([network], |row| Ok(row.get(0)?))?
                .collect()
        })
        .await
    }

    /// Reads a job's entries that follow number `after`, each with its number and its time.
    pub async fn job_entries<E>(
        &self,
        id: &str,
        after: i64,
    ) -> Result<Vec<(i64, u64, E)>, LedgerError>
    where
        E: DeserializeOwned + Send + 'static,
    {
        let id = id.to_owned();
        self.with(move |connection, _| {
            let sql = "SELECT number, at, entry FROM job_entries WHERE job = ?1 AND number > ?2 ORDER BY number";
            let read = |row: &Row<'_>| {
                let entry = serde_json::from_str(&row.get::<_, String>(2)?)?;
                Ok::<_, BoxError>((row.get(0)?, row.get::<_, i64>(1)?.try_into()?, entry))
            };
            connection.prepare_cached(sql)?.query_and_then(params![id, after], read)?.collect()
        })
        .await
    }

    /// Lists the entries of all jobs that follow number `after`: each one's number, and its job.
    /// With `None`, it lists only the newest.
    pub async fn job_changes(&self, after: Option<i64>) -> Result<Vec<(i64, String)>, LedgerError> {
        self.with(move |connection, _| {
            let sql = "SELECT number, job FROM job_entries
                       WHERE number > coalesce(?1, (SELECT max(number) - 1 FROM job_entries))
                       ORDER BY number";
            let read = |row: &Row<'_>| Ok((row.get(0)?, row.get(1)?));
            connection.prepare_cached(sql)?.query_and_then([after], read)?.collect()
        })
        .await
    }
}
