//! How many bits each of a model's weights takes.

use std::str::FromStr;

use anyhow::{Context, bail};
use gpumart_protocol::printable;
use serde_json::Value;

/// A group of weights that a quantization converts or leaves as one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    /// Embeddings, routers and a vision tower.
    Other,
    Attention,
    Recurrent,
    Mlp,
    SharedExperts,
    Experts,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Scope {
    Everything,
    Layers,
    Experts,
}

/// Each name, its bits with their scales, and what it converts. llama.cpp's mixes of types vary
/// with the model, and these are about those of one with 8 billion weights.
const NAMED: [(&str, f64, Scope); 22] = [
    ("fp32 f32 float32", 32.0, Scope::Everything),
    ("bf16 bfloat16", 16.0, Scope::Everything),
    ("fp16 f16 float16 half", 16.0, Scope::Everything),
    ("fp8", 8.0, Scope::Layers),
    ("int8 w8a8", 8.0, Scope::Layers),
    ("int4 w4a16", 4.156, Scope::Layers),
    ("awq", 4.156, Scope::Layers),
    ("gptq", 4.156, Scope::Layers),
    ("nvfp4 fp4", 4.5, Scope::Layers),
    ("mxfp4", 4.25, Scope::Layers),
    ("q8_0 q8", 8.5, Scope::Everything),
    ("q6_k q6", 6.56, Scope::Everything),
    ("q5_k_m q5_k q5", 5.70, Scope::Everything),
    ("q5_k_s", 5.57, Scope::Everything),
    ("q5_0", 5.57, Scope::Everything),
    ("q4_k_m q4_k q4", 4.89, Scope::Everything),
    ("q4_k_s", 4.67, Scope::Everything),
    ("q4_0", 4.64, Scope::Everything),
    ("iq4_xs", 4.46, Scope::Everything),
    ("q3_k_m q3_k q3", 4.0, Scope::Everything),
    ("q3_k_s", 3.64, Scope::Everything),
    ("q2_k q2", 3.16, Scope::Everything),
];
const INTEGERS: [&str; 5] = ["int8", "int4", "awq", "gptq", "auto-round"];
/// The keys under which each tool lists what it has not converted.
const EXCLUSIONS: [&str; 5] = [
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "llm_int8_skip_modules",
];
/// An excluded matrix with one of these names stands for its whole block.
const LARGEST: [&str; 3] = ["o_proj", "out_proj", "down_proj"];

/// A way to store weights.
#[derive(Debug, Clone)]
pub struct Quantization {
    pub(super) name: String,
    bits: f64,
    scope: Scope,
    /// The blocks that are not converted, in one layer or in all. `None` is every block.
    excluded: Vec<(Option<u64>, Option<Part>)>,
}

impl FromStr for Quantization {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let wanted = text.trim().to_ascii_lowercase();
        let first = |names: &'static str| names.split(' ').next().unwrap_or_default();
        let found = NAMED.iter().find(|(names, ..)| names.split(' ').any(|it| it == wanted));
        let &(names, bits, scope) = found.with_context(|| {
            let known = NAMED.map(|it| first(it.0)).join(", ");
            format!("there is no quantization `{}`; there are {known}", printable(text))
        })?;
        Ok(Self { name: first(names).into(), bits, scope, excluded: Vec::new() })
    }
}

impl Quantization {
    /// Its usual name, in lower case.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// About how many bits a weight takes.
    pub fn usual_bits(&self) -> f64 {
        self.bits
    }

    /// Whether only a GGUF file can have it.
    pub fn is_gguf(&self) -> bool {
        self.scope == Scope::Everything && self.bits < 16.0
    }

    /// Whether weights that are stored so will do as `wanted`. Integers of one width all do.
    pub(super) fn will_do_as(&self, wanted: &Self) -> bool {
        let width = |it: &Self| INTEGERS.contains(&&*it.name).then_some(it.bits as u64);
        self.name == wanted.name || width(self).is_some_and(|it| Some(it) == width(wanted))
    }

