//! The two ends of a feed, in each library. A sample of `SMALL` bytes is written and read whole. Of a longer
//! one, only the first `SMALL` bytes are.

use ringway_benches::Result;
use ringway_pubsub::Delivery;

use crate::ours;

pub(crate) const SMALL: usize = 64;
pub(crate) const TOPIC: &str = "ticks";

pub(crate) trait Publish {
    /// What a subscriber connects to.
    fn address(&self) -> String;

    /// Blocks until `count` subscribers, which have been started, will get the next sample.
    fn wait_for_subscribers(&mut self, _count: usize) -> Result {
        Ok(())
    }

    fn publish(&mut self, serial: u64) -> Result;
}

pub(crate) trait Subscribe {
    /// Waits for the next sample in the library's best way, and checks it.
    fn recv(&mut self, serial: u64) -> Result;

    /// Checks the next sample if it is here, and returns how many samples have been received or missed with it.
    fn try_recv(&mut self, _serial: u64) -> Result<u64> {
        Err("this library is not polled".into())
    }
}

/// What is measured of a feed.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) len: usize,
    pub(crate) subscribers: usize,
}

/// `library` is `lossless`, `newest`, `latest`, `connection`, `iceoryx2`, `iceoryx2-event` or `zeromq`, and
/// `scheme` is `shm` or `tcp`. Gives `None` if the library is not built in.
pub(crate) fn bind(library: &str, scheme: &str, shape: Shape) -> Result<Option<Box<dyn Publish>>> {
    let address = if scheme == "shm" { "shm://" } else { "tcp://127.0.0.1:0" };
    Ok(Some(match library {
        "lossless" | "newest" | "latest" => Box::new(ours::Publisher::bind(address, shape)?),
        "connection" => Box::new(ours::BareSender::bind(address)?),
        #[cfg(with_iceoryx2)]
        "iceoryx2" | "iceoryx2-event" => {
            Box::new(crate::iceoryx::Publisher::create(shape, library != "iceoryx2")?)
        }
        #[cfg(with_zeromq)]
        "zeromq" => Box::new(crate::zeromq::Publisher::bind(scheme)?),
        _ => return Ok(None),
    }))
}

pub(crate) fn connect(library: &str, address: &str, shape: Shape) -> Result<Box<dyn Subscribe>> {
    Ok(match library {
        "lossless" => Box::new(ours::Subscriber::connect(address, Delivery::Lossless, shape)?),
        // As many as a turn publishes, so that none is lost.
        "newest" => Box::new(ours::Subscriber::connect(address, Delivery::Newest(1 << 20), shape)?),
        "latest" => Box::new(ours::Subscriber::connect(address, Delivery::Latest, shape)?),
        "connection" => Box::new(ringway::Connection::connect(address)?),
        #[cfg(with_iceoryx2)]
        "iceoryx2" | "iceoryx2-event" => {
            Box::new(crate::iceoryx::Subscriber::open(address, shape, library != "iceoryx2")?)
        }
        #[cfg(with_zeromq)]
        "zeromq" => Box::new(crate::zeromq::Subscriber::connect(address)?),
        _ => return Err("an unknown library".into()),
    })
}
