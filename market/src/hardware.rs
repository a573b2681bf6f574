//! Builds a query from the hardware shorthand that the CLI's flags and an agent's fields share.

use crate::{Query, QueryError};

/// The condition that keeps slices out.
pub const WHOLE_CARDS: &str = "slice=none";

/// A model, a MIG profile, a size and a query, any of which may be left out.
#[derive(Debug, Clone, Copy, Default)]
pub struct HardwareSpec<'a> {
    /// Such as `H100` or `H100:8`.
    pub gpu: Option<&'a str>,
    /// Such as `1g.10gb`.
    pub slice: Option<&'a str>,
    /// The minimum GPU memory, such as `9GB`.
    pub vram: Option<&'a str>,
    /// More conditions.
    pub query: &'a str,
}

impl HardwareSpec<'_> {
    /// Returns the combined query and the card count. With `to_rent` or a model, the query matches
    /// only whole cards unless it asks for a slice or a memory size.
    pub fn read(&self, to_rent: bool) -> Result<(Query, u32), QueryError> {
        let (model, count) = match self.gpu.map(|gpu| gpu.split_once(':').unwrap_or((gpu, "1"))) {
            Some((model, count)) => (Some(model), count.trim().parse().unwrap_or(0)),
            None => (None, 1),
        };
        let gpu = self.gpu.unwrap_or_default();
        if count == 0 {
            let why = "the count after `:` is a whole number, as in H100:8";
            return Err(QueryError::new(gpu, why));
        }
        if count > 1 && self.slice.is_some() {
            return Err(QueryError::new(gpu, "a lease has one slice, or whole cards"));
        }

        let mut all = Query::default();
        for (test, value) in [("gpu=", model), ("slice=", self.slice), ("vram>=", self.vram)] {
            let Some(value) = value.map(str::trim) else { continue };
            if value.contains('"') {
                return Err(QueryError::new(value, "it cannot hold a quotation mark"));
            }
            let is_word = !value.contains(|c: char| c.is_whitespace() || c == '[' || c == '\'');
            let quote = if is_word { "" } else { "\"" };
            all.and(format!("{test}{quote}{value}{quote}").parse()?);
        }
        all.and(self.query.parse()?);
        if (to_rent || model.is_some()) && !all.admits_slices() {
            all.and(WHOLE_CARDS.parse()?);
        }
        let count = if gpu.contains(':') { count } else { all.min_count() };
        Ok((all, count))
    }
}
