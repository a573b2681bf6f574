//! Shows how a job was parsed, without renting anything.

use gpumart_inference::{Scaling, Target};
use gpumart_jobs::{Error, ErrorKind};
use gpumart_market::Demand;
use gpumart_net::Home;
use gpumart_protocol::printable;
use gpumart_storage::Location;
use serde_json::json;

use super::{
    git,
    prepare::{INCLUDING, ResolvedJob},
    service_plan::ServicePlan,
};
use crate::{image, spec::JobSpec, sweep};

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

    /// A pipeline's details are its first step's, with all of them under `steps`.
    fn build_preview(&self, home: &Home) -> anyhow::Result<Preview> {
        let steps = self.read()?;
        let name = self.name.clone().or(steps[0].file.pipeline.clone());
        let mut steps = steps
            .into_iter()
            .map(|it| self.preview_step(it, home))
            .collect::<anyhow::Result<Vec<_>>>()?;
        if steps.len() == 1 {
            return Ok(steps.remove(0));
        }
        let (runnable, mut details) =
            (steps.iter().all(|it| it.runnable), steps[0].details.clone());
        for key in ["unsupported", "notes", "missing"] {
            let all = steps.iter().filter_map(|it| it.details[key].as_array()).flatten();
            details[key] = all.cloned().collect();
        }
        (details["runnable"], details["name"]) = (json!(runnable), json!(name));
        details["steps"] = steps.iter().map(|it| it.details.clone()).collect();
        let rows = (1..).zip(steps).flat_map(|(number, step): (u32, _)| {
            let name =
                step.details["name"].as_str().map(|it| format!(", {it}")).unwrap_or_default();
            [("step", format!("{number}{name}"))].into_iter().chain(step.rows)
        });
        Ok(Preview { runnable, details, rows: rows.collect() })
    }

    fn preview_step(&self, resolved: ResolvedJob, home: &Home) -> anyhow::Result<Preview> {
        let (job, file, search) = (&resolved.job, &resolved.file, self.search(&resolved, false)?);
        let mut gpus: Vec<String> = match self.selection.names_hardware() {
            true => self.selection.gpu_model().into_iter().collect(),
            false => file.gpus.iter().filter_map(|gpu| gpu.model.clone()).collect(),
        };
        let mut seen = std::collections::HashSet::new();
        gpus.retain(|model| seen.insert(model.clone()));
        let mut unsupported: Vec<&str> = file.notes.iter().map(|note| &*note.key).collect();
        unsupported.retain(|key| seen.insert((*key).to_owned()));
        // A file may be checked on a machine that lacks its folders.
        let scan = self.scan(&resolved, home).map_err(|error| format!("{error:#}"));
        let runnable = scan.is_ok()
            && !resolved.lacks_run
            && resolved.missing.is_empty()
            && file.notes.iter().all(|it| !it.refused);

        let choice = |it: &Demand| {
            let query = it.query.to_string();
            json!({ "query": query, "count": it.count, "max_price": it.limit })
        };
        let command = [&job.command[..], &job.args].concat();
        let env = Vec::from_iter(job.env.keys().cloned());
        let secrets = Vec::from_iter(job.secrets.keys().cloned());
        let upload = match &scan {
            Ok(scan) => json!({
                "from": scan.sources,
                "files": scan.files(),
                "bytes": scan.bytes(),
                "skipped": scan.skipped,
                "withheld": scan.withheld,
                "refused": scan.refused,
            }),
            Err(error) => json!({ "error": error }),
        };
        let tasks = sweep::count(&self.each)?;
        let parallel = self.parallel.or(file.workers).unwrap_or(sweep::DEFAULT_PARALLEL).min(tasks);
        let shown =
            |url: &String| url.parse::<Location>().map_or(printable(url), |it| it.to_string());
        let models = file.models.iter().map(|(url, path)| (shown(url), path.clone(), false));
        let data =
            file.data.iter().map(|it| (shown(&it.url), Some(it.target.clone()), it.writes_back));
        let data = Vec::from_iter(data.chain(models));
        let image = match resolved.has_default_image {
            true => Some(image::likely_default(&search.demands[0].query).to_owned()),
            false => job.image.as_ref().map(ToString::to_string),
        };
        let mut details = json!({
            "gpus": gpus,
            "count": search.demands[0].count,
            "nodes": resolved.nodes,
            "image": image,
            "default_image": resolved.has_default_image,
            "unsupported": unsupported,
            "notes": file.notes,
            "runnable": runnable,
            "runtime": resolved.runtime,
            "name": self.name.as_ref().or(file.name.as_ref()),
            "choices": search.demands.iter().map(choice).collect::<Vec<_>>(),
            "command": command,
            "env": env,
            "secrets": secrets,
            "missing": resolved.missing,
            "ports": file.ports,
            "upload": upload,
            "data": data.iter().map(|(url, target, writes_back)| json!({ "url": url, "path": target, "writes_back": writes_back })).collect::<Vec<_>>(),
            "volumes": file.volumes,
            "tasks": tasks,
            "parallel": parallel,
            "retries": self.retries.or(file.retries).unwrap_or(0),
            "idle_seconds": job.idle_seconds.or(file.idle_s),
        });

        let mut rows = Vec::new();
        if let Some(ServicePlan { rules, port, slots, probe }) = &resolved.service {
            let Scaling { min, max, target, .. } = rules.scaling;
            details["service"] = json!({ "port": port, "probe": probe.path, "concurrency": slots, "min_replicas": min, "max_replicas": max, "target": target, "spot": rules.is_spot, "on_demand": rules.base_on_demand, "fallback": rules.is_spot && rules.falls_back });
            let replicas = match target {
                _ if min == max => min.to_string(),
                Target::Concurrency(each) => {
                    format!("{min} to {max}, one for each {each} open requests")
                }
                Target::Rate(each) => {
                    format!("{min} to {max}, one for each {each} requests a second")
                }
            };
            let path = printable(probe.path.as_deref().unwrap_or("/"));
            rows.extend([
                ("replicas", replicas),
                ("serves", format!("port {port}, once it answers {path}")),
            ]);
        }
        let or = if file.ordered { "or else" } else { "or" };
        for (index, Demand { query, count, limit, .. }) in search.demands.iter().enumerate() {
            let limit = limit.map(|limit| format!(", at {limit} or less")).unwrap_or_default();
            let head = if index == 0 { "hardware" } else { or };
            rows.push((head, format!("{count} × {query}{limit}")));
        }
        if !self.each.is_empty() {
            rows.push(("sweep", format!("{tasks} tasks, on up to {parallel} leases")));
        }
        if resolved.lacks_run {
            rows.push(("missing", "a command after `--`, for the pool's tasks".into()));
        }
        if resolved.nodes > 1 {
            rows.push(("hosts", format!("{}, each with that", resolved.nodes)));
        }
        rows.push(image.map_or(("runtime", resolved.runtime.into()), |it| ("image", it)));
        if resolved.has_default_image {
            rows.push(("", "or the default that suits the card".into()));
        }
        let mut texts = match file.scripts.clone() {
            Some([setup, run]) => vec![("setup", setup), ("run", run)],
            None => vec![("command", command.join(" "))],
        };
        let ports = Vec::from_iter(file.ports.iter().map(u16::to_string));
        let lists = [
            ("env", &env),
            ("secrets", &secrets),
            ("missing", &resolved.missing),
            ("ports", &ports),
        ];
        texts.extend(lists.map(|(head, words)| (head, words.join(", "))));
        let texts = texts.into_iter().map(|(head, text)| (head, printable(text.trim())));
        rows.extend(texts.filter(|(_, text)| !text.is_empty()));
        match &scan {
            Ok(scan) if scan.uploads.is_empty() => {}
            Ok(scan) => rows.push(("upload", scan.describe())),
            Err(error) => rows.push(("upload", error.clone())),
        }
        rows.extend(file.git.iter().map(|it| ("workdir", git::shown(it))));
        for (url, target, writes_back) in &data {
            let to =
                target.as_ref().map(|it| format!(", at {}", printable(it))).unwrap_or_default();
            let how = if *writes_back { ", copied in and written back" } else { "" };
            rows.push(("data", format!("{url}{to}{how}")));
        }
        rows.extend(
            file.volumes
                .iter()
                .map(|it| ("volume", printable(&format!("{}, at {}", it.name, it.path)))),
        );
        rows.extend(scan.iter().flat_map(|scan| scan.remarks(INCLUDING)));
        rows.extend(file.notes.iter().map(|note| note.row()));
        Ok(Preview { runnable, details, rows })
    }
}
