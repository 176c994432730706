//! iceoryx2's publish-subscribe, with one service for each direction. Samples are written in place and
//! polled for, and a full buffer holds the sender back, so that it loses nothing, like Ringway.

use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::port::update_connections::UpdateConnections;
use iceoryx2::prelude::*;
use ringway_benches::{Result, check, fill};

use crate::workload::{BoxedEndpoint, Channel};

struct IceoryxEnd {
    publisher: Publisher<ipc::Service, [u64], ()>,
    subscriber: Subscriber<ipc::Service, [u64], ()>,
    _node: Node<ipc::Service>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Client,
    Peer,
}

pub(crate) fn open(name: &str, len: usize, side: Side) -> Result<BoxedEndpoint> {
    set_log_level(LogLevel::Error);
    let node = NodeBuilder::new()
        .signal_handling_mode(SignalHandlingMode::Disabled)
        .create::<ipc::Service>()?;
    // As deep as Ringway's ring, and at least as deep as the floor.
    let depth = ((128 << 10) / len).max(4);
    let service = |is_to_peer: bool| -> Result<_> {
        let builder = node
            .service_builder(&format!("{name}-{is_to_peer}").as_str().try_into()?)
            .publish_subscribe::<[u64]>();
        let builder = builder
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .enable_safe_overflow(false);
        Ok(builder.subscriber_max_buffer_size(depth).open_or_create()?)
    };
    let publisher = service(side == Side::Client)?
        .publisher_builder()
        .initial_max_slice_len(len / 8)
        .create()?;
    let subscriber = service(side == Side::Peer)?.subscriber_builder().create()?;
    publisher.update_connections()?;
    Ok(Box::new(IceoryxEnd { publisher, subscriber, _node: node }))
}

impl Channel for IceoryxEnd {
    #[inline]
    fn send(&mut self, len: usize, serial: u64) -> Result {
        let mut sample = self.publisher.loan_slice_uninit(len / 8)?;
        let words = sample.payload_mut().as_mut_ptr();
        // SAFETY: the sample has `len` bytes, and shared memory is zeroed when it is made.
        fill(unsafe { std::slice::from_raw_parts_mut(words.cast(), len) }, serial);
        // SAFETY: every word has just been written.
        unsafe { sample.assume_init() }.send()?;
        Ok(())
    }

    #[inline]
    fn recv(&mut self, len: usize, serial: u64) -> Result {
        loop {
            if let Some(sample) = self.subscriber.receive()? {
                check(bytemuck::cast_slice(sample.payload()), len, serial);
                return Ok(());
            }
            std::hint::spin_loop();
        }
    }
}
