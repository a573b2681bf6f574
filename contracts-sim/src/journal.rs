//! Stores the chain on disk: a copy of the genesis file, and one line of JSON for each block.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Read, Write},
    path::Path,
};

use alloy::primitives::{Address, Bytes};
use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

const FIRST_LINE: &str = "{\"version\":1}\n";

/// The data needed to replay a block.
#[derive(Serialize, Deserialize)]
pub(crate) struct BlockRecord {
    pub(crate) timestamp: u64,
    /// How far the chain's clock was ahead of the machine's.
    pub(crate) ahead_s: u64,
    /// Each raw transaction with its sender, so that a replay can skip signature recovery.
    pub(crate) transactions: Vec<(Address, Bytes)>,
}

pub(crate) struct Journal(File);

impl Journal {
    /// Returns the journal, its genesis file and its blocks. A chain keeps the genesis that it
    /// began with, since its blocks would replay differently on a newer one.
    pub(crate) fn open(folder: &Path) -> anyhow::Result<(Self, String, Vec<BlockRecord>)> {
        fs::create_dir_all(folder)?;
        let (genesis, blocks) = (folder.join("genesis.json"), folder.join("blocks.jsonl"));
        let mut file = OpenOptions::new().read(true).append(true).create(true).open(blocks)?;
        file.try_lock().context("another devnet is using it")?;

        let mut text = String::new();
        file.read_to_string(&mut text)?;
        // An unterminated line was cut off by a crash, before any client saw its block.
        text.truncate(text.rfind('\n').map_or(0, |end| end + 1));
        file.set_len(text.len() as u64)?;
        if text.is_empty() {
            fs::write(&genesis, crate::GENESIS)?;
            File::open(&genesis)?.sync_all()?;
            file.write_all(FIRST_LINE.as_bytes())?;
            text.push_str(FIRST_LINE);
        }
        ensure!(text.starts_with(FIRST_LINE), "blocks.jsonl needs a newer gpumart");

        let read = |(index, line): (usize, &str)| {
            serde_json::from_str(line).with_context(|| format!("block {index} is damaged"))
        };
        let records = text.lines().enumerate().skip(1).map(read).collect::<Result<_, _>>()?;
        Ok((Self(file), fs::read_to_string(genesis)?, records))
    }

    pub(crate) fn append(&mut self, record: &BlockRecord) -> io::Result<()> {
        self.0.write_all((serde_json::to_string(record)? + "\n").as_bytes())?;
        self.0.sync_data()
    }
}
