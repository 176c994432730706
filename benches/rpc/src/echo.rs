//! The call that every contender makes.

use ringway_benches::Result;

pub const LEN: usize = 32;

pub type Body = [u8; LEN];

/// An async client. `round_trip` returns whether the reply equals the request.
pub(crate) trait Caller: Clone + 'static {
    async fn round_trip(&mut self, body: Body) -> Result<bool>;
}
