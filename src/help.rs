//! Lists the commands in `gpumart --help` by who uses them.

use std::fmt::Write;

use clap::Command;

const ROLES: [(&str, &[&str]); 8] = [
    ("Rent GPUs", &["offers", "run", "rent", "serve", "size", "compare"]),
    (
        "Follow your jobs",
        &["jobs", "ps", "logs", "attach", "top", "extend", "stop", "start", "down"],
    ),
    ("Work in a lease", &["exec", "ssh", "cp", "forward", "share", "volumes"]),
    ("Buy tokens, or let an agent buy", &["models", "proxy", "mcp"]),
    ("Pay, and check what you got", &["wallet", "costs", "audit", "verify", "engine"]),
    ("Host", &["provide", "sell", "doctor", "earnings"]),
    ("Run a network", &["node", "network", "devnet"]),
    ("Get started", &["demo", "completions"]),
];

/// clap has headings only for flags, so the list is written into the help's template.
pub(crate) fn by_role(command: Command) -> Command {
    let (heading, name_style) =
        (command.get_styles().get_header(), command.get_styles().get_literal());
    let mut template = "{about}\n\n{usage-heading} {usage}\n".to_owned();
    for (role, names) in ROLES {
        let _ = write!(template, "\n{heading}{role}:{heading:#}\n");
        for listed in names.iter().filter_map(|name| command.find_subcommand(name)) {
            let (name, about) = (listed.get_name(), listed.get_about().unwrap_or_default());
            let _ = writeln!(template, "  {name_style}{name:12}{name_style:#} {about}");
        }
    }
    let _ = write!(template, "\n{heading}Options:{heading:#}\n{{options}}{{after-help}}");
    command.help_template(template)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn each_command_is_listed_once() {
        let command = crate::Cli::command();
        let help = by_role(command.clone()).render_help().to_string();
        for name in command.get_subcommands().filter(|it| !it.is_hide_set()).map(Command::get_name)
        {
            assert_eq!(help.matches(&format!("\n  {name} ")).count(), 1, "{name} in {help}");
        }
    }
}
