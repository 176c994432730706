//! Completions that no honest peer causes.

use ringway_ring::{Credit, Flags, Immediate};

use super::plan::default_params;
use crate::backend::rdma::proto::{Completion, CompletionHandler, ReadLimits, SendQueue, Sizes};
use crate::error::ErrorKind;

fn write(len: usize, credit: Credit, flags: Flags) -> Completion {
    let immediate = Immediate::new(credit, flags).bits();
    Completion::Recv { index: 0, len, immediate, is_write: len > 0 }
}

fn frames(len: usize, flags: Flags) -> Completion {
    write(len, Credit::default(), flags)
}

/// Asserts that `completions` end the connection with `text`, and returns how many bytes can be read.
#[track_caller]
fn assert_refused(completions: &[Completion], text: &str) -> usize {
    let params = default_params();
    let read_limits = ReadLimits { depth: 4, max_last_len: usize::MAX };
    let mut handler = CompletionHandler::new(params, Sizes::new(params), read_limits);
    let mut send_queue = SendQueue::new(params, Sizes::new(params).send_depth, true);
    for &completion in completions {
        handler.handle_completion(completion);
    }
    assert!(handler.needs_update());
    let error = handler.update_send_queue(&mut send_queue).error.expect("an error");
    assert_eq!(error.kind(), ErrorKind::Protocol);
    assert!(error.to_string().contains(text), "{error}");
    std::iter::from_fn(|| handler.recv_queue.next_segment()).map(|bytes| bytes.len()).sum()
}

#[test]
fn credit_for_what_was_never_sent_is_refused() {
    for credit in
        [Credit { ring: 1, ..Credit::default() }, Credit { receives: 1, ..Credit::default() }]
    {
        assert_refused(&[write(0, credit, Flags::CONTROL)], "credit for more than it was sent");
    }
}

#[test]
fn a_write_beyond_the_ring_credit_is_never_shown_to_the_reader() {
    let ring_size = default_params().ring_size;
    for flags in [Flags::NONE, Flags::WRAP] {
        let completions = [frames(ring_size, Flags::NONE), frames(16, flags)];
        assert_eq!(assert_refused(&completions, "more than there is room for"), ring_size);
    }
}

#[test]
fn frames_in_a_control_send_or_after_the_finish_are_refused() {
    assert_eq!(assert_refused(&[frames(16, Flags::CONTROL)], "data where none may be"), 0);
    let finish = frames(0, Flags::CONTROL | Flags::FINISH);
    let completions = [frames(32, Flags::NONE), finish, frames(16, Flags::NONE)];
    assert_eq!(assert_refused(&completions, "data where none may be"), 32);
}

#[test]
fn nothing_is_accepted_after_an_invalid_completion() {
    let reserved_bit = Completion::Recv { index: 0, len: 16, immediate: 1 << 29, is_write: true };
    let wrong_opcode = Completion::Recv { index: 0, len: 16, immediate: 0, is_write: false };
    let cases = [
        (reserved_bit, "malformed"),
        (wrong_opcode, "malformed"),
        (frames(8, Flags::NONE), "partial"),
    ];
    for (invalid, text) in cases {
        let completions = [frames(32, Flags::NONE), invalid, frames(16, Flags::NONE)];
        assert_eq!(assert_refused(&completions, text), 32);
    }
}
