//! Handlers that return a future, which both servers can run.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;

use super::call::Call;
use crate::codec::{Decoder, Encoder};
use crate::error::Result;
use crate::outgoing::Response;
use crate::stream::{StreamReceiver, StreamSender};

pub(crate) type BoxedResponse = Pin<Box<dyn Future<Output = Result<Response>> + Send>>;
pub(crate) type AsyncHandler = dyn Fn(Call) -> BoxedResponse + Send + Sync;

/// The handler of a method with raw streams.
pub(crate) fn raw_stream<F: Future<Output = Result<()>> + Send + 'static>(
    handler: impl Fn(Call, StreamReceiver, StreamSender) -> F + Send + Sync + 'static,
) -> Arc<AsyncHandler> {
    Arc::new(move |call| {
        run_stream(call, Decoder::RAW, Encoder::RAW, |call, receiver, sender| {
            let handled = handler(call, receiver, sender);
            async { handled.await.map(|()| Response::new(Vec::new())) }
        })
    })
}

/// Gives `handler` the streams of `call`. The call ends when the handler fails, or when it has returned and the
/// streams have ended, wherever they are by then.
pub(crate) fn run_stream<I, O: ?Sized, F: Future<Output = Result<Response>> + Send + 'static>(
    call: Call,
    decoder: Decoder<I>,
    encoder: Encoder<O>,
    handler: impl FnOnce(Call, StreamReceiver<I>, StreamSender<O>) -> F,
) -> BoxedResponse {
    let channel = call.channel.clone().expect("a router has checked the method's shape");
    let receiver = StreamReceiver::new(channel.clone(), decoder, None);
    let sender = StreamSender::new(channel.clone(), encoder, None);
    let handled = handler(call, receiver, sender);
    Box::pin(async move {
        let response = handled.await?;
        poll_fn(|cx| channel.poll_sender_end(cx)).await?;
        Ok(response)
    })
}
