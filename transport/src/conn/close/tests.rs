//! A back end that panics on the background thread, which nothing public can bring about.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::*;
use crate::backend::Driver;
use crate::config::Config;
use crate::conn::{Rx, Tx, open};
use crate::setup::Connector;
use crate::stats::Stats;
use crate::timeout::Timeout;
use crate::{Connection, Listener};

/// It only catches hangs.
const PATIENCE: Duration = Duration::from_secs(30);

/// Panics in so many of the background thread's next calls.
struct Panicking {
    inner: Arc<dyn Driver>,
    panics: AtomicU32,
}

impl Panicking {
    fn call(&self) -> &dyn Driver {
        let is_due = self.panics.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok();
        assert!(!is_due, "the back end panics on purpose");
        &*self.inner
    }
}

impl Driver for Panicking {
    fn release_completed(&self) {
        self.inner.release_completed();
    }

    fn run_background(&self, waits: &mut WaitSet) -> Option<Instant> {
        self.call().run_background(waits)
    }

    fn delivery_progress(&self) -> Option<u64> {
        self.call().delivery_progress()
    }

    fn shut_down(&self, waits: &mut WaitSet) -> TaskStatus {
        self.call().shut_down(waits)
    }

    fn fill_stats(&self, stats: &mut Stats) {
        self.inner.fill_stats(stats);
    }
}

fn connect_with_panics(address: &str, panics: u32) -> (Tx, Rx, Connection) {
    let (listener, config) = (Listener::bind(address).unwrap(), Config::default());
    let mut dial = Connector::new(listener.local_addr(), config.clone());
    let mut peer = None;
    let mut parts = loop {
        if let Some(parts) = dial.step().unwrap() {
            break parts;
        }
        peer = peer.or(listener.try_accept().unwrap());
        std::thread::yield_now();
    };
    parts.driver = Arc::new(Panicking { inner: parts.driver, panics: panics.into() });
    let (tx, rx) = open(parts, &config);
    (tx, rx, peer.unwrap())
}

/// The outcome of a close, which is also what lets the process exit.
fn close(mut tx: Tx) -> Result<()> {
    let (report, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || report.send(tx.close(None)));
    outcome.recv_timeout(PATIENCE).expect("the close hangs")
}

#[test]
fn a_panic_ends_that_connection_alone_and_wakes_both_ends() {
    for address in ["shm://", "tcp://127.0.0.1:0"] {
        let (mut a, mut b) = Connection::pair(address).unwrap();
        for panics in 1..MAX_PANICS {
            let (tx, mut rx, mut peer) = connect_with_panics(address, panics);
            let error = rx.take(Timeout::After(PATIENCE)).err().expect("no error");
            assert!(error.to_string().contains("panicked"), "{error}");
            assert_eq!(peer.recv_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::PeerLost);
            assert_eq!(close(tx).unwrap_err().kind(), ErrorKind::Other);
        }
        a.send(b"unharmed").unwrap();
        a.close().unwrap();
        assert_eq!(&b.recv().unwrap().unwrap()[..], b"unharmed");
    }
}

#[test]
fn a_back_end_that_cannot_even_hang_up_holds_neither_the_close_nor_the_exit() {
    let (tx, _rx, _peer) = connect_with_panics("shm://", u32::MAX);
    let end = tx.end.clone();
    assert_eq!(close(tx).unwrap_err().kind(), ErrorKind::Other);
    assert!(lock(&end.ending.state).hold.is_none());
}
