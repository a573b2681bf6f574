//! The process that runs a job's program in wasmtime.

use std::{convert::Infallible, fs::File, sync::Arc, thread};

use gpumart_protocol::{EndReason, MIB, log::Stream};
use wasmtime::{Linker, ResourceLimiter, Result, Store, Trap, component};
use wasmtime_wasi::{
    FsPerms, I32Exit, WasiCtx, WasiCtxView, WasiView,
    cli::InputFile,
    p1::{self, WasiP1Ctx},
    p2::{self, bindings::sync::CommandPre},
};

use super::{
    modules::{Code, Compiled},
    report::JobReport,
    stdio::{Output, Reporter},
};
use crate::{
    confine,
    cuda::{self, Cuda},
    job::{JobFolder, Outcome, Spec, job_variables},
};

/// What a shell shows for an abort, and wasmtime's own CLI for a trap.
const TRAP_EXIT_CODE: i32 = 134;
const STACK_BYTES: usize = 16 << 20;

/// A program that is compiled and linked. Calling it runs the job, and gives its exit code.
type Ready = Box<dyn FnOnce(&mut Store<Guest>) -> Result<i32>>;

struct Guest {
    wasi: WasiP1Ctx,
    memory: MemoryBudget,
    cuda: Cuda,
}

impl WasiView for Guest {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        self.wasi.ctx()
    }
}

pub(crate) fn run(folder: &JobFolder) -> anyhow::Result<()> {
    confine::die_with_parent();
    let (mut spec, config) = (folder.spec()?, folder.config()?);
    let reporter = Arc::new(Reporter::take_stdout()?);
    let runs_tasks = spec.job.runs_tasks;
    folder.take_secrets(&mut spec.job, runs_tasks)?;
    spec.job.env.extend(folder.task().map(|task| task.env).unwrap_or_default());
    confine::limit_memory(&spec.limits);
    let code = Code::fetch(folder, &spec.job, &config);
    let is_confined = confine::restrict(folder, &spec.hardware, &config)?;
    let (cuda, folder) = (Cuda::new(&spec.hardware, &config, is_confined), folder.clone());
    let job = move || {
        let Err(outcome) = code.and_then(|code| execute(&reporter, &folder, &spec, code, cuda));
        reporter.end(outcome)
    };
    let _ = thread::Builder::new().stack_size(STACK_BYTES).spawn(job)?.join();
    anyhow::bail!("the runtime panicked")
}

fn execute(
    reporter: &Arc<Reporter>,
    folder: &JobFolder,
    spec: &Spec,
    code: Code,
    cuda: Cuda,
) -> Result<Infallible, Outcome> {
    let (engine, compiled) = code.wait()?;
    let guest = sandbox(reporter, folder, spec, cuda).map_err(|error| {
        eprintln!("cannot make the sandbox: {error:#}");
        Outcome::provider_failed("the sandbox could not be made")
    })?;
    let mut store = Store::new(&engine, guest);
    store.limiter(|guest| &mut guest.memory);
    let ready = link(compiled).map_err(Outcome::bad_program)?;

    reporter.send(&JobReport::Started);
    let outcome = ready(&mut store).map_or_else(|error| aborted(&error), Outcome::exited);
    // Exit without dropping the store, so that the buyer is not billed for freeing it.
    reporter.end(outcome)
}

/// The outcome of a program that called `exit` or trapped, and so did not return.
fn aborted(error: &wasmtime::Error) -> Outcome {
    if let Some(exit) = error.downcast_ref::<I32Exit>() {
        return Outcome::exited(exit.0);
    }
    let trap = error.downcast_ref::<Trap>();
    let cause = trap.map_or_else(|| error.root_cause().to_string(), Trap::to_string);
    Outcome { exit_code: Some(TRAP_EXIT_CODE), ..Outcome::because(EndReason::Trapped, &cause) }
}

