//! The systemd user unit, or launchd agent, that starts the engine at login.

use std::{
    ffi::OsStr,
    fs, io,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::PathBuf,
};

use anyhow::Context;
use gpumart_buyer::Config;
use gpumart_payments::write_private;

const IS_LAUNCHD: bool = cfg!(target_os = "macos");

/// The unit of one home on one network.
pub(super) struct LoginUnit {
    name: String,
    pub(super) file: PathBuf,
}

/// What a unit starts.
struct Launch {
    executable: String,
    variables: Vec<(&'static str, String)>,
    log: String,
}

fn text(value: impl AsRef<OsStr>) -> anyhow::Result<String> {
    let value = value.as_ref();
    let plain = value.to_str().filter(|it| !it.contains(char::is_control));
    Ok(plain.with_context(|| format!("a login unit cannot hold {value:?}"))?.to_owned())
}

impl LoginUnit {
    pub(super) fn of(config: &Config) -> anyhow::Result<Self> {
        let hash = blake3::hash(config.engine_log()?.as_os_str().as_bytes()).to_hex();
        let name = format!("gpumart-engine-{}", &hash[..8]);
        let file = match IS_LAUNCHD {
            true => {
                dirs::home_dir().map(|it| it.join(format!("Library/LaunchAgents/{name}.plist")))
            }
            false => dirs::config_dir().map(|it| it.join(format!("systemd/user/{name}.service"))),
        };
        Ok(Self { name, file: file.context("you have no home folder")? })
    }

    /// The link that `systemctl --user enable` would make.
    fn link(&self) -> PathBuf {
        self.file.with_file_name("default.target.wants").join(format!("{}.service", self.name))
    }

    pub(super) fn install(&self, config: &Config) -> anyhow::Result<()> {
        let variables =
            config.variables().into_iter().map(|(name, value)| Ok((name, text(value)?)));
        let launch = Launch {
            executable: text(config.executable.as_ref().context("cannot find this executable")?)?,
            variables: variables.collect::<anyhow::Result<_>>()?,
            log: text(config.engine_log()?)?,
        };
        self.uninstall()?;
        // The unit is private, since an RPC server's address can hold a key.
        let write = || {
            if IS_LAUNCHD {
                fs::create_dir_all(self.file.with_file_name(""))?;
                write_private(&self.file, launch.plist(&self.name).as_bytes())?;
            } else {
                fs::create_dir_all(self.link().with_file_name(""))?;
                write_private(&self.file, launch.service().as_bytes())?;
                symlink(&self.file, self.link())?;
            }
            anyhow::Ok(())
        };
        write().with_context(|| format!("cannot write {}", self.file.display()))
    }

    pub(super) fn uninstall(&self) -> anyhow::Result<()> {
        for path in [self.link(), self.file.clone()] {
            let removed = fs::remove_file(&path);
            let removed = removed
                .or_else(|it| if it.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(it) });
            removed.with_context(|| format!("cannot delete {}", path.display()))?;
        }
        Ok(())
    }
}

impl Launch {
    fn service(&self) -> String {
        let literal = |text: &str| text.replace('%', "%%");
        let quoted =
            |text: &str| format!("\"{}\"", literal(text).replace('\\', r"\\").replace('"', "\\\""));
        let variables =
            self.variables.iter().map(|(name, value)| quoted(&format!("{name}={value}")));
        let lines = [
            "[Unit]\nDescription=gpumart's engine, which carries open jobs on\n\n[Service]".into(),
            format!("ExecStart={} engine run", quoted(&self.executable)),
            format!("Environment={}", Vec::from_iter(variables).join(" ")),
            format!("StandardError=append:{}", literal(&self.log)),
            "Restart=on-failure\nRestartSec=5\n\n[Install]\nWantedBy=default.target\n".into(),
        ];
        lines.join("\n")
    }

    fn plist(&self, name: &str) -> String {
        let string = |text: &str| {
            format!(
                "<string>{}</string>",
                text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
            )
        };
        let variables = self
            .variables
            .iter()
            .map(|(name, value)| format!("<key>{name}</key>{}", string(value)));
        let entries = [
            ("Label", string(name)),
            (
                "ProgramArguments",
                format!(
                    "<array>{}</array>",
                    [&self.executable, "engine", "run"].map(string).concat()
                ),
            ),
            ("EnvironmentVariables", format!("<dict>{}</dict>", String::from_iter(variables))),
            ("StandardErrorPath", string(&self.log)),
            ("RunAtLoad", "<true/>".into()),
            ("KeepAlive", "<dict><key>SuccessfulExit</key><false/></dict>".into()),
        ];
        let entries = entries.map(|(key, value)| format!("  <key>{key}</key>{value}\n")).concat();
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<plist version=\"1.0\"><dict>\n{entries}</dict></plist>\n"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_paths_stay_text_in_both_kinds_of_unit() {
        let launch = Launch {
            executable: "/my bin/gpumart".into(),
            variables: vec![("GPUMART_HOME", r#"/a "b" 5%h \ <&>"#.into())],
            log: "/5%h/engine.log".into(),
        };
        let service = launch.service();
        assert!(service.contains("ExecStart=\"/my bin/gpumart\" engine run\n"), "{service}");
        assert!(
            service.contains(r#"Environment="GPUMART_HOME=/a \"b\" 5%%h \\ <&>""#),
            "{service}"
        );
        assert!(service.contains("StandardError=append:/5%%h/engine.log\n"), "{service}");
        assert!(launch.plist("it").contains(r#"<string>/a "b" 5%h \ &lt;&amp;&gt;</string>"#));
        assert!(text("/a\nExecStartPre=/bin/false").is_err());
    }
}
