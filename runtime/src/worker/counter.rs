//! Finding the lines of a job's output that say how many units it has finished.

use gpumart_protocol::{Units, log::Stream};

/// This fits the prefix, the longest count and the longest name.
const MAX_LINE_BYTES: usize = 192;

#[derive(Default)]
pub(super) struct UnitCounter {
    lines: [Vec<u8>; 2],
    pub(super) units: Option<Units>,
}

impl UnitCounter {
    pub(super) fn read(&mut self, stream: Stream, bytes: &[u8]) {
        // A progress bar ends its lines with a carriage return.
        for piece in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let line = &mut self.lines[usize::from(stream == Stream::Stderr)];
            line.extend(piece.iter().take(MAX_LINE_BYTES - line.len()));
            if matches!(piece.last(), Some(b'\n' | b'\r')) {
                self.end(stream, true);
            }
        }
    }

    /// Parses the current line, unless a stop cut it off, since it might then lack digits.
    pub(super) fn end(&mut self, stream: Stream, is_whole: bool) {
        let line = &mut self.lines[usize::from(stream == Stream::Stderr)];
        let rest = line.strip_prefix(Units::PREFIX.as_bytes()).filter(|_| is_whole);
        if let Some(units) = rest.and_then(|rest| str::from_utf8(rest).ok()?.parse().ok()) {
            self.units = Some(units);
        }
        line.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_whole_line_counts_however_the_output_is_cut() {
        let output = b"gpumart-units: 3 frames\nnoise\rgpumart-units: 12 Frames\r\n\
            say gpumart-units: 9\ngpumart-units: many\ngpumart-units: 1";
        for size in 1..output.len() {
            let mut counter = UnitCounter::default();
            for chunk in output.chunks(size) {
                counter.read(Stream::Stdout, chunk);
                counter.read(Stream::Stderr, b"x");
            }
            counter.end(Stream::Stdout, false);
            assert_eq!(counter.units, "12 frames".parse().ok(), "in pieces of {size}");
        }
    }
}
