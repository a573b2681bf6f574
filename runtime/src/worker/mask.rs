//! Keeping a job's secrets out of its log, even where it prints them.

use gpumart_protocol::log::Stream;

/// Shorter secrets, such as `1` or `true`, are not masked: they would match all over a log.
const LEAST_BYTES: usize = 6;
const MASK: &[u8] = b"***";

#[derive(Default)]
pub(super) struct Mask {
    /// Longest first.
    secrets: Vec<Vec<u8>>,
    /// For each stream, its last bytes if a secret begins with them.
    held: [Vec<u8>; 2],
}

impl Mask {
    pub(super) fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        let secrets = secrets.map(str::trim).filter(|secret| secret.len() >= LEAST_BYTES);
        let mut secrets: Vec<Vec<u8>> = secrets.map(Into::into).collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self { secrets, held: Default::default() }
    }

    /// Returns the masked bytes that can be logged, and holds back a possible start of a secret.
    pub(super) fn apply(&mut self, stream: Stream, bytes: &[u8]) -> Vec<u8> {
        if self.secrets.is_empty() {
            return bytes.to_vec();
        }
        let all = [&self.held[stream as usize - 1][..], bytes].concat();
        let (shown, rest) = self.scan(&all, false);
        self.held[stream as usize - 1] = rest.to_vec();
        shown
    }

    pub(super) fn release(&mut self, stream: Stream) -> Vec<u8> {
        let held = std::mem::take(&mut self.held[stream as usize - 1]);
        self.scan(&held, true).0
    }

    fn scan<'a>(&self, mut rest: &'a [u8], is_last: bool) -> (Vec<u8>, &'a [u8]) {
        let mut shown = Vec::with_capacity(rest.len());
        while let Some((&byte, tail)) = rest.split_first() {
            let may_be = |it: &&Vec<u8>| rest.starts_with(it) || (!is_last && it.starts_with(rest));
            rest = match self.secrets.iter().find(may_be).map(|it| rest.get(it.len()..)) {
                Some(None) => break,
                Some(Some(after)) => {
                    shown.extend(MASK);
                    after
                }
                None => {
                    shown.push(byte);
                    tail
                }
            };
        }
        (shown, rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_wherever_the_output_is_cut() {
        let printed = b"a hunter2 hunter2-long hunt 1 hunter2-l";
        for cut in 0..printed.len() {
            let mut mask = Mask::new(["hunter2", "hunter2-long", "1"].into_iter());
            let (first, second) = printed.split_at(cut);
            let mut logged = [first, second].map(|it| mask.apply(Stream::Stdout, it)).concat();
            logged.extend(mask.release(Stream::Stdout));
            assert_eq!(String::from_utf8(logged).unwrap(), "a *** *** hunt 1 ***-l");
        }
    }
}
