//! Compiled programs, and their cache.
//!
//! The cache holds native code, so a job's process loses all access to it before the job runs. A
//! separate process compiles, stores the result under the program's hash, and passes it back.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    process::{self, Child, Stdio},
    time::SystemTime,
};

use anyhow::Context;
use gpumart_guest::workdir::WorkDir;
use gpumart_protocol::{
    Job, Wasm,
    program::{self, Program},
};
use wasmtime::{Config, Engine, Module, Precompiled, component::Component};

use super::WorkerTask;
use crate::{
    config::RuntimeConfig,
    job::{JobFolder, Outcome},
};

const CACHE_BYTES: u64 = 2 << 30;
const BAD_PROGRAM: i32 = 3;

pub(super) enum Compiled {
    Module(Module),
    Component(Component),
}

/// A job's native code, which may still be compiling.
pub(super) struct Code(Engine, CodeSource);

enum CodeSource {
    Cache(Vec<u8>),
    Compiler(Child),
}

fn engine() -> anyhow::Result<Engine> {
    // A memory image is a deleted file, which would count against the job's disk.
    Engine::new(Config::new().memory_init_cow(false)).map_err(|error| anyhow::anyhow!("{error:#}"))
}

fn read_program(work: &WorkDir, job: &Job) -> anyhow::Result<Vec<u8>> {
    let wasm = job.wasm.as_ref().context("the job has no program")?;
    let mut file = wasm.inline_bytes()?.unwrap_or_default();
    if let Wasm::Path(path) = wasm {
        let (upload, _) = work.read(path).with_context(|| format!("cannot read {path}"))?;
        upload.take(program::MAX_BYTES + 1).read_to_end(&mut file)?;
    }
    Ok(file)
}

/// The key includes the engine's settings, since the code depends on wasmtime's version and CPU.
fn entry(config: &RuntimeConfig, engine: &Engine, program: &[u8]) -> PathBuf {
    let mut settings = DefaultHasher::new();
    engine.precompile_compatibility_hash().hash(&mut settings);
    config.modules.join(format!("{}-{:016x}", blake3::hash(program), settings.finish()))
}

/// An entry ends in the hash of the rest, so that a damaged one is never run.
fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let mut code = fs::read(path).ok()?;
    let hash = code.split_off(code.len().checked_sub(blake3::OUT_LEN)?);
    let _ = File::open(path).and_then(|entry| entry.set_modified(SystemTime::now()));
    (blake3::hash(&code) == hash[..]).then_some(code)
}

fn write_entry(path: &Path, code: &[u8], cache_bytes: u64) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::NotFound)?;
    fs::create_dir_all(folder)?;
    gpumart_net::replace_file(path, [code, blake3::hash(code).as_bytes().as_slice()].concat())?;

    let dated = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    };
    let mut entries: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(dated).collect();
    entries.sort();
    let mut kept = 0;
    for (_, bytes, path) in entries.into_iter().rev() {
        kept += bytes;
        if kept > cache_bytes {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

fn failed(error: impl std::fmt::Display) -> Outcome {
    eprintln!("cannot compile: {error:#}");
    Outcome::provider_failed("the compiler failed")
}

impl Code {
    pub(super) fn fetch(
        folder: &JobFolder,
        job: &Job,
        config: &RuntimeConfig,
    ) -> Result<Self, Outcome> {
        let work = WorkDir::open(&folder.work()).map_err(failed)?;
        let engine = engine().map_err(failed)?;
        let program = read_program(&work, job).map_err(Outcome::bad_program)?;
        if let Some(code) = read_entry(&entry(config, &engine, &program)) {
            return Ok(Self(engine, CodeSource::Cache(code)));
        }
        let mut command = WorkerTask::Compile.command(folder);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(Self(engine, CodeSource::Compiler(command.spawn().map_err(failed)?)))
    }

    pub(super) fn wait(self) -> Result<(Engine, Compiled), Outcome> {
        let Self(engine, source) = self;
        let code = match source {
            CodeSource::Cache(code) => code,
            CodeSource::Compiler(mut compiler) => {
                let _lifeline = compiler.stdin.take();
                let output = compiler.wait_with_output().map_err(failed)?;
                match output.status.code() {
                    Some(0) => output.stdout,
                    Some(BAD_PROGRAM) => {
                        return Err(Outcome::bad_program(String::from_utf8_lossy(&output.stdout)));
                    }
                    _ => return Err(failed(output.status)),
                }
            }
        };
        #[allow(unsafe_code)]
        // SAFETY: `compile` made the code, just now or as a cache entry whose hash still holds.
        let compiled = unsafe {
            match Engine::detect_precompiled(&code) {
                Some(Precompiled::Component) => {
                    Component::deserialize(&engine, code).map(Compiled::Component)
                }
                _ => Module::deserialize(&engine, code).map(Compiled::Module),
            }
        };
        Ok((engine, compiled.map_err(failed)?))
    }
}

/// Writes a job's compiled program to standard output, or the reason that it is invalid.
pub(crate) fn compile(folder: &JobFolder) -> anyhow::Result<()> {
    // Our standard input closes when the worker ends, and then nobody wants the code.
    std::thread::spawn(|| {
        let _ = io::stdin().read(&mut [0]);
        process::exit(1)
    });
    let (engine, config) = (engine()?, folder.config()?);
    let file = read_program(&WorkDir::open(&folder.work())?, &folder.spec()?.job)?;
    let code = Program::read(&file).map_err(Into::into).and_then(|program| match program {
        Program::Module(binary) => engine.precompile_module(&binary),
        Program::Component(binary) => engine.precompile_component(&binary),
    });
    let code = code.unwrap_or_else(|why| {
        print!("{why:#}");
        let _ = io::stdout().flush();
        process::exit(BAD_PROGRAM)
    });
    if let Err(error) = write_entry(&entry(&config, &engine, &file), &code, CACHE_BYTES) {
        eprintln!("the compiled program is not cached: {error}");
    }
    io::stdout().write_all(&code)?;
    Ok(io::stdout().flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_keeps_what_was_used_last_and_nothing_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let [a, b, c] = ["a", "b", "c"].map(|name| folder.path().join(name));
        for path in [&a, &b] {
            write_entry(path, &[7; 100], 300).unwrap();
            File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        assert_eq!(read_entry(&a), Some(vec![7; 100]));
        write_entry(&c, &[8; 100], 300).unwrap();
        assert_eq!([&a, &b, &c].map(|path| path.exists()), [true, false, true]);
        File::options().write(true).open(&a).unwrap().write_all(b"!").unwrap();
        assert_eq!(read_entry(&a), None);
    }
}
