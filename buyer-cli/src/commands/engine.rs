//! `gpumart engine`.

mod login;

use clap::{Args, Subcommand};
use gpumart_buyer::run_engine;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use self::login::LoginUnit;
use crate::{
    context::Context,
    terminal::{known_fields, print, print_json},
};

/// Show the process that carries your jobs on. Any command starts it when it is needed
#[derive(Debug, Args)]
pub struct EngineCommand {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Start it at each login, so that jobs go on after a reboot with no command
    Install,
    /// Undo `install`
    Uninstall,
    /// Stop it until the next command. Jobs stay open, and keepers go on paying
    Stop,
    /// Be the engine, in place of any that runs
    Run {
        /// Exit once no job is open, or at once if an engine runs
        #[arg(long)]
        until_idle: bool,
    },
}

impl EngineCommand {
    /// Whether it is the engine itself, which logs as a daemon does.
    pub fn is_daemon(&self) -> bool {
        matches!(self.action, Some(Action::Run { .. }))
    }

    /// Runs the command.
    pub async fn run(self, context: &Context) -> anyhow::Result<()> {
        let config = context.config();
        let unit = || LoginUnit::of(&config);
        match self.action {
            Some(Action::Run { until_idle }) => {
                // One that a command has started outlives that command's terminal.
                let _hangups = until_idle.then(|| signal(SignalKind::hangup())).transpose()?;
                return Ok(run_engine(config, !until_idle).await?);
            }
            Some(Action::Install) => unit()?.install(&config)?,
            Some(Action::Uninstall) => unit()?.uninstall()?,
            Some(Action::Stop) => drop(config.stop_engine().await),
            None => {}
        }
        let (engine, log) = (config.engine().await, config.engine_log()?);
        let unit = unit().ok().map(|it| it.file).filter(|it| it.exists());
        let (pid, socket) = engine.map(|it| (it.pid, it.socket)).unzip();
        if context.json {
            return print_json(
                &json!({ "pid": pid, "socket": socket, "log": log, "login_unit": unit }),
            );
        }
        let rows = [
            ("engine", Some(pid.map_or("not running".into(), |it| format!("process {it}")))),
            ("socket", socket.map(|it| it.display().to_string())),
            ("log", Some(log.display().to_string())),
            (
                "at login",
                Some(unit.map_or("no: see `gpumart engine install`".into(), |it| {
                    it.display().to_string()
                })),
            ),
        ];
        print(&known_fields(rows))
    }
}
