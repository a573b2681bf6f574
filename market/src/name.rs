//! GPU names, however people and drivers type them.

/// A GPU's name in two parts: the model, and words that tell its variants apart.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Name {
    model: String,
    variant: Vec<String>,
}

impl Name {
    pub(crate) fn of(text: &str) -> Self {
        let mut name = Self { model: String::new(), variant: Vec::new() };
        for word in text.to_ascii_lowercase().split([' ', '_', '-']) {
            let is_memory = word.strip_suffix("gb").is_some_and(|n| n.parse::<u32>().is_ok());
            if word.starts_with("sxm") {
                name.variant.push("sxm".to_owned());
            } else if is_memory || word.starts_with("hbm") || matches!(word, "pcie" | "nvl") {
                name.variant.push(word.to_owned());
            } else if !matches!(word, "nvidia" | "geforce" | "tesla" | "quadro" | "generation") {
                name.model.push_str(word);
            }
        }
        name
    }

    /// Whether both are of one model, whatever their variants.
    pub(crate) fn is_kin(&self, other: &Self) -> bool {
        self.model == other.model
    }

    /// Whether a GPU of this name is one that `wanted` asks for.
    pub(crate) fn is(&self, wanted: &Self) -> bool {
        // People leave these out, as in `4090` and `A6000`.
        let short = || self.model.strip_prefix("rtx").or(self.model.strip_prefix("gtx"));
        (self.model == wanted.model || short() == Some(&wanted.model))
            && wanted.variant.iter().all(|word| self.variant.contains(word))
    }
}

/// Whether the GPU named `held` is one that `wanted` asks for, however either is typed.
///
/// `H100` is each H100 and `H100-SXM` one variant, but an `RTX 3060` is no `RTX 3060 Ti`.
pub fn is_model(held: &str, wanted: &str) -> bool {
    Name::of(held).is(&Name::of(wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_its_model_and_no_other() {
        for (held, wanted, matches) in [
            ("H100 SXM 80GB", "h100", true),
            ("H100 SXM 80GB", "H100-SXM5", true),
            ("H100 NVL", "H100-SXM", false),
            ("GH200", "H200", false),
            ("A100-SXM4-80GB", "A100-80GB", true),
            ("A100-SXM4-40GB", "A100-80GB", false),
            ("A100-SXM4-40GB", "A10", false),
            ("L40S", "L4", false),
            ("RTX 4090", "NVIDIA GeForce RTX_4090", true),
            ("RTX 4090", "rtx4090", true),
            ("RTX 4090", "4090", true),
            ("RTX 3060 Ti", "3060", false),
            ("NVIDIA GeForce RTX 4090", "rtx 4090", true),
            ("RTX 4090", "RTX_5090", false),
            ("GH200", "H100", false),
            ("Quadro RTX 8000", "rtx8000", true),
            ("RTX 3060 Ti", "RTX 3060", false),
        ] {
            assert_eq!(is_model(held, wanted), matches, "{wanted} against {held}");
        }
    }
}
