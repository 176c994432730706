//! Trying a host's addresses in parallel, with staggered starts, as RFC 8305 describes.
//!
//! Invariant: at most one attempt at a time has sent its request, so a listener's application sees one
//! client however many of its addresses are tried. An attempt first finds out whether its address
//! answers, and then calls `ConnectContext::commit`. The other attempts are not polled until the
//! committed one has ended.

use std::future::{Future, poll_fn};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::connect_context::ConnectContext;
use crate::error::{Error, ErrorKind, Result};

/// The head start of each attempt over the next, as RFC 8305 recommends in section 5.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Runs `attempt` for the `addresses`, of which there must be at least one. Returns the first success,
/// or an error that no other address would change, or else the first error.
pub(super) async fn race<T, F: Future<Output = Result<T>>>(
    addresses: Vec<SocketAddr>,
    timeout: Duration,
    context: &ConnectContext,
    attempt: impl Fn(SocketAddr) -> F,
) -> Result<T> {
    // Each address gets its turn even within a short timeout.
    let delay = ATTEMPT_DELAY.min(timeout / addresses.len() as u32);
    let mut untried = interleave_families(addresses).into_iter();
    let mut running: Vec<Pin<Box<F>>> = Vec::new();
    let mut committed: Option<Pin<Box<F>>> = None;
    let mut next_start = Instant::now();
    let mut first_error = None;
    poll_fn(|cx| {
        loop {
            if let Some(committed_attempt) = &mut committed {
                let error = match std::task::ready!(committed_attempt.as_mut().poll(cx)) {
                    Err(error) if is_specific_to_address(&error) => error,
                    outcome => return Poll::Ready(outcome),
                };
                first_error.get_or_insert(error);
                committed = None;
                next_start = Instant::now();
            }
            if next_start <= Instant::now()
                && let Some(address) = untried.next()
            {
                running.push(Box::pin(attempt(address)));
                next_start = Instant::now() + delay;
            }
            let mut index = 0;
            while committed.is_none() && index < running.len() {
                let outcome = running[index].as_mut().poll(cx);
                let has_committed = context.take_commitment();
                match outcome {
                    Poll::Pending if has_committed => committed = Some(running.remove(index)),
                    Poll::Pending => index += 1,
                    Poll::Ready(Err(error)) if !has_committed || is_specific_to_address(&error) => {
                        first_error.get_or_insert(error);
                        running.remove(index);
                        next_start = Instant::now();
                    }
                    Poll::Ready(outcome) => return Poll::Ready(outcome),
                }
            }
            if committed.is_some() {
                // The other attempts will not be polled, so their file descriptors must not wake us.
                // The committed attempt records its own again when the loop polls it next.
                context.clear_waits();
            } else if untried.len() == 0 && running.is_empty() {
                return Poll::Ready(Err(first_error.take().expect("an attempt has failed")));
            } else if untried.len() == 0 {
                return Poll::Pending;
            } else if Instant::now() < next_start {
                context.resume_by(next_start);
                return Poll::Pending;
            }
        }
    })
    .await
}

/// Whether a request that failed like this might succeed at another address.
fn is_specific_to_address(error: &Error) -> bool {
    use ErrorKind::{Incompatible, Refused, Unavailable, Unreachable};
    matches!(error.kind(), Refused | Unreachable | Unavailable | Incompatible)
}

/// Alternates between IPv4 and IPv6, and otherwise keeps the resolver's order (RFC 8305, section 4).
fn interleave_families(addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let is_preferred = |address: &&SocketAddr| address.is_ipv4() == addresses[0].is_ipv4();
    let (preferred, others): (Vec<SocketAddr>, Vec<_>) = addresses.iter().partition(is_preferred);
    let pair = |index| preferred.get(index).into_iter().chain(others.get(index));
    (0..addresses.len()).flat_map(pair).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn families_alternate_starting_with_the_resolvers_first() {
        let parse = |all: [&str; 5]| all.map(|one| one.parse().unwrap()).to_vec();
        assert_eq!(
            interleave_families(parse(["[::1]:1", "[::2]:1", "[::3]:1", "0.0.0.1:1", "0.0.0.2:1"])),
            parse(["[::1]:1", "0.0.0.1:1", "[::2]:1", "0.0.0.2:1", "[::3]:1"]),
        );
    }
}
