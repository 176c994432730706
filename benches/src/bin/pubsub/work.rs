//! What a publisher and its subscribers do in one turn of a measurement. Subscribers are in other processes.

use std::time::{Duration, Instant};

use ringway_benches::{Result, quantile};

use crate::feed::{self, Publish, Shape, Subscribe};
use crate::peer::Peer;

/// The samples that are timed together for `Work::Polled`. Every library's buffer holds them, at every size.
pub(crate) const BURST: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Work {
    /// Publishes without a pause, to a process for each subscriber. The figure is the time until all have
    /// received.
    Stream,
    /// The one subscriber answers each sample on a feed of its own. The figure is the round trip.
    RoundTrip,
    /// Publishes bursts, to subscribers that one thread polls. The figure is the time in the publisher's calls.
    Polled,
    /// Publishes seldom, to a sleeping process for each subscriber. The figure is the publisher's processor
    /// time.
    Waking,
}

impl Work {
    const ALL: [Self; 4] = [Self::Stream, Self::RoundTrip, Self::Polled, Self::Waking];
}

/// One library at one kind of work.
pub(crate) struct Entry {
    work: Work,
    subscribers: usize,
    /// These are dropped before `peers`, so that no publisher waits for a subscriber.
    publisher: Box<dyn Publish>,
    replies: Option<Box<dyn Subscribe>>,
    peers: Vec<Peer>,
}

impl Entry {
    /// Gives `None` if the library is not built in.
    pub(crate) fn start(
        work: Work,
        library: &str,
        scheme: &str,
        shape: Shape,
    ) -> Result<Option<Self>> {
        let Some(mut publisher) = feed::bind(library, scheme, shape)? else { return Ok(None) };
        let numbers =
            [work as usize, shape.len, shape.subscribers].map(|number| number.to_string());
        let arguments = [
            "--peer",
            library,
            scheme,
            &publisher.address(),
            &numbers[0],
            &numbers[1],
            &numbers[2],
        ];
        let mut peers = Vec::new();
        let mut replies = None;
        for _ in 0..if work == Work::Polled { 1 } else { shape.subscribers } {
            let mut peer = Peer::start(&arguments)?;
            let reply_address = peer.answer()?;
            if work == Work::RoundTrip {
                replies = Some(feed::connect(library, &reply_address, shape)?);
            }
            peer.tell("connected")?;
            peers.push(peer);
        }
        publisher.wait_for_subscribers(shape.subscribers)?;
        Ok(Some(Self { work, subscribers: shape.subscribers, publisher, replies, peers }))
    }

    /// Publishes `count` samples, a multiple of `BURST`, and returns the nanoseconds for each.
    pub(crate) fn take_turn(&mut self, count: u64) -> Result<f64> {
        for peer in &mut self.peers {
            peer.tell(count)?;
            peer.answer()?;
        }
        let start = Instant::now();
        let mut costs = Vec::new();
        match self.work {
            Work::Stream | Work::RoundTrip => {
                for serial in 0..count {
                    self.publisher.publish(serial)?;
                    self.replies.as_mut().map_or(Ok(()), |replies| replies.recv(serial))?;
                }
            }
            Work::Polled => {
                for first in (0..count).step_by(BURST as usize) {
                    let burst_start = Instant::now();
                    (first..first + BURST).try_for_each(|serial| self.publisher.publish(serial))?;
                    costs.push(burst_start.elapsed().as_nanos() as f64 / BURST as f64);
                    // Time for the subscribers to take the burst.
                    while burst_start.elapsed()
                        < Duration::from_micros(20) * self.subscribers as u32
                    {}
                }
            }
            Work::Waking => {
                for serial in 0..count {
                    std::thread::sleep(Duration::from_millis(2));
                    let before = thread_time();
                    self.publisher.publish(serial)?;
                    costs.push(thread_time() - before);
                }
            }
        }
        self.peers.iter_mut().try_for_each(|peer| peer.answer().map(drop))?;
        Ok(if costs.is_empty() {
            start.elapsed().as_nanos() as f64 / count as f64
        } else {
            quantile(&costs, 0.5)
        })
    }
}

/// The nanoseconds for which this thread has run.
fn thread_time() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}

/// The main function of a process of subscribers.
pub(crate) fn run_peer(arguments: &[&str]) -> Result {
    let [library, scheme, address, work, len, subscribers] = arguments else {
        return Err("bad arguments".into());
    };
    let work = Work::ALL[work.parse::<usize>()?];
    let shape = Shape { len: len.parse()?, subscribers: subscribers.parse()? };
    let count = if work == Work::Polled { shape.subscribers } else { 1 };
    let mut subscribers =
        (0..count).map(|_| feed::connect(library, address, shape)).collect::<Result<Vec<_>>>()?;
    let mut replies =
        if work == Work::RoundTrip { feed::bind(library, scheme, shape)? } else { None };
    println!("{}", replies.as_ref().map_or_else(String::new, |replies| replies.address()));
    let mut lines = std::io::stdin().lines();
    lines.next();
    replies.as_mut().map_or(Ok(()), |replies| replies.wait_for_subscribers(1))?;
    for line in lines {
        let count: u64 = line?.parse()?;
        println!("ready");
        if work == Work::Polled {
            poll_all(&mut subscribers, count)?;
        } else {
            for serial in 0..count {
                subscribers[0].recv(serial)?;
                replies.as_mut().map_or(Ok(()), |replies| replies.publish(serial))?;
            }
        }
        println!("done");
    }
    Ok(())
}

fn poll_all(subscribers: &mut [Box<dyn Subscribe>], count: u64) -> Result {
    let mut received = vec![0; subscribers.len()];
    while received.iter().any(|&received| received < count) {
        for (subscriber, received) in subscribers.iter_mut().zip(&mut received) {
            *received += subscriber.try_recv(*received)?;
        }
    }
    Ok(())
}
