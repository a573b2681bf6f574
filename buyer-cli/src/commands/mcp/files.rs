//! Reads and writes the files in an agent's folders.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use gpumart_net::{read_bytes, replace_file};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::json;

use super::call::{Answer, MAX_TEXT_BYTES, ToolCall};

const MAX_NAMES: usize = 200;
const MAX_EDITED_BYTES: u64 = 16 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReadFile {
    /// A file, or a folder to list. A relative path starts in the agent's first folder
    path: PathBuf,
    /// The `next_offset` of the answer before, to read on
    #[serde(default)]
    offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WriteFile {
    /// A relative path starts in the agent's first folder
    path: PathBuf,
    /// The file's whole new text, or what takes the place of `replaces`
    text: String,
    /// A passage that the file has exactly once
    replaces: Option<String>,
}

fn list(folder: &Path, offset: usize) -> Answer {
    let name = |it: fs::DirEntry| {
        let mark = if it.file_type().is_ok_and(|it| it.is_dir()) { "/" } else { "" };
        format!("{}{mark}", it.file_name().display())
    };
    let mut names = Vec::from_iter(fs::read_dir(folder)?.flatten().map(name));
    names.sort();
    let next = Some(offset.saturating_add(MAX_NAMES)).filter(|it| *it < names.len());
    let names = Vec::from_iter(names.into_iter().skip(offset).take(MAX_NAMES));
    Ok(json!({ "path": folder.to_string_lossy(), "names": names, "next_offset": next }))
}

fn read_part(path: &Path, offset: u64) -> Answer {
    let about = fs::metadata(path)?;
    if about.is_dir() {
        return list(path, offset.try_into()?);
    }
    ensure!(about.is_file(), "it is a special file");
    let (mut file, mut part) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(offset))?;
    file.take(MAX_TEXT_BYTES as u64).read_to_end(&mut part)?;
    ensure!(!part.contains(&0), "its {} bytes are not text", about.len());
    // A character that is cut in two is left for the next part.
    if let Err(cut) = str::from_utf8(&part)
        && cut.error_len().is_none()
        && part.len() == MAX_TEXT_BYTES
    {
        part.truncate(cut.valid_up_to());
    }
    let next = Some(offset + part.len() as u64).filter(|it| *it < about.len());
    Ok(json!({ "text": String::from_utf8_lossy(&part), "bytes": about.len(), "next_offset": next }))
}

fn write(path: &Path, text: String, replaces: Option<String>) -> Answer {
    let old = fs::metadata(path).ok();
    ensure!(old.as_ref().is_none_or(fs::Metadata::is_file), "it is not a file");
    let text = match replaces {
        None => text,
        Some(passage) => {
            let whole = String::from_utf8(read_bytes(path, MAX_EDITED_BYTES)?);
            let whole = whole.ok().context("it is not UTF-8 text")?;
            let count = whole.matches(&passage).count();
            ensure!(count == 1, "it has that passage {count} times, and not once");
            whole.replace(&passage, &text)
        }
    };
    path.parent().map(fs::create_dir_all).transpose()?;
    replace_file(path, &text)?;
    old.map(|it| fs::set_permissions(path, it.permissions())).transpose()?;
    Ok(json!({ "path": path.to_string_lossy(), "bytes": text.len() }))
}

impl ToolCall {
    pub(super) async fn read_file(self, ReadFile { path, offset }: ReadFile) -> Answer {
        let real = self.agent.folders.readable(&path)?;
        let part = read_part(&real, offset);
        let mut part = part.with_context(|| format!("cannot read {}", path.display()))?;
        if let Some(text) = part["text"].as_str() {
            part["text"] = self.shown(text.as_bytes()).into();
        }
        Ok(part)
    }

    pub(super) async fn write_file(self, WriteFile { path, text, replaces }: WriteFile) -> Answer {
        let real = self.agent.folders.writable(&path)?;
        write(&real, text, replaces).with_context(|| format!("cannot write {}", path.display()))
    }
}
