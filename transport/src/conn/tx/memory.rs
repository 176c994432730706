//! The loop in which a send waits for pool memory or locked memory. `shortage.rs` decides what the loop does
//! after each failed attempt.

use std::task::{Poll, Waker, ready};
use std::time::Duration;

use ringway_ring::Half;

use super::Tx;
use super::shortage::{MemoryCounters, PoolLimit, Remedy, Shortage};
use crate::conn::Need;
use crate::conn::interrupt::thread_waker;
use crate::error::{Error, ErrorKind, Result};
use crate::pool::alloc::{AllocAttempt, Allocation};
use crate::pool::{Buf, LockedMemory, MemoryWait};
use crate::timeout::Timeout;

impl Tx {
    /// Waits until `need` is met, and then until `attempt` gets the memory for a payload of `len` bytes.
    #[inline]
    pub(super) fn acquire_memory<T>(
        &mut self,
        need: Need,
        len: usize,
        timeout: &mut Timeout,
        mut attempt: impl FnMut(&mut Self, PoolLimit) -> Result<T>,
    ) -> Result<T> {
        // A batch must be flushed before any wait, and a wait for memory does not flush by itself.
        self.flush()?;
        self.wait_for_room(need, timeout)?;
        match attempt(self, PoolLimit::Enforce) {
            Ok(memory) => {
                self.shortage = Shortage::default();
                Ok(memory)
            }
            Err(_) => self.acquire_scarce_memory(need, len, timeout, &mut attempt),
        }
    }

    #[cold]
    fn acquire_scarce_memory<T>(
        &mut self,
        need: Need,
        len: usize,
        timeout: &mut Timeout,
        attempt: &mut dyn FnMut(&mut Self, PoolLimit) -> Result<T>,
    ) -> Result<T> {
        self.shortage.wait = None;
        let mut limit = PoolLimit::Enforce;
        loop {
            let before = MemoryCounters {
                in_flight_progress: self.in_flight_progress(),
                pool_returns: self.common.pool.watch_returns(),
                locked_releases: LockedMemory::release_count(),
            };
            let error = match attempt(self, limit) {
                // The pool is still short, so `self.shortage` stays for the next send.
                Ok(memory) if limit == PoolLimit::Exceed => return Ok(memory),
                Ok(memory) => {
                    self.shortage = Shortage::default();
                    return Ok(memory);
                }
                Err(error) => error,
            };
            match self.shortage.remedy(&self.end, &error, len, &before)? {
                Remedy::WaitForOwn => {
                    self.wait_for_room(Need::Progress(before.in_flight_progress), timeout)?;
                }
                Remedy::WaitForOthers(wait) if *timeout == Timeout::Zero => {
                    self.shortage.wait = Some(wait);
                    return Err(error.with_subject(&self.common.peer));
                }
                // `TimedOut` lets a caller that must not block tell this shortage from a permanent one.
                Remedy::WaitForOthers(_) if *timeout == Timeout::After(Duration::ZERO) => {
                    return Err(Error::TIMED_OUT);
                }
                Remedy::WaitForOthers(wait) => match self.block_on(wait, timeout) {
                    Ok(()) => {}
                    Err(ended) if ended.kind() == ErrorKind::Interrupted => return Err(ended),
                    Err(timed_out) if error.kind() == ErrorKind::PoolExhausted => {
                        return Err(timed_out);
                    }
                    Err(_) => return Err(error.with_subject(&self.common.peer)),
                },
                Remedy::ExceedLimit => limit = PoolLimit::Exceed,
                Remedy::Fail => return Err(error.with_subject(&self.common.peer)),
            }
            self.wait_for_room(need, timeout)?;
        }
    }

    /// `Pool::alloc_within`, as a wait of this half.
    pub(crate) fn alloc(&self, len: usize, mut timeout: Timeout) -> Result<Buf> {
        let pool = &self.common.pool;
        if timeout == Timeout::Zero {
            return pool.alloc_within(len, timeout);
        }
        // This times out exactly if the pool expects memory to come back.
        match pool.alloc_within(len, Timeout::After(Duration::ZERO)) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            done => return done,
        }
        let mut allocation = Allocation::default();
        loop {
            match allocation.attempt(pool, len)? {
                AllocAttempt::Done(buf) => return Ok(buf),
                AllocAttempt::Wait(wait) => self.block_on(wait, &mut timeout)?,
            }
        }
    }

    /// `MemoryWait::block`, which an interrupt ends too.
    fn block_on(&self, wait: MemoryWait, timeout: &mut Timeout) -> Result<()> {
        let interrupts = &self.end.interrupts;
        interrupts.check(Half::Send)?;
        wait.block_with(timeout, |park| interrupts.sleep(Half::Send, thread_waker(), park))
    }

    /// Whether `error`, from a send that did not wait, is a shortage that a blocking send would wait out.
    pub(crate) fn is_memory_wait(&self, error: &Error) -> bool {
        matches!(error.kind(), ErrorKind::PoolExhausted | ErrorKind::LockedMemory)
            && self.shortage.wait.is_some()
    }

    /// Ready when the send that last lacked memory is worth trying again, or if no send lacked any.
    #[inline]
    pub(crate) fn poll_memory(&mut self, waker: impl FnOnce() -> Waker) -> Poll<()> {
        if let Some(wait) = &self.shortage.wait
            && self.common.fork_generation.is_current()
        {
            ready!(wait.poll(&waker()));
            self.shortage.wait = None;
        }
        Poll::Ready(())
    }
}
