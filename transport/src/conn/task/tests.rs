//! Tests of a back end that panics on the background thread, which the public API cannot bring about.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::*;
use crate::backend::Driver;
use crate::config::Config;
use crate::conn::{Rx, Tx, open};
use crate::setup::Connector;
use crate::stats::Stats;
use crate::timeout::Timeout;
use crate::{Connection, Listener};

/// No call takes this long unless it hangs.
const HANG_TIMEOUT: Duration = Duration::from_secs(30);

/// A driver that panics in the next `panics` calls from the background thread.
struct PanickingDriver {
    inner: Arc<dyn Driver>,
    panics: AtomicU32,
}

impl PanickingDriver {
    fn inner_or_panic(&self) -> &dyn Driver {
        let is_due = self.panics.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok();
        assert!(!is_due, "the back end panics on purpose");
        &*self.inner
    }
}

impl Driver for PanickingDriver {
    fn release_completed(&self) {
        self.inner.release_completed();
    }

    fn run_background(&self, waits: &mut WaitSet) -> Option<Instant> {
        self.inner_or_panic().run_background(waits)
    }

    fn delivery_progress(&self) -> Option<u64> {
        self.inner_or_panic().delivery_progress()
    }

    fn shut_down(&self, waits: &mut WaitSet) -> TaskStatus {
        self.inner_or_panic().shut_down(waits)
    }

    fn fill_stats(&self, stats: &mut Stats) {
        self.inner.fill_stats(stats);
    }
}

fn connect_with_panics(address: &str, panics: u32) -> (Tx, Rx, Connection) {
    let listener = Listener::bind(address).unwrap();
    let config = Config::default();
    let mut connector = Connector::new(listener.local_addr(), config.clone());
    let mut peer = None;
    let mut parts = loop {
        if let Some(parts) = connector.step().unwrap() {
            break parts;
        }
        peer = peer.or(listener.try_accept().unwrap());
        std::thread::yield_now();
    };
    parts.driver = Arc::new(PanickingDriver { inner: parts.driver, panics: panics.into() });
    let (tx, rx) = open(parts, &config);
    (tx, rx, peer.unwrap())
}

/// Closes `tx`, and fails the test if that hangs. The same outcome releases the process's exit.
fn close(mut tx: Tx) -> Result<()> {
    let (report, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || report.send(tx.close(None)));
    outcome.recv_timeout(HANG_TIMEOUT).expect("the close hangs")
}

#[test]
fn a_panic_ends_that_connection_alone_and_wakes_both_ends() {
    for address in ["shm://", "tcp://127.0.0.1:0"] {
        let (mut a, mut b) = Connection::pair(address).unwrap();
        for panics in 1..MAX_PANICS {
            let (tx, mut rx, mut peer) = connect_with_panics(address, panics);
            let error = rx.take(Timeout::After(HANG_TIMEOUT)).err().expect("no error");
            assert!(error.to_string().contains("panicked"), "{error}");
            assert_eq!(peer.recv_timeout(HANG_TIMEOUT).unwrap_err().kind(), ErrorKind::PeerLost);
            assert_eq!(close(tx).unwrap_err().kind(), ErrorKind::Other);
        }
        a.send(b"unharmed").unwrap();
        a.close().unwrap();
        assert_eq!(&b.recv().unwrap().unwrap()[..], b"unharmed");
    }
}

#[test]
fn a_back_end_that_panics_in_shut_down_blocks_neither_close_nor_exit() {
    let (tx, _rx, _peer) = connect_with_panics("shm://", u32::MAX);
    let end = tx.end.clone();
    assert_eq!(close(tx).unwrap_err().kind(), ErrorKind::Other);
    assert!(!end.close_state.holds_exit());
}
