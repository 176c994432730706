//! What the expansion of [`service!`](crate::service) calls. It is no part of the API.

#![allow(missing_docs, reason = "it is hidden from the docs")]

use std::marker::PhantomData;
use std::sync::Arc;

use super::{Argument, Context, Reply, Service};
use crate::client::{Client, ClientStream};
use crate::codec::{Codec, Decoder, Encoder, MethodName};
use crate::error::Result;
use crate::outgoing::Response;
use crate::server::Call;
use crate::server::async_handler::{BoxedResponse, run_stream};
use crate::server::routes::Shape;
use crate::stream::{StreamReceiver, StreamSender};

type StreamHandler<S, A, I, O, F> = fn(Arc<S>, Context, A, StreamReceiver<I>, StreamSender<O>) -> F;

/// One method of a service with the codec `C`.
pub struct Declared<C> {
    number: u16,
    name: MethodName,
    codec: PhantomData<fn() -> C>,
}

impl<C> Clone for Declared<C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<C> Copy for Declared<C> {}

impl<C> std::fmt::Debug for Declared<C> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Declared").field(&self.number).finish()
    }
}

pub fn new_service() -> Service {
    Service { methods: Vec::new() }
}

/// Fails to compile if two methods have one number.
pub const fn check_numbers(mut numbers: &[u16]) {
    while let [first, rest @ ..] = numbers {
        let mut index = 0;
        while index < rest.len() {
            assert!(*first != rest[index], "two methods of the service have the same number");
            index += 1;
        }
        numbers = rest;
    }
}

/// Sends the result of a method that takes a stream, as the only item of the other direction.
pub async fn send_result<R>(
    context: &mut Context,
    mut sender: StreamSender<R>,
    result: R,
) -> Result<()> {
    if let Some(attachment) = context.reply.attachment.take() {
        sender.attach(attachment);
    }
    sender.send_all([result]).await
}

impl<C: 'static> Declared<C> {
    pub const fn new(number: u16, name: &'static str) -> Self {
        Self { number, name: MethodName::new(name), codec: PhantomData }
    }

    fn encoder<T>(self) -> Encoder<T>
    where
        C: Codec<T>,
    {
        Encoder::checked::<C>(self.name)
    }

    fn decoder<T>(self) -> Decoder<T>
    where
        C: Codec<T>,
    {
        Decoder::checked::<C>(self.name)
    }

    pub fn add_unary<S, A, R, F>(
        self,
        service: &mut Service,
        state: &Arc<S>,
        handler: fn(Arc<S>, Context, A) -> F,
    ) where
        C: Codec<A> + Codec<R>,
        S: Send + Sync + 'static,
        A: 'static,
        F: Future<Output = Result<(Context, R)>> + Send + 'static,
    {
        let state = state.clone();
        let boxed = move |call: Call| -> BoxedResponse {
            let argument = self.decoder().decode(call.body());
            let handled =
                argument.map(|argument| handler(state.clone(), Context::new(call), argument));
            Box::pin(async move {
                let (context, result) = handled?.await?;
                Ok(Response { body: self.encoder().encode_to_vec(&result)?, ..context.reply })
            })
        };
        service.methods.push((self.number, Shape::Unary, Arc::new(boxed)));
    }

    pub fn add_stream<S, A, I, O, F>(
        self,
        service: &mut Service,
        state: &Arc<S>,
        handler: StreamHandler<S, A, I, O, F>,
    ) where
        C: Codec<A> + Codec<I> + Codec<O>,
        S: Send + Sync + 'static,
        A: 'static,
        I: 'static,
        O: 'static,
        F: Future<Output = Result<Context>> + Send + 'static,
    {
        let state = state.clone();
        let boxed = move |call: Call| {
            let argument = self.decoder().decode(call.body());
            run_stream(call, self.decoder(), self.encoder(), |call, receiver, sender| {
                let context = Context::new(call);
                let handled = argument
                    .map(|argument| handler(state.clone(), context, argument, receiver, sender));
                async { Ok(handled?.await?.reply) }
            })
        };
        service.methods.push((self.number, Shape::Stream, Arc::new(boxed)));
    }

    pub fn call<A, R>(self, client: &mut Client, argument: Argument<'_, A>) -> Result<Reply<R>>
    where
        C: Codec<A> + Codec<R>,
    {
        let reply = client.call(argument.into_request(self.number, &self.encoder())?)?;
        Reply::decode(reply, &self.decoder())
    }

    pub fn open<A, I, O>(
        self,
        client: &mut Client,
        argument: Argument<'_, A>,
    ) -> Result<ClientStream<I, O>>
    where
        C: Codec<A> + Codec<I> + Codec<O>,
    {
        let request = argument.into_request(self.number, &self.encoder())?;
        Ok(client.open_with(request, self.encoder(), self.decoder()))
    }

    #[cfg(feature = "tokio")]
    pub async fn call_async<A, R>(
        self,
        client: &crate::tokio::Client,
        argument: Argument<'_, A>,
    ) -> Result<Reply<R>>
    where
        C: Codec<A> + Codec<R>,
    {
        let reply = client.call(argument.into_request(self.number, &self.encoder())?).await?;
        Reply::decode(reply, &self.decoder())
    }

    #[cfg(feature = "tokio")]
    pub fn open_async<A, I, O>(
        self,
        client: &crate::tokio::Client,
        argument: Argument<'_, A>,
    ) -> Result<(StreamSender<I>, StreamReceiver<O>)>
    where
        C: Codec<A> + Codec<I> + Codec<O>,
    {
        let request = argument.into_request(self.number, &self.encoder())?;
        Ok(client.open_with(request, self.encoder(), self.decoder()))
    }
}
