//! The call that every contender makes.

use ringway_benches::{Result, fill};

pub const LEN: usize = 32;

pub type Body = [u8; LEN];

/// An async client. `round_trip` returns whether the reply equals the request.
pub(crate) trait Caller: Clone + 'static {
    async fn round_trip(&mut self, body: Body) -> Result<bool>;
}

/// Makes one call at a time, for every `step`th serial number from `first` up to `count`.
pub(crate) async fn call_in_turn(
    mut caller: impl Caller,
    first: u64,
    step: u64,
    count: u64,
) -> Result {
    for serial in (first..count).step_by(step as usize) {
        let mut body = [0; LEN];
        fill(&mut body, serial);
        assert!(caller.round_trip(body).await?, "a reply is wrong");
    }
    Ok(())
}
