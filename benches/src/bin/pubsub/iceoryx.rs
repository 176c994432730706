//! iceoryx2's publish-subscribe. Samples are written and read in place, and a full buffer holds the publisher
//! back, so that it loses nothing. Subscribers poll, unless the feed has an event service with which the
//! publisher wakes them.

use std::sync::atomic::{AtomicU32, Ordering};

use iceoryx2::port::update_connections::UpdateConnections;
use iceoryx2::port::{listener, notifier, publisher, subscriber};
use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::{event, publish_subscribe};
use ringway_benches::{Result, check, fill};

use crate::feed::{Publish, SMALL, Shape, Subscribe};

struct Services {
    samples: publish_subscribe::PortFactory<ipc::Service, [u64], ()>,
    events: event::PortFactory<ipc::Service>,
    _node: Node<ipc::Service>,
}

impl Services {
    fn open(name: &str, shape: Shape) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let node = NodeBuilder::new()
            .signal_handling_mode(SignalHandlingMode::Disabled)
            .create::<ipc::Service>()?;
        // Small samples have as deep a buffer as in Ringway's ring, and big ones as deep as a burst.
        let depth = if shape.len == SMALL { 2048 } else { crate::work::BURST as usize };
        let samples = node
            .service_builder(&name.try_into()?)
            .publish_subscribe::<[u64]>()
            .max_publishers(1)
            .max_subscribers(shape.subscribers)
            .history_size(0)
            .enable_safe_overflow(false)
            .subscriber_max_buffer_size(depth)
            .open_or_create()?;
        let events = node
            .service_builder(&name.try_into()?)
            .event()
            .max_listeners(shape.subscribers)
            .open_or_create()?;
        Ok(Self { samples, events, _node: node })
    }
}

pub(crate) struct Publisher {
    port: publisher::Publisher<ipc::Service, [u64], ()>,
    notifier: Option<notifier::Notifier<ipc::Service>>,
    name: String,
    len: usize,
    _services: Services,
}

impl Publisher {
    pub(crate) fn create(shape: Shape, wakes: bool) -> Result<Self> {
        static FEEDS: AtomicU32 = AtomicU32::new(0);
        let name = format!(
            "ringway-bench-{}-{}",
            std::process::id(),
            FEEDS.fetch_add(1, Ordering::Relaxed)
        );
        let services = Services::open(&name, shape)?;
        let port =
            services.samples.publisher_builder().initial_max_slice_len(shape.len / 8).create()?;
        let notifier = wakes.then(|| services.events.notifier_builder().create()).transpose()?;
        Ok(Self { port, notifier, name, len: shape.len, _services: services })
    }
}

impl Publish for Publisher {
    fn address(&self) -> String {
        self.name.clone()
    }

    fn wait_for_subscribers(&mut self, _: usize) -> Result {
        Ok(self.port.update_connections()?)
    }

    fn publish(&mut self, serial: u64) -> Result {
        let mut sample = self.port.loan_slice_uninit(self.len / 8)?;
        let words = sample.payload_mut().as_mut_ptr();
        // SAFETY: the sample has at least `SMALL` bytes, and shared memory is zeroed when it is made.
        fill(unsafe { std::slice::from_raw_parts_mut(words.cast(), SMALL) }, serial);
        // SAFETY: as above, every word holds zero or an earlier sample's.
        unsafe { sample.assume_init() }.send()?;
        if let Some(notifier) = &self.notifier {
            notifier.notify()?;
        }
        Ok(())
    }
}

pub(crate) struct Subscriber {
    port: subscriber::Subscriber<ipc::Service, [u64], ()>,
    listener: Option<listener::Listener<ipc::Service>>,
    /// Whether it shares its core, and so must yield while it polls.
    yields: bool,
    _services: Services,
}

impl Subscriber {
    pub(crate) fn open(name: &str, shape: Shape, is_woken: bool) -> Result<Self> {
        let services = Services::open(name, shape)?;
        let port = services.samples.subscriber_builder().create()?;
        let listener = is_woken.then(|| services.events.listener_builder().create()).transpose()?;
        Ok(Self { port, listener, yields: shape.subscribers > 1, _services: services })
    }
}

impl Subscribe for Subscriber {
    fn recv(&mut self, serial: u64) -> Result {
        while self.try_recv(serial)? == 0 {
            match &self.listener {
                Some(listener) => _ = listener.blocking_wait(|_| ())?,
                None if self.yields => std::thread::yield_now(),
                None => std::hint::spin_loop(),
            }
        }
        Ok(())
    }

    fn try_recv(&mut self, serial: u64) -> Result<u64> {
        let Some(sample) = self.port.receive()? else { return Ok(0) };
        check(&bytemuck::cast_slice(sample.payload())[..SMALL], SMALL, serial);
        Ok(1)
    }
}
