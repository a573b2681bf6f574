//! A sweep's variables, and the tasks that their combinations make.

use std::{collections::BTreeMap, str::FromStr};

use anyhow::{Context, bail, ensure};
use gpumart_protocol::printable;
use serde::{Deserialize, Serialize};

const MAX_TASKS: u32 = 10_000;
pub(crate) const DEFAULT_PARALLEL: u32 = 4;
const MAX_AXES: usize = 16;
const MAX_VALUE_BYTES: usize = 1024;
const MAX_NAME_CHARS: usize = 100;

/// A variable and the values that a sweep gives it, parsed from `lr=1e-3,1e-4` or `seed=1..5`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axis {
    /// The variable's name.
    pub name: String,
    /// Its values, in order.
    pub values: Vec<String>,
}

impl FromStr for Axis {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (name, list) = text.split_once('=').context("write NAME=A,B,C or NAME=1..5")?;
        let mut axis = Self { name: name.trim().to_owned(), values: Vec::new() };
        if let Ok(values) = serde_json::from_str(list) {
            axis.values = values;
            return axis.check().map(|()| axis);
        }
        // No argument can hold a NUL, so it can stand for a comma that is part of a value.
        for item in list.replace("\\,", "\0").split(',') {
            axis.values.extend(expand(&item.trim().replace('\0', ","))?);
            ensure!(
                axis.values.len() <= MAX_TASKS as usize,
                "a sweep has at most {MAX_TASKS} tasks"
            );
        }
        axis.check().map(|()| axis)
    }
}

/// Expands a range of whole numbers, with both ends. Any other item is one value.
fn expand(item: &str) -> anyhow::Result<Vec<String>> {
    let is_number = |text: &str| text.trim().trim_start_matches(['.', '=']).parse::<f64>().is_ok();
    let ends = item
        .split_once("..")
        .filter(|(first, last)| !item.contains('/') && (is_number(first) || is_number(last)));
    let Some((first, last)) = ends else { return Ok(vec![item.to_owned()]) };
    let shown = printable(item);
    let Some((from, to)) = first.trim().parse::<i64>().ok().zip(last.trim().parse::<i64>().ok())
    else {
        bail!("`{shown}` is not a range of whole numbers, such as 1..5");
    };
    ensure!(from <= to, "`{shown}` is empty: write the lower number first");
    ensure!(to.abs_diff(from) < MAX_TASKS.into(), "a sweep has at most {MAX_TASKS} tasks");
    // As in a shell, `01..10` keeps its leading zeros.
    let width = if first.trim().starts_with('0') { first.trim().len() } else { 0 };
    Ok((from..=to).map(|it| format!("{it:0width$}")).collect())
}

impl Axis {
    fn check(&self) -> anyhow::Result<()> {
        let (name, shown) = (&self.name, printable(&self.name));
        let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        ensure!(is_name, "`{shown}` cannot name a variable: use letters, digits and `_`");
        let is_reserved = ["GPUMART_", "NVIDIA_"].iter().any(|it| name.starts_with(it));
        ensure!(!is_reserved, "`{shown}` is a variable that the host sets");
        ensure!(
            !self.values.is_empty() && self.values.iter().all(|it| !it.is_empty()),
            "`{shown}` has an empty value"
        );
        let is_sound = |it: &String| it.len() <= MAX_VALUE_BYTES && !it.contains('\0');
        ensure!(
            self.values.iter().all(is_sound),
            "a value of `{shown}` is over {MAX_VALUE_BYTES} bytes, or holds a NUL"
        );
        Ok(())
    }
}

/// Checks a sweep's variables, and returns how many tasks they make.
pub(crate) fn count(axes: &[Axis]) -> anyhow::Result<u32> {
    ensure!(axes.len() <= MAX_AXES, "a sweep has at most {MAX_AXES} variables");
    let mut count = 1_u64;
    for (at, axis) in axes.iter().enumerate() {
        axis.check().context("--each")?;
        ensure!(
            axes[..at].iter().all(|it| it.name != axis.name),
            "--each names `{}` twice",
            axis.name
        );
        count = count.saturating_mul(axis.values.len() as u64);
    }
    ensure!(
        count <= MAX_TASKS.into(),
        "--each makes {count} tasks, and a sweep has at most {MAX_TASKS}"
    );
    Ok(count as u32)
}

