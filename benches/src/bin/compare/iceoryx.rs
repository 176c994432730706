//! iceoryx2's publish-subscribe, one service for each direction: loaned in place, polled, and set to
//! hold the sender back, so that it loses nothing either.

use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::port::update_connections::UpdateConnections;
use iceoryx2::prelude::*;
use ringway_benches::{Result, check, fill};

use crate::channels::Boxed;
use crate::work::Channel;

struct End {
    publisher: Publisher<ipc::Service, [u64], ()>,
    subscriber: Subscriber<ipc::Service, [u64], ()>,
    _node: Node<ipc::Service>,
}

pub(crate) fn open(name: &str, len: usize, first: bool) -> Result<Boxed> {
    set_log_level(LogLevel::Error);
    let node = NodeBuilder::new()
        .signal_handling_mode(SignalHandlingMode::Disabled)
        .create::<ipc::Service>()?;
    // As deep as Ringway's ring, and at least as deep as the floor.
    let depth = ((128 << 10) / len).max(4);
    let service = |up: bool| -> Result<_> {
        let builder = node
            .service_builder(&format!("{name}-{up}").as_str().try_into()?)
            .publish_subscribe::<[u64]>();
        let builder = builder
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .enable_safe_overflow(false);
        Ok(builder.subscriber_max_buffer_size(depth).open_or_create()?)
    };
    let publisher = service(first)?.publisher_builder().initial_max_slice_len(len / 8).create()?;
    let subscriber = service(!first)?.subscriber_builder().create()?;
    publisher.update_connections()?;
    Ok(Box::new(End { publisher, subscriber, _node: node }))
}

impl Channel for End {
    #[inline]
    fn send(&mut self, len: usize, serial: u64) -> Result {
        let mut sample = self.publisher.loan_slice_uninit(len / 8)?;
        // SAFETY: the loan has `len` bytes, and shared memory is zeroed when it is made.
        fill(
            unsafe {
                std::slice::from_raw_parts_mut(sample.payload_mut().as_mut_ptr().cast(), len)
            },
            serial,
        );
        // SAFETY: every word has just been written.
        unsafe { sample.assume_init() }.send()?;
        Ok(())
    }

    #[inline]
    fn recv(&mut self, len: usize, serial: u64) -> Result {
        loop {
            match self.subscriber.receive()? {
                Some(sample) => break check(bytemuck::cast_slice(sample.payload()), len, serial),
                None => std::hint::spin_loop(),
            }
        }
        Ok(())
    }
}
