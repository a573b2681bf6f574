//! Where a slice goes, and which whole cards go together, so that later leases find most room.

use std::cmp::Reverse;

use gpumart_runtime::job::Span;

/// The span of `size` memory slices from `start`.
pub fn span(start: u32, size: u32) -> Span {
    (start..start.saturating_add(size).min(Span::BITS)).fold(0, |span, bit| span | 1 << bit)
}

/// A place where a slice could go.
#[derive(Debug, Clone, Copy)]
pub struct Candidate<'a> {
    /// The memory slices that it would take.
    pub span: Span,
    /// The memory slices of its card that are already taken.
    pub used: Span,
    /// Every placement of every profile of its card, each with that profile's compute slices.
    pub places: &'a [(Span, u32)],
}

impl Candidate<'_> {
    /// Sums the compute of every slice that would still fit on the card.
    fn room(&self, used: Span) -> u32 {
        self.places.iter().filter(|(span, _)| span & used == 0).map(|(_, compute)| compute).sum()
    }
}

/// Picks the place that takes the least room from later leases. Ties go to the fullest card.
pub fn best_slice(candidates: &[Candidate<'_>]) -> Option<usize> {
    (0..candidates.len()).min_by_key(|index| {
        let it = candidates[*index];
        (it.room(it.used) - it.room(it.used | it.span), Reverse(it.used.count_ones()))
    })
}

/// Picks the `count` of `free` cards with the most links among them. Ties go to the group with the
/// fewest links to the rest, so that a one-card lease avoids breaking up a pair.
pub(crate) fn best_cards(
    free: usize,
    count: usize,
    is_linked: impl Fn(usize, usize) -> bool,
) -> Option<Vec<usize>> {
    let linked: Vec<Vec<bool>> =
        (0..free).map(|one| (0..free).map(|other| is_linked(one, other)).collect()).collect();
    let links = |card: usize, to: &[usize]| to.iter().filter(|it| linked[card][**it]).count();
    let degrees: Vec<usize> =
        linked.iter().map(|row| row.iter().filter(|it| **it).count()).collect();
    let grow = |first| {
        let mut group = vec![first];
        while group.len() < count {
            let others = (0..free).filter(|card| !group.contains(card));
            group.push(others.min_by_key(|card| (Reverse(links(*card, &group)), degrees[*card]))?);
        }
        Some(group)
    };
    let mut best = (0..free).filter_map(grow).min_by_key(|group| {
        let within: usize = group.iter().map(|card| links(*card, group)).sum();
        (Reverse(within), group.iter().map(|card| degrees[*card]).sum::<usize>())
    })?;
    best.sort_unstable();
    Some(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_that_are_linked_go_together_and_a_single_one_spares_them() {
        // Bridges join 0 with 3, and 1 with 4.
        let bridged = |a: usize, b: usize| a.abs_diff(b) == 3;
        assert_eq!(best_cards(5, 1, bridged), Some(vec![2]));
        assert_eq!(best_cards(5, 2, bridged), Some(vec![0, 3]));
        assert_eq!(best_cards(5, 3, bridged), Some(vec![0, 2, 3]));
        assert_eq!(best_cards(5, 6, bridged), None);
        let islands = |a: usize, b: usize| a != b && a % 2 == b % 2;
        assert_eq!(best_cards(7, 3, islands), Some(vec![1, 3, 5]));
        assert_eq!(best_cards(7, 4, islands), Some(vec![0, 2, 4, 6]));
    }
}
