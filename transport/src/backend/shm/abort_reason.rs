//! The reason for an abort, in the words of the aborting end's outgoing lane. It is there before the hang-up,
//! and stays for as long as the peer has the words mapped.

use std::sync::atomic::Ordering;

use ringway_ring::Memory;

use super::lane::{ABORT_REASON, ABORT_REASON_LEN, LaneWords, WORDS_LEN};
use crate::backend::MAX_ABORT_REASON;
use crate::error::{Error, Result};

const WORD: usize = size_of::<u64>();

const _: () = assert!(ABORT_REASON + MAX_ABORT_REASON <= WORDS_LEN);

pub(super) fn write(words: &LaneWords, reason: &[u8]) {
    for (index, bytes) in reason.chunks(WORD).enumerate() {
        let mut word = [0; WORD];
        word[..bytes.len()].copy_from_slice(bytes);
        words.store(ABORT_REASON + index * WORD, u64::from_le_bytes(word), Ordering::Relaxed);
    }
    // Pairs with the acquire load in `read`.
    words.store(ABORT_REASON_LEN, reason.len() as u64, Ordering::Release);
}

/// A copy of the peer's reason, if it has written one.
pub(super) fn read(words: &LaneWords) -> Result<Option<Vec<u8>>> {
    // Pairs with the release store in `write`.
    let len = words.load(ABORT_REASON_LEN, Ordering::Acquire);
    if len > MAX_ABORT_REASON as u64 {
        let what =
            format!("an abort reason of {len} bytes, over the maximum of {MAX_ABORT_REASON}");
        return Err(Error::protocol(what));
    }
    let offsets = (ABORT_REASON..WORDS_LEN).step_by(WORD);
    let bytes = offsets.flat_map(|offset| words.load(offset, Ordering::Relaxed).to_le_bytes());
    Ok((len > 0).then(|| bytes.take(len as usize).collect()))
}