    /// Reads a `quantization_config`.
    pub(super) fn read(config: &Value) -> anyhow::Result<Self> {
        let method = config["quant_method"].as_str().or(config["producer"]["name"].as_str());
        let method = method.unwrap_or("unnamed").to_ascii_lowercase();
        let groups = config["config_groups"].as_object().filter(|it| it.len() == 1);
        let grouped = groups.and_then(|it| it.values().next()).map(|it| &it["weights"]);
        // Each group of weights has a scale of so many bits.
        let with_scales = |of: &Value, key: &str, scale_bits: f64| {
            let group = of["group_size"].as_f64().filter(|it| *it >= 1.0);
            let bits = of[key].as_f64().filter(|it| (1.0..=16.0).contains(it))?;
            Some(bits + group.map_or(0.0, |it| scale_bits / it))
        };
        let algorithm = config["quant_algo"].as_str().unwrap_or_default().to_ascii_lowercase();
        let (name, bits) = match (&*method, grouped) {
            ("fp8" | "fbgemm_fp8", _) => ("fp8", Some(8.0)),
            ("mxfp4", _) => ("mxfp4", Some(4.25)),
            ("awq" | "gptq" | "auto-round", _) => (&*method, with_scales(config, "bits", 20.0)),
            ("bitsandbytes", _) if config["load_in_4bit"] == true => (&*method, Some(4.5)),
            ("bitsandbytes", _) => (&*method, Some(8.0)),
            ("modelopt", _) if algorithm == "nvfp4" => ("nvfp4", Some(4.5)),
            ("modelopt", _) if algorithm == "fp8" => ("fp8", Some(8.0)),
            ("compressed-tensors" | "modelopt", Some(weights)) => {
                let is_float = weights["type"] == "float";
                let name = match (is_float, weights["num_bits"].as_u64()) {
                    (true, Some(8)) => "fp8",
                    (true, Some(4)) if weights["group_size"] == 16 => "nvfp4",
                    (false, Some(8)) => "int8",
                    (false, Some(4)) => "int4",
                    _ => &*method,
                };
                (name, with_scales(weights, "num_bits", if is_float { 8.0 } else { 16.0 }))
            }
            _ => (&*method, None),
        };
        let Some(bits) = bits else {
            bail!("its quantization, `{}`, is unknown to gpumart", printable(&method))
        };
        let listed = EXCLUSIONS.iter().filter_map(|key| config[key].as_array()).flatten();
        let excluded = listed.filter_map(|it| exclusion(it.as_str()?)).collect();
        let scope = if method == "mxfp4" { Scope::Experts } else { Scope::Layers };
        Ok(Self { name: name.into(), bits, scope, excluded })
    }

    /// The bits of a part's weights, if it converts them.
    pub(super) fn bits(&self, part: Part, layer: u64) -> Option<f64> {
        let is_in_scope = match self.scope {
            Scope::Everything => true,
            Scope::Layers => part != Part::Other,
            Scope::Experts => part == Part::Experts,
        };
        let is_excluded = self.excluded.iter().any(|(number, block)| {
            number.is_none_or(|it| it == layer) && block.is_none_or(|it| it == part)
        });
        (is_in_scope && !is_excluded).then_some(self.bits)
    }
}

/// Reads a name, a glob or a regular expression, such as `model.layers.*.self_attn`. One that names
/// only a small matrix, such as a router or a norm, counts for nothing.
fn exclusion(pattern: &str) -> Option<(Option<u64>, Option<Part>)> {
    let words = pattern.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let mut words = Vec::from_iter(words.filter(|it| !it.is_empty()));
    if words.iter().any(|it| it.starts_with("vis") || it.starts_with("mtp")) {
        return None;
    }
    let layer = words.windows(2).find_map(|it| it[1].parse().ok().filter(|_| it[0] == "layers"));
    words.pop_if(|it| LARGEST.contains(it) || *it == "_proj");
    let part = match *words.last()? {
        "self_attn" => Part::Attention,
        "linear_attn" => Part::Recurrent,
        "mlp" | "feed_forward" => Part::Mlp,
        "shared_expert" | "shared_experts" => Part::SharedExperts,
        "experts" => Part::Experts,
        "mixer" => return layer.map(|it| (Some(it), None)),
        _ if words.ends_with(&["layers", &layer?.to_string()]) => return Some((layer, None)),
        _ => return None,
    };
    Some((layer, Some(part)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exclusion_counts_only_if_it_names_a_large_block() {
        for (pattern, read) in [
            ("model.layers.*.self_attn", Some((None, Some(Part::Attention)))),
            ("re:.*shared_experts.*", Some((None, Some(Part::SharedExperts)))),
            ("model.layers.7.self_attn.o_proj", Some((Some(7), Some(Part::Attention)))),
            ("model.layers.61*", Some((Some(61), None))),
            ("model.layers.3.mlp.gate", None),
            ("model.layers.3.self_attn.q_norm", None),
            ("model.layers.3.mlp.experts.5.down_proj", None),
            ("model.visual.blocks.3.mlp", None),
            ("lm_head", None),
        ] {
            assert_eq!(exclusion(pattern), read, "{pattern}");
        }
    }
}
