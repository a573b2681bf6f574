//! Parses files of `NAME=VALUE` lines, as dotenv libraries, SkyPilot and Docker do.

use std::path::Path;

use anyhow::{Context, ensure};
use gpumart_net::read_text;

/// This is more than a job's whole environment may take.
const MAX_BYTES: u64 = 1 << 20;

/// A name with no `=` takes its value from our own environment. No error quotes a value.
pub(super) fn read(path: &Path) -> anyhow::Result<Vec<(String, String)>> {
    let read =
        read_text(path, MAX_BYTES).and_then(|text| parse(&text, |name| std::env::var(name).ok()));
    read.with_context(|| format!("cannot read {}", path.display()))
}

fn parse(
    text: &str,
    ours: impl Fn(&str) -> Option<String>,
) -> anyhow::Result<Vec<(String, String)>> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut all = Vec::<(String, String)>::new();
    let mut lines = text.lines().zip(1..);
    while let Some((line, number)) = lines.next() {
        let line = line.trim_start();
        if line.trim().is_empty() || line.starts_with('#') {
            continue;
        }
        let line =
            line.strip_prefix("export").filter(|it| it.starts_with([' ', '\t'])).unwrap_or(line);
        let (name, value) = line.split_once('=').unzip();
        let name = name.unwrap_or(line).trim();
        let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        ensure!(is_name, "line {number} is not NAME=VALUE");
        let known = |name: &str| {
            all.iter().rfind(|it| it.0 == name).map(|it| it.1.clone()).or_else(|| ours(name))
        };
        let value = match value.map(|it| (it, it.trim_start().chars().next())) {
            None => ours(name).with_context(|| {
                format!("line {number} has no `=`, and names no variable that is set")
            })?,
            Some((value, Some(quote @ ('"' | '\'')))) => {
                let rest =
                    [&value.trim_start()[1..]].into_iter().chain(lines.by_ref().map(|it| it.0));
                let text = quoted(rest, quote).with_context(|| {
                    format!("the quotes on line {number} do not close at the value's end")
                })?;
                if quote == '"' { expand(&text, known) } else { text }
            }
            Some((value, _)) => {
                let comment = [" #", "\t#"].into_iter().filter_map(|it| value.find(it)).min();
                expand(value[..comment.unwrap_or(value.len())].trim(), known)
            }
        };
        let fits = value.len() as u64 <= MAX_BYTES;
        ensure!(fits, "the value on line {number} is over {MAX_BYTES} bytes");
        all.push((name.to_owned(), value));
    }
    Ok(all)
}

/// Reads up to the closing quote, which may be on a later line.
fn quoted<'a>(lines: impl Iterator<Item = &'a str>, quote: char) -> Option<String> {
    let mut text = String::new();
    for line in lines {
        let mut chars = line.chars();
        while let Some(c) = chars.next() {
            match (c, chars.clone().next()) {
                _ if c == quote => {
                    let rest = chars.as_str().trim();
                    return (rest.is_empty() || rest.starts_with('#')).then_some(text);
                }
                ('\\', Some(next @ ('n' | 't' | 'r' | '"' | '\\'))) if quote == '"' => {
                    text.push(match next {
                        'n' => '\n',
                        't' => '\t',
                        'r' => '\r',
                        other => other,
                    });
                    chars.next();
                }
                _ => text.push(c),
            }
        }
        text.push('\n');
    }
    None
}

/// Expands `${NAME}` and `${NAME:-DEFAULT}`. Any other `$` is kept, since passwords contain them.
fn expand(text: &str, known: impl Fn(&str) -> Option<String>) -> String {
    let mut parts = text.split("${");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |filled, part| {
        let reference = part.split_once('}').filter(|_| filled.len() as u64 <= MAX_BYTES);
        let value = reference.and_then(|(inner, rest)| {
            let (name, default) = inner.split_once(":-").unzip();
            Some(known(name.unwrap_or(inner)).or(default.map(str::to_owned))? + rest)
        });
        filled + &value.unwrap_or(format!("${{{part}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_as_people_write_it() {
        let read = |text: &str| parse(text, |name| (name == "HERE").then(|| "ours".to_owned()));
        let text = "# note\r\n\r\nexport A = two words # why\r\nB=pa$$w#rd=\nC=\"a\\n\\\"${A}\" # c\nD='${A}\nmore'\nHERE\nE=\nF=${NO:-x}${NO}";
        let values = Vec::from_iter(read(text).unwrap().into_iter().map(|it| it.1));
        assert_eq!(
            values,
            ["two words", "pa$$w#rd=", "a\n\"two words", "${A}\nmore", "ours", "", "x${NO}"]
        );
        for bad in ["A=1\nhunter2 x", "A=1\nB=\"hunter2", "A=1\nhunter2", "A=1\nB='a'hunter2"] {
            let error = read(bad).unwrap_err().to_string();
            assert!(error.contains("line 2") && !error.contains("hunter2"), "{error}");
        }
    }
}
