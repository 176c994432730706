//! What a listener says of itself when it is pinged.

use std::time::Duration;

/// Whether a listener's application keeps up with its clients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// The requests that the application has neither accepted nor rejected yet.
    pub waiting_requests: usize,
    /// How long the oldest of them has waited. It is zero if there is none.
    pub longest_wait: Duration,
}

impl Health {
    pub(super) fn encode(&self) -> Vec<u8> {
        let micros = self.longest_wait.as_micros() as u64;
        [(self.waiting_requests as u64).to_le_bytes(), micros.to_le_bytes()].concat()
    }

    /// Bytes after the known fields are ignored.
    pub(super) fn decode(value: &[u8]) -> Option<Self> {
        let (&requests, rest) = value.split_first_chunk()?;
        Some(Self {
            waiting_requests: u64::from_le_bytes(requests).try_into().ok()?,
            longest_wait: Duration::from_micros(u64::from_le_bytes(*rest.first_chunk()?)),
        })
    }
}
