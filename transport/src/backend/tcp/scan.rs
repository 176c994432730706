//! Finding the peer's stop and abort frames in bytes that have not been parsed.
//!
//! Both hold a number from the handshake and start at a multiple of 16 bytes, as every frame does. They can
//! therefore be recognised without parsing what comes before them.

use ringway_ring::FRAME_ALIGN;

use super::frames::{ControlFrame, abort_reason_len, stop_number};

/// What has been found so far. The same bytes may be scanned any number of times.
pub(super) struct Scanner {
    stop_frame: ControlFrame,
    pub(super) has_found_stop: bool,
    abort: Option<Abort>,
}

/// An abort frame whose start has been found.
struct Abort {
    /// Where the reason starts in the stream.
    position: u64,
    len: usize,
    /// The part of the reason that has been scanned.
    reason: Vec<u8>,
}

impl Scanner {
    pub(super) fn new(stop_frame: ControlFrame) -> Self {
        Self { stop_frame, has_found_stop: false, abort: None }
    }

    /// Checks whether these 16 bytes are the stop frame.
    #[inline]
    pub(super) fn check_for_stop(&mut self, bytes: &ControlFrame) {
        self.has_found_stop |= *bytes == self.stop_frame;
    }

    /// Scans `bytes`, which start at `position` in the stream. That must be a multiple of 16.
    pub(super) fn scan(&mut self, position: u64, bytes: &[u8]) {
        let number = stop_number(&self.stop_frame);
        for (index, start) in bytes.as_chunks().0.iter().enumerate() {
            if stop_number(start) != number {
                continue;
            }
            self.check_for_stop(start);
            if let Some(len) = abort_reason_len(start) {
                let position = position + ((index + 1) * FRAME_ALIGN) as u64;
                self.abort.get_or_insert(Abort { position, len, reason: Vec::new() });
            }
        }
        if let Some(abort) = &mut self.abort
            && let Some(offset) = (abort.position + abort.reason.len() as u64).checked_sub(position)
        {
            let missing = abort.len - abort.reason.len();
            abort.reason.extend(bytes.iter().skip(offset as usize).take(missing));
        }
    }

    /// The peer's reason for aborting, once all of it has been scanned.
    #[inline]
    pub(super) fn abort_reason(&self) -> Option<&[u8]> {
        let abort = self.abort.as_ref()?;
        (abort.reason.len() == abort.len).then_some(&abort.reason)
    }
}

#[cfg(test)]
mod tests {
    use ringway_ring::Kind;

    use super::super::frames::{abort_frame, control_frame};
    use super::*;

    fn scanner(number: u64) -> Scanner {
        Scanner::new(control_frame(Kind::Stop, Some(number)))
    }

    #[test]
    fn a_reason_is_found_wherever_the_stream_is_cut_and_however_often_it_is_scanned() {
        let reason = Vec::from_iter(0..100);
        let stream = [&[9; 48], abort_frame(7, &reason).as_flattened(), &[9; 16]].concat();
        for cut in 0..stream.len() {
            let mut scanner = scanner(7);
            scanner.scan(0, &stream[..cut]);
            scanner.scan(0, &stream[..cut]);
            assert_eq!(scanner.abort_reason().is_some(), cut >= 64 + reason.len());
            let rest = cut - cut % FRAME_ALIGN;
            scanner.scan(rest as u64, &stream[rest..]);
            assert_eq!(scanner.abort_reason(), Some(&reason[..]), "cut at {cut}");
            assert!(!scanner.has_found_stop);
        }
    }

    #[test]
    fn a_frame_with_another_number_or_too_long_a_reason_is_passed_over() {
        for frame in [abort_frame(8, b"why"), abort_frame(7, &[1; 257])] {
            let mut scanner = scanner(7);
            scanner.scan(0, frame.as_flattened());
            assert_eq!(scanner.abort_reason(), None);
        }
    }
}
