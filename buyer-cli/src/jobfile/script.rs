//! Which programs a shell script calls, as far as can be told without running it.

/// Words after which a command begins.
const PREFIXES: [&str; 14] = [
    "!", "{", "do", "elif", "else", "env", "exec", "if", "nohup", "sudo", "then", "time", "until",
    "while",
];
const ENGINES: [&str; 4] = ["docker", "docker-compose", "nvidia-docker", "podman"];

/// Whether it needs a container engine. One that looks for an engine first, or shrugs off its failure, does not.
pub(super) fn needs_engine(script: &str) -> bool {
    let all = commands(script);
    let is_engine = |word: &String| ENGINES.contains(&word.rsplit('/').next().unwrap_or_default());
    let looks = |words: &Vec<String>| {
        words.first().is_some_and(|it| matches!(&**it, "command" | "hash" | "type" | "which"))
            && words.iter().any(is_engine)
    };
    let is_excused = |at: usize| {
        all.get(at + 1).and_then(|next| next.first()).is_some_and(|it| it == "true" || it == ":")
    };
    !all.iter().any(looks)
        && all
            .iter()
            .enumerate()
            .any(|(at, words)| words.first().is_some_and(is_engine) && !is_excused(at))
}

/// Each simple command's words, from its program on.
fn commands(script: &str) -> Vec<Vec<String>> {
    let (mut all, mut command, mut quote) = (Vec::new(), String::new(), None);
    let mut lines = script.lines();
    while let Some(line) = lines.next() {
        let (mut chars, mut document_end, mut continues) = (line.chars(), None, false);
        while let Some(c) = chars.next() {
            match (c, quote) {
                ('\\', None | Some('"')) => continues = chars.next().is_none(),
                ('"' | '\'', None) => quote = Some(c),
                (_, Some(open)) if c == open => quote = None,
                (_, Some(_)) => command.push(if c.is_whitespace() { '_' } else { c }),
                ('#', None) if command.is_empty() || command.ends_with(char::is_whitespace) => {
                    break;
                }
                (';' | '&' | '|' | '(' | ')' | '`', None) if !command.ends_with('>') => {
                    all.push(std::mem::take(&mut command))
                }
                ('<', None) if chars.as_str().starts_with('<') && !command.ends_with('<') => {
                    let word = chars.as_str()[1..]
                        .trim_start_matches('-')
                        .split_whitespace()
                        .next()
                        .unwrap_or_default();
                    document_end = Some(word.trim_matches(['"', '\'', '\\']))
                        .filter(|it| it.starts_with(|c: char| c.is_alphabetic() || c == '_'));
                    command.push(c);
                }
                _ => command.push(c),
            }
        }
        if quote.is_none() && !continues {
            all.push(std::mem::take(&mut command));
        }
        if let Some(end) = document_end {
            lines.find(|line| line.trim() == end);
        }
    }
    let is_prefix =
        |word: &&str| PREFIXES.contains(word) || word.starts_with('-') || word.contains('=');
    let words = |command: &String| {
        Vec::from_iter(command.split_whitespace().skip_while(is_prefix).map(str::to_owned))
    };
    all.iter().map(words).filter(|words| !words.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::needs_engine;

    #[test]
    fn a_call_of_docker_is_told_from_a_mention() {
        for script in [
            "docker run x",
            "cd a && sudo -E docker \\\n build .",
            "ID=$(docker ps -q)",
            "if true; then A=1 /usr/bin/docker ps; fi",
            "cat <<END\nx\nEND\ndocker ps",
        ] {
            assert!(needs_engine(script), "{script}");
        }
        for script in [
            "# docker run",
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
