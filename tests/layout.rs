//! Holds the source to the layout in `docs/architecture.md`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    iter::Peekable,
    path::{Path, PathBuf},
};

/// Each crate, and those that it may import. It may also import whatever they may.
const LAYERS: [(&str, &[&str]); 20] = [
    ("protocol", &[]),
    ("market", &["protocol"]),
    ("attest", &["market"]),
    ("payments", &["protocol"]),
    ("net", &["market", "payments"]),
    ("inference", &["protocol"]),
    ("balancer", &["net", "inference"]),
    ("node", &["balancer"]),
    ("guest", &["net"]),
    ("runtime", &["guest", "attest"]),
    ("seller", &["net"]),
    ("provider", &["runtime", "seller"]),
    ("jobs", &["net", "inference"]),
    ("jobfile", &["jobs"]),
    ("storage", &["net"]),
    ("transfer", &["storage"]),
    ("tokens", &["seller", "inference", "storage"]),
    ("buyer", &["jobfile", "attest", "transfer", "balancer", "tokens"]),
    ("buyer-cli", &["buyer"]),
    ("contracts-sim", &["protocol"]),
];

type Name = Vec<String>;
/// Each module of a crate, and the paths within that crate that it names.
type Imports = BTreeMap<Name, Vec<Name>>;

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

fn may_import(name: &str, other: &str) -> bool {
    let (_, below) = LAYERS.iter().find(|layer| layer.0 == name).unwrap();
    below.iter().any(|it| *it == other || may_import(it, other))
}

fn dependencies(name: &str) -> Vec<String> {
    let manifest: toml::Table =
        fs::read_to_string(folder(name).join("Cargo.toml")).unwrap().parse().unwrap();
    manifest["dependencies"].as_table().unwrap().keys().cloned().collect()
}

/// A crate's modules with their text. The root has an empty name.
fn sources(name: &str) -> BTreeMap<Name, String> {
    let root = folder(name).join("src");
    let files = walkdir::WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
    let read = |file: PathBuf| {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let parts = path.to_str().unwrap().split('/').filter(|it| !["lib", "main"].contains(it));
        (parts.map(Into::into).collect(), fs::read_to_string(file).unwrap())
    };
    files.filter(|file| file.extension().is_some_and(|it| it == "rs")).map(read).collect()
}

/// Reads the rest of a path, or of a tree such as `a::{b, c::d}`.
fn read_tree<'a>(
    tokens: &mut Peekable<impl Iterator<Item = &'a str>>,
    mut path: Name,
    found: &mut Vec<Name>,
) {
    loop {
        match tokens.next().unwrap() {
            "{" => {
                while tokens.next_if_eq(&"}").is_none() {
                    if tokens.next_if_eq(&"as").is_some() {
                        tokens.next();
                    } else if tokens.next_if_eq(&",").is_none() {
                        read_tree(tokens, path.clone(), found);
                    }
                }
                return;
            }
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            "self" => {}
            name => path.push(name.into()),
        }
        if tokens.next_if_eq(&"::").is_none() {
            return found.push(path);
        }
    }
}

fn imports(sources: &BTreeMap<Name, String>) -> Imports {
    let paths_in = |module: &Name, text: &str| {
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let mut code = Vec::from_iter(code.map(|it| it.split("//").next().unwrap())).join(" ");
        for mark in ["::", "{", "}", ",", ";", "(", ")", "<", ">", "&", "!", "[", "]"] {
            code = code.replace(mark, &format!(" {mark} "));
        }
        let code = code.replace("( crate )", "").replace("( super )", "");
        let (mut tokens, mut found) = (code.split_whitespace().peekable(), Vec::new());
        while let Some(&token) = tokens.peek() {
            let is_child = sources.contains_key(&[module.clone(), vec![token.into()]].concat());
            if is_child || ["crate", "super", "self"].contains(&token) {
                read_tree(&mut tokens, module.clone(), &mut found);
            } else {
                tokens.next();
            }
        }
        found
    };
    let product = sources.iter().filter(|(module, _)| !module.contains(&"tests".into()));
    product.map(|(module, text)| (module.clone(), paths_in(module, text))).collect()
}

/// The module that defines what a path names, past any re-exports.
fn home(imports: &Imports, path: &[String]) -> Name {
    let depth = (0..=path.len()).rfind(|depth| imports.contains_key(&path[..*depth])).unwrap();
    let (module, item) = (&path[..depth], path.get(depth));
    let is_source =
        |it: &&Name| it.last() == item && it.len() > depth + 1 && it.starts_with(module);
    imports[module].iter().find(is_source).map_or(module.to_vec(), |it| home(imports, it))
}

