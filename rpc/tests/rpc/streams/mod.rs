//! Calls with streams, and the methods that their scenarios share.

mod bad_input;
mod delivery;
mod endings;

use std::future::pending;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use ringway_rpc::{Call, Error, Result, ServerOptions, StreamReceiver, StreamSender};
use ringway_tests::{Target, eventually};

use crate::service::*;

/// Sends each item back, with a copy of its attachment.
pub(crate) const MIRROR: u16 = 20;
/// Sends as many numbers as the body says, each in an item of 64 bytes.
const NUMBERS: u16 = 21;
/// Checks that the items are the numbers from 0, and answers with their count.
const TALLY: u16 = 22;
/// Leaves its streams to the test, and returns.
const HAND_OVER: u16 = 23;
/// Sends one item, and then takes nothing and never returns.
const STUCK: u16 = 24;
/// Sends one item, and then fails, or panics if the body is not empty.
const BREAK: u16 = 25;

fn item(number: u64) -> [u8; 64] {
    let mut item = [number as u8; 64];
    item[..8].copy_from_slice(&number.to_le_bytes());
    item
}

#[derive(Default)]
pub(crate) struct Handlers {
    /// The handlers' futures that exist.
    alive: AtomicU64,
    /// The items that `NUMBERS` has sent.
    sent: AtomicU64,
    handed_over: Mutex<Vec<(StreamReceiver, StreamSender)>>,
}

struct Alive(Arc<Handlers>);

impl Drop for Alive {
    fn drop(&mut self) {
        self.0.alive.fetch_sub(1, SeqCst);
    }
}

impl Handlers {
    async fn run(
        self: Arc<Self>,
        call: Call,
        mut input: StreamReceiver,
        mut output: StreamSender,
    ) -> Result<()> {
        self.alive.fetch_add(1, SeqCst);
        let _alive = Alive(self.clone());
        match call.method() {
            MIRROR => {
                while let Some(item) = input.recv().await? {
                    if let Some(attachment) = input.take_attachment() {
                        let mut buf = call.pool().try_alloc(attachment.len())?;
                        buf.copy_from_slice(&attachment);
                        output.attach(buf);
                    }
                    output.send(&item).await?;
                }
            }
            NUMBERS => {
                for number in 0..number(call.body()) {
                    output.send(&item(number)).await?;
                    self.sent.fetch_add(1, SeqCst);
                }
            }
            TALLY => {
                let mut count = 0;
                while let Some(bytes) = input.recv_ref().await? {
                    assert_eq!(bytes, item(count));
                    count += 1;
                }
                output.send(&count.to_le_bytes()).await?;
            }
            HAND_OVER => self.handed_over.lock().unwrap().push((input, output)),
            method => {
                output.send(b"first").await?;
                match (method, call.body()) {
                    (STUCK, _) => pending().await,
                    (_, b"") => return Err(Error::not_found("no second")),
                    _ => panic_silently(),
                }
            }
        }
        Ok(())
    }

    fn take_handed_over(&self) -> (StreamReceiver, StreamSender) {
        eventually("the streams are handed over", || !self.handed_over.lock().unwrap().is_empty());
        self.handed_over.lock().unwrap().remove(0)
    }

    /// Waits until the server holds nothing for any call.
    fn assert_all_freed(&self, service: &Service) {
        eventually("every call's state is freed", || {
            let stats = service.monitor.stats();
            self.alive.load(SeqCst) + stats.streams + stats.pending_calls + stats.pending_bytes == 0
        });
    }
}

/// Serves the usual methods and those with streams.
pub(crate) fn serve(
    t: &Target,
    flavor: Flavor,
    options: ServerOptions,
) -> (Service, Arc<Handlers>) {
    let handlers = Arc::<Handlers>::default();
    let service = Service::extended(t, flavor, options, |routers| {
        (MIRROR..=BREAK).fold(routers, |(on_reactor, on_tokio), method| {
            let handlers = handlers.clone();
            let handler = move |call, input, output| handlers.clone().run(call, input, output);
            (on_reactor.stream(method, handler.clone()), on_tokio.stream(method, handler))
        })
    });
    (service, handlers)
}
