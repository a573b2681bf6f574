//! Finds the programs that a shell script calls, as far as that is possible without running it.

/// Words after which a command begins.
const PREFIXES: [&str; 17] = [
    "!", "{", "do", "elif", "else", "env", "exec", "if", "nice", "nohup", "timeout", "xargs",
    "sudo", "then", "time", "until", "while",
];
const ENGINES: [&str; 4] = ["docker", "docker-compose", "nvidia-docker", "podman"];

/// Whether a script certainly needs a container engine. It does not if it calls one only in a
/// branch, tests for one first, or ignores the call's failure.
pub(crate) fn needs_engine(script: &str) -> bool {
    let all = commands(script);
    let is_engine = |word: &&str| ENGINES.contains(&word.rsplit('/').next().unwrap_or_default());
    let tests = |(text, end): &(String, char)| {
        let words = words(text);
        let is_condition = !matches!(end, ';' | '\n')
            || script.contains("$?")
            || matches!(text.split_whitespace().next(), Some("if" | "elif" | "!"));
        is_condition
            && matches!(words.first(), Some(&("command" | "hash" | "type" | "which")))
            && words.iter().any(is_engine)
    };
    let is_excused =
        |at: usize| all.get(at + 1).is_some_and(|(next, _)| matches!(next.trim(), "true" | ":"));
    let mut depth = 0_u32;
    let is_sure = |(at, (text, _)): (usize, &(String, char))| {
        match text.split_whitespace().find(|it| !matches!(*it, "then" | "else" | "do")) {
            Some("if" | "case") => depth += 1,
            Some("fi" | "esac") => depth = depth.saturating_sub(1),
            _ => {}
        }
        let follows_test = all[..at].last().is_some_and(|(text, end)| {
            matches!(end, '&' | '|') && matches!(words(text).first(), Some(&("[" | "[[" | "test")))
        });
        depth == 0 && !follows_test && words(text).first().is_some_and(is_engine) && !is_excused(at)
    };
    !all.iter().any(tests) && all.iter().enumerate().any(is_sure)
}

/// Splits a command into words, skipping those before its program.
fn words(command: &str) -> Vec<&str> {
    let mut follows_user = false;
    let is_prefix = |word: &&str| {
        let is_user = std::mem::replace(&mut follows_user, *word == "-u");
        is_user
            || PREFIXES.contains(word)
            || word.starts_with(|c: char| c == '-' || c.is_ascii_digit())
            || word.contains('=')
    };
    command.split_whitespace().skip_while(is_prefix).collect()
}

/// Splits a script into simple commands, each with the character that ends it.
fn commands(script: &str) -> Vec<(String, char)> {
    let (mut all, mut command, mut depth) = (Vec::<(String, char)>::new(), String::new(), 0);
    // These are the character that closes the open quote or array, and the text inside it so far.
    let (mut quote, mut quoted) = (None, String::new());
    let mut lines = script.lines();
    while let Some(line) = lines.next() {
        let (mut chars, mut document_end, mut continues) = (line.chars(), None, false);
        while let Some(c) = chars.next() {
            match (c, quote) {
                ('\\', None | Some('"')) => continues = chars.next().is_none(),
                ('"' | '\'', None) => quote = Some(c),
                ('(', None) if command.ends_with('=') => quote = Some(')'),
                (_, Some(close)) if c == close => {
                    let opened = quoted.split_once("$(").filter(|_| close == '"');
                    let substituted = opened.and_then(|(_, it)| it.split(')').next());
                    let inner =
                        command.trim_end().ends_with("sh -c").then_some(&*quoted).or(substituted);
                    all.extend(inner.map(commands).unwrap_or_default());
                    command += &std::mem::take(&mut quoted).replace(char::is_whitespace, "_");
                    quote = None;
                }
                (_, Some(_)) => quoted.push(c),
                ('#', None) if command.is_empty() || command.ends_with(char::is_whitespace) => {
                    break;
                }
                // An unmatched `)` ends the patterns of a `case`, which are not commands.
                (')', None) if depth == 0 => {
                    command.clear();
                    while all.pop_if(|(_, end)| *end == '|').is_some() {}
                }
                (';' | '&' | '|' | '(' | ')' | '`', None) if !command.ends_with('>') => {
                    depth += i32::from(c == '(') - i32::from(c == ')');
                    all.push((std::mem::take(&mut command), c));
                }
                ('<', None) if chars.as_str().starts_with('<') && !command.ends_with('<') => {
                    let rest = chars.as_str()[1..].trim_start_matches('-');
                    let word = rest.split_whitespace().next().unwrap_or_default();
                    document_end = Some(word.trim_matches(['"', '\'', '\\']))
                        .filter(|it| it.starts_with(|c: char| c.is_alphabetic() || c == '_'));
                    command.push(c);
                }
                _ => command.push(c),
            }
        }
        if quote.is_some() {
            quoted.push('\n');
        } else if !continues {
            all.push((std::mem::take(&mut command), '\n'));
        }
        if let Some(end) = document_end {
            lines.find(|line| line.trim() == end);
        }
    }
    all.retain(|(text, _)| !text.trim().is_empty());
    all
}

#[cfg(test)]
mod tests {
    use super::needs_engine;

    #[test]
    fn a_call_of_docker_is_told_from_a_mention() {
        for script in [
            "docker run x",
            "ID=\"$(docker run -d x)\"",
            "timeout 60 docker run x",
            "sudo -u ubuntu docker run x",
            "bash -c 'docker run x'",
            "which docker; docker run x",
            "cd a && sudo -E docker \\\n build .",
            "ID=$(docker ps -q)",
            "if true; then a; fi; A=1 /usr/bin/docker ps",
            "cat <<END\nx\nEND\ndocker ps",
        ] {
            assert!(needs_engine(script), "{script}");
        }
        for script in [
            "# docker run",
            "if [ $A = 1 ]; then docker run x; else python a.py; fi",
            "[ -n \"$A\" ] && docker run x",
            "ALL=(docker podman)",
            "case $A in\n  a) b;;\n  docker|podman) c;;\nesac",
            "if ! which docker; then exit; fi; docker ps",
            "echo 'a; docker run\ndocker ps'",
            "pip install docker \\\n docker",
            "cat >a <<'END'\ndocker ps\nEND",
            "docker rm x 2>&1 || true",
            "command -v docker && docker ps",
            "python docker/run.py",
        ] {
            assert!(!needs_engine(script), "{script}");
        }
    }
}
