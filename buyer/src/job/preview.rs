//! Shows how a job was parsed, without renting anything.

use gpumart_net::Home;
use gpumart_protocol::printable;
use serde_json::json;

use super::prepare::INCLUDING;
use crate::{
    error::{Error, ErrorKind},
    spec::JobSpec,
};

/// The result of a dry run.
#[derive(Debug)]
pub struct Preview {
    /// Whether it could be submitted as it is.
    pub runnable: bool,
    /// The details as `run --dry-run --json` prints them.
    pub details: serde_json::Value,
    /// The details for people, as pairs of a topic and a text.
    pub rows: Vec<(&'static str, String)>,
}

impl JobSpec {
    /// Reads and checks the job, and uses no network.
    pub fn preview(&self, home: &Home) -> Result<Preview, Error> {
        Ok(self.build_preview(home).map_err(|why| ErrorKind::InvalidSpec.because(why))?)
    }

    fn build_preview(&self, home: &Home) -> anyhow::Result<Preview> {
        let resolved = self.read()?;
        let (job, file, search) = (&resolved.job, &resolved.file, self.search(&resolved, false)?);
        let mut gpus: Vec<String> = match self.selection.names_hardware() {
            true => self.selection.model().into_iter().collect(),
            false => file.gpus.iter().filter_map(|gpu| gpu.model.clone()).collect(),
        };
        let mut seen = std::collections::HashSet::new();
        gpus.retain(|model| seen.insert(model.clone()));
        let mut unsupported: Vec<&str> = file.notes.iter().map(|note| &*note.key).collect();
        unsupported.retain(|key| seen.insert((*key).to_owned()));
        // A file may be checked on a machine that lacks its folders.
        let scan = self.scan(&resolved, home).map_err(|error| format!("{error:#}"));
        let runnable =
            scan.is_ok() && resolved.missing.is_empty() && file.notes.iter().all(|it| !it.refused);

        let choice = |it: &gpumart_market::Demand| json!({ "query": it.query.to_string(), "count": it.count, "max_price": it.limit });
        let details = json!({
                        "gpus": gpus,
                        "count": search.demands[0].count,
                        "nodes": resolved.nodes,
                        "image": job.image,
                        "default_image": resolved.has_default_image,
                        "unsupported": unsupported,
                        "notes": file.notes,
                        "runnable": runnable,
                        "runtime": resolved.runtime,
                        "name": self.name.as_ref().or(file.name.as_ref()),
                        "choices": search.demands.iter().map(choice).collect::<Vec<_>>(),
                        "command": job.command.iter().chain(&job.args).collect::<Vec<_>>(),
                        "env": job.env.keys().collect::<Vec<_>>(),
                        "secrets": job.secrets.keys().collect::<Vec<_>>(),
                        "missing": resolved.missing,
                        "ports": file.ports,
                        "upload": match &scan {
                            Ok(scan) => json!({ "from": scan.sources, "files": scan.files(), "bytes": scan.bytes(), "skipped": scan.skipped, "withheld": scan.withheld, "refused": scan.refused }),
                            Err(error) => json!({ "error": error }),
                        },
        });

        let mut rows = Vec::new();
        for (index, demand) in search.demands.iter().enumerate() {
            let head = if index == 0 {
                "hardware"
            } else if file.ordered {
                "or else"
            } else {
                "or"
            };
            let limit =
                demand.limit.map(|limit| format!(", at {limit} or less")).unwrap_or_default();
            rows.push((head, format!("{} × {}{limit}", demand.count, demand.query)));
        }
        rows.extend(
            (resolved.nodes > 1).then(|| ("hosts", format!("{}, each with that", resolved.nodes))),
        );
        rows.push(
            job.image
                .as_ref()
                .map_or(("runtime", resolved.runtime.into()), |it| ("image", it.to_string())),
        );
        rows.extend(
            resolved.has_default_image.then(|| ("", "or the default that suits the card".into())),
        );
        let join = |words: Vec<String>, with| {
            Some(printable(words.join(with).trim())).filter(|it| !it.is_empty())
        };
        let lists = match &file.scripts {
            Some([setup, run]) => {
                vec![("setup", vec![setup.clone()], ""), ("run", vec![run.clone()], "")]
            }
            None => vec![("command", [&job.command[..], &job.args].concat(), " ")],
        };
        let lists = lists.into_iter().chain([
            ("env", job.env.keys().cloned().collect(), ", "),
            ("secrets", job.secrets.keys().cloned().collect(), ", "),
            ("missing", resolved.missing.clone(), ", "),
            ("ports", file.ports.iter().map(u16::to_string).collect(), ", "),
        ]);
        rows.extend(lists.filter_map(|(head, words, with)| Some((head, join(words, with)?))));
        match &scan {
            Ok(scan) if scan.uploads.is_empty() => rows.extend(scan.remarks(INCLUDING)),
            Ok(scan) => rows
                .extend([("upload", scan.describe())].into_iter().chain(scan.remarks(INCLUDING))),
            Err(error) => rows.push(("upload", error.clone())),
        }
        rows.extend(file.notes.iter().map(crate::jobfile::FileNote::row));
        Ok(Preview { runnable, details, rows })
    }
}