/// Imports from one module of another that leads back to it. A module includes its children.
fn circles(imports: &Imports) -> BTreeSet<String> {
    let mut edges = BTreeSet::new();
    for (from, paths) in imports {
        for to in paths.iter().map(|path| home(imports, path)) {
            let fork = from.iter().zip(&to).position(|(ours, theirs)| ours != theirs);
            edges.extend(fork.map(|at| (from[..=at].join("::"), to[..=at].join("::"))));
        }
    }
    // What is left once every edge that cannot be part of a circle has been taken away.
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| {
            before.iter().any(|it| it.0 == *to) && before.iter().any(|it| it.1 == *from)
        });
        if edges == before {
            return edges.iter().map(|(from, to)| format!("{from} -> {to}")).collect();
        }
    }
}

#[test]
fn crates_import_one_way() {
    for (name, _) in LAYERS {
        for other in dependencies(name).iter().filter_map(|it| it.strip_prefix("gpumart-")) {
            assert!(may_import(name, other), "{name} imports {other}");
        }
    }
    for other in dependencies(".").iter().filter_map(|it| it.strip_prefix("gpumart-")) {
        assert!(LAYERS.iter().any(|layer| layer.0 == other), "{other} has no layer");
    }
}

#[test]
fn the_buyers_library_knows_no_terminal() {
    let ours = dependencies("buyer");
    for banned in ["clap", "indicatif", "comfy-table", "rpassword"] {
        assert!(!ours.contains(&banned.into()), "the buyer imports {banned}");
    }
    for (module, text) in sources("buyer") {
        for banned in ["print!(", "println!(", "process::exit", "ExitCode", "is_terminal()"] {
            assert!(!text.contains(banned), "{module:?} has `{banned}`");
        }
    }
}

#[test]
fn no_modules_import_each_other() {
    let crates = LAYERS.iter().map(|layer| layer.0).chain(["."]);
    let mut found = Vec::from_iter(crates.map(|it| (it, circles(&imports(&sources(it))))));
    found.retain(|(_, circles)| !circles.is_empty());
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn a_circle_is_found_through_a_re_export_and_a_child() {
    let circles_with = |text: &str| {
        let files = [
            ("", "mod a; mod b; pub use a::{A, inner::{self as other}};"),
            ("a", "mod inner; pub struct A;"),
            ("a/inner", "fn f() { super::super::b::g() }"),
            ("b", text),
        ];
        let name = |path: &str| path.split_terminator('/').map(Into::into).collect();
        circles(&imports(&files.map(|(path, text)| (name(path), text.into())).into()))
    };
    assert_eq!(circles_with("use crate::{A};"), ["a -> b".into(), "b -> a".into()].into());
    assert_eq!(circles_with("// use crate::A;"), BTreeSet::new());
}

#[test]
fn no_crate_holds_over_a_fifth_of_the_source() {
    let lines = |name| sources(name).values().map(|text| text.lines().count()).sum::<usize>();
    let sizes = Vec::from_iter(LAYERS.iter().map(|it| it.0).chain(["."]).map(|it| (it, lines(it))));
    let all: usize = sizes.iter().map(|size| size.1).sum();
    assert!(sizes.iter().all(|size| size.1 * 5 <= all), "of {all} lines: {sizes:?}");
}

#[test]
fn the_architecture_page_names_what_exists() {
    let page = fs::read_to_string(folder("docs/architecture.md")).unwrap();
    let (parts, mut homes) = (Vec::from_iter(page.split('`')), 0);
    for (at, path) in parts.iter().enumerate().filter(|(_, it)| it.contains("src/")) {
        assert!(folder(path).exists(), "there is no {path}");
        if [" in ", " of "].contains(&parts[at - 1]) {
            let (name, text) = (parts[at - 2], fs::read_to_string(folder(path)).unwrap());
            let defines = |kind| {
                [" ", "(", "<", ":"].iter().any(|end| text.contains(&format!("{kind} {name}{end}")))
            };
            assert!(["fn", "struct", "trait"].into_iter().any(defines), "{path} has no `{name}`");
            homes += 1;
        }
    }
    assert!(homes > 30, "only {homes} were found");
}
