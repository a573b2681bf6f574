//! `--dry-run`: the job as it was understood.

use gpumart_node::Home;
use gpumart_protocol::printable;
use serde_json::json;

use super::{Run, prepare::INCLUDING};
use crate::terminal::{facts, print, print_json};

impl Run {
    /// Prints the job, and uses no network.
    pub fn show(&self, home: &Home, json: bool) -> anyhow::Result<()> {
        let reading = self.read()?;
        let (job, file, search) = (&reading.job, &reading.file, self.search(&reading, false)?);
        let mut gpus: Vec<String> = match self.flags.selection.names_hardware() {
            true => self.flags.selection.model().into_iter().collect(),
            false => file.gpus.iter().filter_map(|gpu| gpu.model.clone()).collect(),
        };
        let mut seen = std::collections::HashSet::new();
        gpus.retain(|model| seen.insert(model.clone()));
        let mut unsupported: Vec<&str> = file.notes.iter().map(|note| &*note.key).collect();
        unsupported.retain(|key| seen.insert((*key).to_owned()));
        // A file may be checked on a machine that lacks its folders.
        let scan = self.scan(&reading, home).map_err(|error| format!("{error:#}"));
        let runnable =
            scan.is_ok() && reading.missing.is_empty() && file.notes.iter().all(|it| !it.refused);

        if json {
            let choice = |it: &gpumart_market::Demand| json!({ "query": it.query.to_string(), "count": it.count, "max_price": it.limit });
            return print_json(&json!({
                "gpus": gpus,
                "count": search.demands[0].count,
                "nodes": reading.nodes,
                "image": job.image,
                "default_image": reading.has_default_image,
                "unsupported": unsupported,
                "notes": file.notes,
                "runnable": runnable,
                "runtime": reading.runtime,
                "name": self.flags.name.as_ref().or(file.name.as_ref()),
                "choices": search.demands.iter().map(choice).collect::<Vec<_>>(),
                "command": job.command.iter().chain(&job.args).collect::<Vec<_>>(),
                "env": job.env.keys().collect::<Vec<_>>(),
                "secrets": job.secrets.keys().collect::<Vec<_>>(),
                "missing": reading.missing,
                "ports": file.ports,
                "upload": match &scan {
                    Ok(scan) => json!({ "from": scan.sources, "files": scan.files(), "bytes": scan.bytes(), "skipped": scan.skipped, "withheld": scan.withheld, "refused": scan.refused }),
                    Err(error) => json!({ "error": error }),
                },
            }));
        }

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
            (reading.nodes > 1).then(|| ("hosts", format!("{}, each with that", reading.nodes))),
        );
        rows.push(
            job.image
                .as_ref()
                .map_or(("runtime", reading.runtime.into()), |it| ("image", it.to_string())),
        );
        rows.extend(
            reading.has_default_image.then(|| ("", "or the default that suits the card".into())),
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
            ("missing", reading.missing.clone(), ", "),
            ("ports", file.ports.iter().map(u16::to_string).collect(), ", "),
        ]);
        rows.extend(lists.filter_map(|(head, words, with)| Some((head, join(words, with)?))));
        match &scan {
            Ok(scan) if scan.uploads.is_empty() => rows.extend(scan.remarks(INCLUDING)),
            Ok(scan) => rows
                .extend([("upload", scan.describe())].into_iter().chain(scan.remarks(INCLUDING))),
            Err(error) => rows.push(("upload", error.clone())),
        }
        rows.extend(file.notes.iter().map(crate::jobfile::Note::row));
        let verdict = if runnable { "This job can run." } else { "This job cannot run as it is." };
        print(&format!("{}\n{verdict} Nothing was rented.", facts(rows)))
    }
}
