//! The SQLite baseline: the same offers, with precomputed columns and covering indexes.

use std::collections::BTreeMap;

use gpumart_protocol::{Announcement, Evidence, Offer, Signed, sample::NOW};
use rusqlite::{Connection, Statement, params, params_from_iter};

use crate::{
    AUDITED_EVERY, TOP,
    fleet::Host,
    queries::{FORMS, Form, Query},
};

/// Each statement is timed on every index that covers it, and then uses the fastest.
const INDEXES: [(&str, &str); 9] = [
    ("by_model", "gpu, price, vram, id, max_count"),
    ("by_model_and_vram", "gpu, vram, price, id"),
    ("by_price", "price, vram, id, cpus, ram, disk"),
    ("by_vram", "vram, price, id, cpus, ram, disk"),
    ("by_cpus", "cpus, ram, vram, disk, price, id"),
    ("by_disk", "disk, vram, cpus, ram, price, id"),
    ("by_place", "country, evidence, price, vram, id"),
    ("by_tflops", "per_tflops, price, vram, id"),
    ("by_octane", "per_octane, price, vram, id"),
];

pub(crate) struct Table {
    db: Connection,
    /// The index of each form, by its filter.
    chosen: BTreeMap<&'static str, &'static str>,
}

fn cost(offer: &Offer, score: &str) -> Option<f64> {
    Some(offer.price_per_hour.micros() as f64 / offer.score(score)?.millis as f64)
}

fn sql(Form { filter, cost, .. }: &Form, index: &str) -> String {
    format!(
        "SELECT id FROM offers INDEXED BY {index} WHERE {filter} AND expires > {NOW} \
         ORDER BY {cost} price, vram, id LIMIT {TOP}"
    )
}

fn rows(statement: &mut Statement<'_>, query: &Query) -> Vec<u64> {
    let rows = statement.query_map(params_from_iter(&query.values), |row| row.get::<_, i64>(0));
    rows.unwrap().map(|id| id.unwrap() as u64).collect()
}

impl Table {
    pub(crate) fn new(hosts: &[Host]) -> Self {
        Self { db: load(hosts, |_| true), chosen: BTreeMap::new() }
    }

    /// Another table, with the indexes that this one has chosen.
    pub(crate) fn with_hosts(&self, hosts: &[Host]) -> Self {
        Self { db: load(hosts, |name| self.is_used(name)), chosen: self.chosen.clone() }
    }

    fn is_used(&self, index: &str) -> bool {
        self.chosen.values().any(|chosen| *chosen == index)
    }

    /// Picks each form's fastest index and prints its plan. Drops the rest, which slow updates.
    pub(crate) fn choose_indexes(&mut self, queries: &[Query]) {
        for form in &FORMS {
            if self.chosen.contains_key(form.filter) {
                continue;
            }
            let own =
                Vec::from_iter(queries.iter().filter(|it| it.form.filter == form.filter).take(40));
            let covers = |(_, columns): &&(&str, &str)| {
                let mut names = form.filter.split(" AND ").filter_map(|it| it.split(' ').next());
                names.all(|name| columns.contains(name))
            };
            let time = |index| {
                let mut statement = self.db.prepare(&sql(form, index)).unwrap();
                crate::time(&own, 3, |query| rows(&mut statement, query).len()).to_bits()
            };
            let (best, _) = INDEXES.iter().filter(covers).min_by_key(|it| time(it.0)).unwrap();
            let mut plan =
                self.db.prepare(&format!("EXPLAIN QUERY PLAN {}", sql(form, best))).unwrap();
            let steps =
                plan.query_map(params_from_iter(&own[0].values), |row| row.get::<_, String>(3));
            println!(
                "{}\n    {}",
                form.filter,
                Vec::from_iter(steps.unwrap().flatten()).join("; ")
            );
            self.chosen.insert(form.filter, best);
        }
        for (name, _) in INDEXES.iter().filter(|(name, _)| !self.is_used(name)) {
            self.db.execute_batch(&format!("DROP INDEX {name}")).unwrap();
        }
    }

