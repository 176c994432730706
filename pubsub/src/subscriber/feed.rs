//! One publisher that a subscriber follows, across the connections to it.

use std::time::{Duration, Instant};

use ringway::{Connecting, Connection, Error, ErrorKind, Key, Result, TryRecv};

use super::reader::Reader;
use super::retry::{Retry, may_pass};
use super::session::Session;
use super::sources::Sources;
use super::target::Target;
use crate::handshake::{Position, parse_reply};
use crate::sample::Sample;

#[expect(clippy::large_enum_variant, reason = "it is nearly always the large one")]
enum Link {
    Connected(Key, Session),
    /// The next attempt starts at this time.
    Waiting(Instant, Retry),
    Connecting(Key, Retry),
    Ended,
}

pub(super) struct Feed {
    link: Link,
    target: Target,
    /// Its `Sample::subscription`.
    index: usize,
    /// Where the last connection ended.
    position: Position,
    /// Whether the last connection ended in order. Then it is no error if no later one can be made.
    has_publisher_closed: bool,
}

impl Feed {
    pub(super) fn new(
        target: Target,
        index: usize,
        conn: Connection,
        sources: &mut Sources,
    ) -> Result<Self> {
        let position = Position::default();
        let mut feed =
            Self { link: Link::Ended, target, index, position, has_publisher_closed: false };
        feed.start_session(conn, sources)?;
        Ok(feed)
    }

    fn start_session(&mut self, conn: Connection, sources: &mut Sources) -> Result<()> {
        let publisher_id = parse_reply(conn.info())?;
        let follows_reconnect = self.position != Position::default();
        if publisher_id != self.position.publisher_id {
            self.position = Position { publisher_id, sequence: 0 };
        }
        let reader = Reader::new(self.index, follows_reconnect, self.position.sequence);
        let session =
            Session::new(reader, self.target.delivery, self.target.options.max_queue_bytes);
        self.link = Link::Connected(sources.insert(conn)?, session);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn is_connected(&self) -> bool {
        matches!(self.link, Link::Connected(..))
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.link, Link::Ended)
    }

    pub(super) fn key(&self) -> Option<Key> {
        match self.link {
            Link::Connected(key, _) | Link::Connecting(key, _) => Some(key),
            Link::Waiting(..) | Link::Ended => None,
        }
    }

    pub(super) fn session(&mut self) -> Option<&mut Session> {
        if let Link::Connected(_, session) = &mut self.link { Some(session) } else { None }
    }

    /// When `poll` must be called even if its source has no event.
    pub(super) fn due_at(&self, now: Instant) -> Option<Instant> {
        match &self.link {
            Link::Connected(_, session) if session.has_result() => Some(now),
            Link::Connected(_, session) => session.due_at(),
            Link::Waiting(start_at, _) => Some(*start_at),
            Link::Connecting(..) | Link::Ended => None,
        }
    }

    /// The next sample, if there is one. While it is connected it waits for `timeout` at most.
    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        sources: &mut Sources,
        timeout: Option<Duration>,
    ) -> Result<Option<Sample>> {
        let Link::Connected(key, session) = &mut self.link else {
            return self.reconnect(sources).map(|()| None);
        };
        let conn = sources.poller.get_mut::<Connection>(*key).expect("inserted with this link");
        let outcome = match session.poll(conn, timeout) {
            Ok(TryRecv::Message(sample)) => return Ok(Some(sample)),
            Ok(TryRecv::Empty) => {
                session.report_if_due(conn);
                return Ok(None);
            }
            Ok(TryRecv::Closed) => Ok(()),
            Err(error) => Err(error),
        };
        self.end_session(sources, outcome).map(|()| None)
    }

    /// Returns the error that the application must see, if there is one.
    #[cold]
    fn end_session(&mut self, sources: &mut Sources, outcome: Result<()>) -> Result<()> {
        let outcome = outcome.map_err(|error| self.target.name_publisher(error));
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::ResourceLimit) {
            return outcome;
        }
        let mut has_received = false;
        if let Link::Connected(key, session) = std::mem::replace(&mut self.link, Link::Ended) {
            self.position.sequence = session.reader.last_sequence;
            has_received = session.reader.reporter.current.received > 0;
            sources.remove::<Connection>(key);
        }
        self.has_publisher_closed = outcome.is_ok();
        let mut retry = self.target.retry();
        if !has_received && outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Evicted)
        {
            // It may be evicted for the same sample of the history each time.
            retry.skip_to_longest_delay();
        }
        let delay = match &outcome {
            Ok(()) => retry.next_delay(),
            Err(error) => retry.delay_after(error),
        };
        let Some(delay) = delay else { return outcome };
        self.link = Link::Waiting(Instant::now() + delay, retry);
        match outcome {
            Err(error) if error.kind() == ErrorKind::Evicted => return Err(error),
            Err(error) => tracing::info!(%error, "connecting to the publisher again"),
            Ok(()) => {
                tracing::info!(address = %self.target.address, "waiting for the next publisher")
            }
        }
        Ok(())
    }

    /// Takes the next step towards a new connection. Fails if it gives up.
    #[cold]
    fn reconnect(&mut self, sources: &mut Sources) -> Result<()> {
        let (attempt, retry) = match self.link {
            Link::Waiting(start_at, retry) if start_at <= Instant::now() => {
                (self.start_attempt(sources, retry), retry)
            }
            Link::Connecting(key, retry) => (self.advance_attempt(sources, key), retry),
            _ => return Ok(()),
        };
        attempt.or_else(|error| self.handle_failed_attempt(error, retry))
    }

    fn start_attempt(&mut self, sources: &mut Sources, retry: Retry) -> Result<()> {
        let connecting =
            Connecting::start_with(&self.target.address, &self.target.config(self.position))?;
        self.link = Link::Connecting(sources.insert(connecting)?, retry);
        Ok(())
    }

    fn advance_attempt(&mut self, sources: &mut Sources, key: Key) -> Result<()> {
        let connecting =
            sources.poller.get_mut::<Connecting>(key).expect("inserted with this link");
        let Some(outcome) = connecting.try_wait().transpose() else { return Ok(()) };
        sources.remove::<Connecting>(key);
        self.start_session(outcome?, sources)
    }

    fn handle_failed_attempt(&mut self, error: Error, mut retry: Retry) -> Result<()> {
        if let Some(delay) = retry.delay_after(&error) {
            self.link = Link::Waiting(Instant::now() + delay, retry);
            return Ok(());
        }
        self.link = Link::Ended;
        match (may_pass(&error), self.has_publisher_closed) {
            (true, true) => Ok(()),
            // The error's own kind may be one after which a caller would try again, such as `TimedOut`.
            (true, false) => Err(Error::new(
                ErrorKind::PeerLost,
                format_args!("the publisher is lost, and connecting again has failed: {error}"),
            )),
            (false, _) => Err(self.target.explain(error)),
        }
    }
}
