//! Reading and checking all that a run needs from this machine, before anything is paid.

use std::{
    env,
    fs::{self, File},
    io::Read,
    path::Path,
};

use anyhow::{Context, ensure};
use gpumart_protocol::{
    Job, RequestedLimits, Wasm, WorkPath,
    program::{self, Program},
};

use super::Run;
use crate::commands::conclude::DEFAULT_OUT;
use crate::{
    files::{self, Source, Upload},
    rent::Wish,
};

/// Where a program that is too large for the request goes in the work folder.
const PROGRAM_PATH: &str = ".gpumart-program.wasm";
const MAX_LABELS: usize = 16;

impl Run {
    pub(super) fn prepare(&self, count: u32) -> anyhow::Result<(Wish, Vec<Upload>)> {
        let program = read_program(&self.program)
            .with_context(|| format!("cannot run {}", self.program.display()))?;
        let mut uploads = match &self.workdir {
            Some(folder) => files::scan(folder)
                .with_context(|| format!("cannot upload {}", folder.display()))?,
            None => Vec::new(),
        };
        let out = self.out.as_deref().unwrap_or(Path::new(DEFAULT_OUT));
        check_writable(out).with_context(|| format!("cannot save files in {}", out.display()))?;

        if let Some(file) = &self.handoff {
            ensure!(!file.exists(), "{} exists already", file.display());
            let folder = std::path::absolute(file)?.with_file_name("");
            ensure!(folder.is_dir(), "there is no folder {}", folder.display());
            check_writable(&folder).with_context(|| format!("cannot write {}", file.display()))?;
        }
        if let Some(file) = &self.stdin {
            File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
        }

        let binary = program.bytes();
        let wasm = if binary.len() <= Wasm::MAX_INLINE_BYTES {
            Wasm::inline(binary)
        } else {
            let path: WorkPath = PROGRAM_PATH.parse()?;
            uploads.retain(|upload| upload.path != path);
            let file = Some((Source::Memory(binary.to_vec().into()), binary.len() as u64));
            uploads.push(Upload { path: path.clone(), file });
            Wasm::Path(path)
        };
        let job = Job {
            wasm,
            args: self.args.clone(),
            env: self.env.iter().map(|text| variable(text)).collect::<Result<_, _>>()?,
            stdin: self.has_input(),
            limits: RequestedLimits {
                seconds: self.time.map(|time| time.as_millis().div_ceil(1000) as u64),
                memory_mib: self.memory,
                disk_mib: self.disk,
                output_mib: None,
            },
        };
        job.validate()?;
        ensure!(self.label.len() <= MAX_LABELS, "a lease has at most {MAX_LABELS} labels");
        let (labels, deposits_all) = (self.label.iter().cloned().collect(), self.handoff.is_some());
        let prepay_s = self.prepay.map_or(0, |time| time.as_secs());
        let sizes = uploads.iter().filter_map(|upload| Some(upload.file.as_ref()?.1));
        let upload_bytes = (!uploads.is_empty()).then(|| sizes.sum());
        Ok((
            Wish {
                job,
                count,
                name: self.name.clone(),
                labels,
                prepay_s,
                deposits_all,
                upload_bytes,
            },
            uploads,
        ))
    }
}

fn read_program(path: &Path) -> anyhow::Result<Program> {
    let mut file = Vec::new();
    File::open(path)?.take(program::MAX_BYTES + 1).read_to_end(&mut file)?;
    // Text may have been saved with a byte-order mark, or as UTF-16.
    if encoding_rs::Encoding::for_bom(&file).is_some() {
        file = encoding_rs::UTF_8.decode(&file).0.as_bytes().to_vec();
    }
    Ok(Program::read(&file)?)
}

/// Checks that a folder could be made and written to, and makes nothing.
fn check_writable(folder: &Path) -> anyhow::Result<()> {
    let folder = std::path::absolute(folder)?;
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
    ensure!(fs::metadata(nearest)?.is_dir(), "{} is not a folder", nearest.display());
    Ok(tempfile::tempfile_in(nearest).map(drop)?)
}

fn variable(text: &str) -> anyhow::Result<(String, String)> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Ok((text.to_owned(), env::var(text).with_context(|| format!("--env {text}"))?)),
    }
}