/// A task's value of each variable. The last variable changes fastest, as in nested loops.
fn values(axes: &[Axis], task: u32) -> Vec<(&str, &str)> {
    let mut rest = task as usize;
    let mut all = Vec::from_iter(axes.iter().rev().map(|Axis { name, values }| {
        let value = &values[rest % values.len()];
        rest /= values.len();
        (&**name, &**value)
    }));
    all.reverse();
    all
}

pub(crate) fn env(axes: &[Axis], task: u32) -> BTreeMap<String, String> {
    values(axes, task).into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// A task's name, such as `07-lr=1e-3,seed=2`. Its number makes it unique.
pub(crate) fn name(axes: &[Axis], task: u32) -> String {
    let width = axes.iter().map(|it| it.values.len()).product::<usize>().to_string().len();
    let pairs =
        Vec::from_iter(values(axes, task).iter().map(|(name, value)| format!("{name}={value}")));
    format!("{:0width$}-{}", task + 1, file_name(&pairs.join(",")))
}

/// Makes any text safe as a part of a file's name, and in a shell.
pub(crate) fn file_name(text: &str) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() || "+,-.=".contains(c) { c } else { '_' };
    text.chars().take(MAX_NAME_CHARS).map(safe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_lists_and_ranges() {
        for (typed, values) in [
            ("lr=1e-3, 1e-4", &["1e-3", "1e-4"][..]),
            ("seed=-1..1,7", &["-1", "0", "1", "7"]),
            ("shard=08..10", &["08", "09", "10"]),
            ("data=../1,a..b,x=y", &["../1", "a..b", "x=y"]),
            ("size=64\\,64,8", &["64,64", "8"]),
            (r#"p=["1..3", " c ", "a\\", "b,"]"#, &["1..3", " c ", "a\\", "b,"]),
        ] {
            assert_eq!(typed.parse::<Axis>().unwrap().values, values, "{typed}");
        }
    }

    #[test]
    fn a_bad_variable_is_refused_with_the_cause() {
        for (typed, why) in [
            ("lr", "NAME=A,B,C"),
            ("lr=", "empty value"),
            ("lr=1,,2", "empty value"),
            ("=1", "cannot name"),
            ("a-b=1", "cannot name"),
            ("NVIDIA_VISIBLE_DEVICES=all", "the host sets"),
            ("a=5..1", "lower number first"),
            ("a=1..", "whole numbers"),
            ("a=1...5", "whole numbers"),
            ("a=0.1..0.5", "whole numbers"),
            ("a=-9223372036854775808..9223372036854775807", "at most 10000"),
        ] {
            let error = typed.parse::<Axis>().unwrap_err().to_string();
            assert!(error.contains(why), "{typed}: {error}");
        }
        let count =
            |all: [&str; 2]| count(&all.map(|it| it.parse().unwrap())).map_err(|it| it.to_string());
        assert_eq!(count(["a=1..100", "b=1..100"]), Ok(10_000));
        assert!(count(["a=1..100", "b=0..100"]).unwrap_err().contains("10100 tasks"));
        assert!(count(["a=1", "a=2"]).unwrap_err().contains("twice"));
    }

    #[test]
    fn a_task_has_its_values_and_a_name_that_stays_in_its_folder() {
        let axes = ["data=../a b,c", "seed=1..5"].map(|it| it.parse().unwrap());
        assert_eq!([0, 9].map(|it| name(&axes, it)), ["01-data=.._a_b,seed=1", "10-data=c,seed=5"]);
        assert_eq!(
            env(&axes, 6),
            [("data".into(), "c".into()), ("seed".into(), "2".into())].into()
        );
    }
}
