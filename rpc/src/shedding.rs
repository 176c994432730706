//! Decides which waiting calls are refused, in a client's queue and in a server's.
//!
//! A queue that is served in order under overload starts every call just too late. So once one call could not
//! have been in time, calls are refused much earlier for a while. That keeps the queue short, and refuses nothing
//! in a burst that can be served in time.

use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind};

#[derive(Default)]
pub(crate) struct Shedder {
    overloaded_until: Option<Instant>,
}

impl Shedder {
    /// How long a call that has the time `limit` may wait. Under overload a quarter leaves time for a wait that
    /// this queue does not see, for the handler and for the reply.
    pub(crate) fn allowed_wait(&self, limit: Duration, now: Instant) -> Duration {
        let is_overloaded = self.overloaded_until.is_some_and(|until| now < until);
        if is_overloaded { limit / 4 } else { limit - limit / 10 }
    }

    /// Whether to refuse a call with the time `limit`, which has waited or will wait for `wait`.
    pub(crate) fn refuses(&mut self, wait: Duration, limit: Duration, now: Instant) -> bool {
        let is_refused = wait > self.allowed_wait(limit, now);
        if is_refused {
            self.overloaded_until = self.overloaded_until.max(now.checked_add(limit));
        }
        is_refused
    }
}

/// The error of a call that a client has refused in its own queue.
#[cold]
pub(crate) fn refused_by_client() -> Error {
    let text = "the server takes calls more slowly than they are made; the call did not run";
    Error::from_outgoing_call(ErrorKind::Overloaded, text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_may_wait_long_until_one_is_refused_and_again_after_a_quiet_time() {
        let ms = Duration::from_millis;
        let start = Instant::now();
        let mut shedder = Shedder::default();
        let mut refuses = |wait, at| shedder.refuses(ms(wait), ms(100), start + ms(at));
        assert!(!refuses(90, 0) && refuses(91, 0));
        assert!(!refuses(25, 99) && refuses(26, 99));
        assert!(refuses(26, 198));
        assert!(!refuses(90, 298));
    }
}