/// The job gets its streams, its arguments and its work folder as `/`. It gets no network.
fn sandbox(reporter: &Arc<Reporter>, folder: &JobFolder, spec: &Spec, cuda: Cuda) -> Result<Guest> {
    let Spec { job, limits, .. } = spec;
    let mut wasi = WasiCtx::builder();
    wasi.stdin(InputFile::new(File::from(rustix::stdio::stdin().try_clone_to_owned()?)))
        .stdout(Output(reporter.clone(), Stream::Stdout))
        .stderr(Output(reporter.clone(), Stream::Stderr))
        .arg("job")
        .args(&job.args)
        .envs(&job_variables(job).collect::<Vec<_>>())
        .allow_tcp(false)
        .allow_udp(false)
        .allow_ip_name_lookup(false)
        .allow_blocking_current_thread(true)
        .initial_cwd("/")
        .preopened_dir(folder.work(), "/", FsPerms::ReadWrite)?;

    let memory =
        MemoryBudget { reporter: reporter.clone(), limit_mib: limits.memory_mib, used_bytes: 0 };
    Ok(Guest { wasi: wasi.build_p1(), memory, cuda })
}

fn link(compiled: Compiled) -> Result<Ready> {
    match compiled {
        Compiled::Module(module) => {
            let mut linker = Linker::new(module.engine());
            cuda::add_to_linker(&mut linker, |guest: &mut Guest| &mut guest.cuda)?;
            p1::add_to_linker_sync(&mut linker, |guest: &mut Guest| &mut guest.wasi)?;
            // wasmtime's own `proc_exit` turns a code of 126 or more into a trap.
            let exit = |code: i32| Result::<()>::Err(I32Exit(code).into());
            linker.allow_shadowing(true).func_wrap("wasi_snapshot_preview1", "proc_exit", exit)?;
            let linked = linker.instantiate_pre(&module)?;
            Ok(Box::new(move |store| {
                let instance = linked.instantiate(&mut *store)?;
                instance.get_typed_func::<(), ()>(&mut *store, "_start")?.call(store, ())?;
                Ok(0)
            }))
        }
        Compiled::Component(component) => {
            let mut linker = component::Linker::new(component.engine());
            p2::add_to_linker_sync(&mut linker)?;
            let linked = CommandPre::new(linker.instantiate_pre(&component)?)?;
            Ok(Box::new(move |store| {
                let result = linked.instantiate(&mut *store)?.wasi_cli_run().call_run(store)?;
                Ok(result.is_err().into())
            }))
        }
    }
}

/// Counts all of a job's memories and tables together.
struct MemoryBudget {
    reporter: Arc<Reporter>,
    limit_mib: u64,
    used_bytes: u64,
}

impl MemoryBudget {
    /// Ends a job that exceeds the limit, because it might retry a refused allocation for ever.
    fn grow(&mut self, current: usize, desired: usize, most: Option<usize>, width: usize) -> bool {
        let limit_mib = self.limit_mib;
        let more = (desired.saturating_sub(current) as u64).saturating_mul(width as u64);
        let used_bytes = self.used_bytes.saturating_add(more);
        if used_bytes > limit_mib * MIB {
            let detail = format!("the job's memory is limited to {limit_mib} MiB");
            self.reporter.end(Outcome::because(EndReason::MemoryLimit, &detail));
        }
        let allowed = most.is_none_or(|most| desired <= most);
        if allowed {
            self.used_bytes = used_bytes;
        }
        allowed
    }
}

impl ResourceLimiter for MemoryBudget {
    fn memory_growing(&mut self, now: usize, to: usize, most: Option<usize>) -> Result<bool> {
        Ok(self.grow(now, to, most, 1))
    }

    fn table_growing(&mut self, now: usize, to: usize, most: Option<usize>) -> Result<bool> {
        Ok(self.grow(now, to, most, size_of::<usize>()))
    }
}