    fn prepare(&self, form: &Form) -> Statement<'_> {
        self.db.prepare(&sql(form, self.chosen[form.filter])).unwrap()
    }

    pub(crate) fn ask(&self, query: &Query) -> Vec<u64> {
        rows(&mut self.prepare(query.form), query)
    }

    /// Returns the microseconds per query, not counting statement preparation.
    pub(crate) fn time(&self, queries: &[&Query]) -> f64 {
        let mut statements = Vec::from_iter(FORMS.iter().map(|form| (form, self.prepare(form))));
        crate::time(queries, 3, |query| {
            let own = statements.iter_mut().find(|(form, _)| std::ptr::eq(*form, query.form));
            rows(&mut own.unwrap().1, query).len()
        })
    }

    /// Applies all updates in one transaction, without checking sequence numbers.
    pub(crate) fn update(&self, messages: &[Signed<Announcement>]) {
        let transaction = self.db.unchecked_transaction().unwrap();
        let sql = "UPDATE offers SET price = ?, max_count = ?, per_tflops = ?, per_octane = ? WHERE id = ?";
        let mut update = self.db.prepare(sql).unwrap();
        for offer in messages.iter().flat_map(|message| &message.offers) {
            let (price, id) = (offer.price_per_hour.micros() as i64, u64::from(offer.id) as i64);
            let [tflops, octane] = ["tflops", "octanebench"].map(|score| cost(offer, score));
            update.execute(params![price, offer.max_count(), tflops, octane, id]).unwrap();
        }
        transaction.commit().unwrap();
    }
}

fn load(hosts: &[Host], has_index: impl Fn(&str) -> bool) -> Connection {
    let db = Connection::open_in_memory().unwrap();
    db.execute_batch(
        "PRAGMA journal_mode = OFF; PRAGMA temp_store = MEMORY; BEGIN;
         CREATE TABLE offers (id INTEGER PRIMARY KEY, gpu TEXT, country TEXT, evidence TEXT,
             per_tflops REAL, per_octane REAL, max_count INT, vram INT, cpus INT, ram INT, disk INT,
             price INT, expires INT)",
    )
    .unwrap();
    let mut insert = db.prepare("INSERT INTO offers VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?)").unwrap();
    for (number, Host { announcement, .. }) in hosts.iter().enumerate() {
        for it in &announcement.offers {
            let is_audited = number % AUDITED_EVERY == 0 && it.evidence != Evidence::Simulated;
            let evidence =
                if is_audited { "challenged".to_owned() } else { it.evidence.to_string() };
            let [id, vram, ram, disk, price, expires] = [
                it.id.into(),
                // The low byte sorts the slice with more compute first, as the engine does.
                it.vram_mib * 256
                    + it.slice.as_ref().map_or(0, |name| u64::from(!name.as_bytes()[0])),
                it.ram_mib,
                it.disk_mib,
                it.price_per_hour.micros(),
                announcement.expires_at,
            ]
            .map(|number| number as i64);
            let (country, count) = (announcement.host.country.as_deref(), it.max_count());
            let [tflops, octane] = ["tflops", "octanebench"].map(|score| cost(it, score));
            let row = params![
                id,
                &*it.gpu,
                country,
                evidence,
                tflops,
                octane,
                count,
                vram,
                it.cpu_millis,
                ram,
                disk,
                price,
                expires
            ];
            insert.execute(row).unwrap();
        }
    }
    drop(insert);
    for (name, columns) in INDEXES.iter().filter(|(name, _)| has_index(name)) {
        db.execute_batch(&format!("CREATE INDEX {name} ON offers ({columns}, expires)")).unwrap();
    }
    db.execute_batch("COMMIT; ANALYZE").unwrap();
    db
}
