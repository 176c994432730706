//! The blocking client and the async one behind the same calls, so that a scenario can try both.

use ringway::{Address, Connection, Message, Pool, SharedBuf};
use ringway_rpc::tokio::Client as AsyncClient;
use ringway_rpc::{
    Body, Client, ClientOptions, ClientStream, Payload, Request, Result, StreamReceiver,
    StreamSender,
};
use tokio::runtime::Runtime;

use crate::service::{FLAVORS, Flavor, runtime};

pub(crate) enum EitherClient {
    Blocking(Box<Client>),
    Tokio(AsyncClient, Runtime),
}

/// Each kind of client with each kind of server. `Flavor::Reactor` stands for the blocking client.
pub(crate) fn pairings() -> impl Iterator<Item = (Flavor, Flavor)> {
    FLAVORS.into_iter().flat_map(|client| FLAVORS.map(|server| (client, server)))
}

impl EitherClient {
    pub(crate) fn connect(flavor: Flavor, address: &Address, options: &ClientOptions) -> Self {
        Self::connect_any(flavor, &[address], options).unwrap()
    }

    pub(crate) fn connect_any(
        flavor: Flavor,
        addresses: &[&Address],
        options: &ClientOptions,
    ) -> Result<Self> {
        if flavor == Flavor::Reactor {
            return Ok(Self::Blocking(Box::new(Client::connect_any(addresses, options)?)));
        }
        let runtime = runtime();
        Ok(Self::Tokio(runtime.block_on(AsyncClient::connect_any(addresses, options))?, runtime))
    }

    pub(crate) fn connect_lazy(
        flavor: Flavor,
        addresses: &[&Address],
        options: &ClientOptions,
    ) -> Result<Self> {
        if flavor == Flavor::Reactor {
            return Ok(Self::Blocking(Box::new(Client::connect_lazy(addresses, options)?)));
        }
        let runtime = runtime();
        Ok(Self::Tokio(
            runtime.block_on(async { AsyncClient::connect_lazy(addresses, options) })?,
            runtime,
        ))
    }

    pub(crate) fn from_connection(
        flavor: Flavor,
        conn: Connection,
        options: &ClientOptions,
    ) -> Result<Self> {
        if flavor == Flavor::Reactor {
            return Ok(Self::Blocking(Box::new(Client::from_connection(conn, options)?)));
        }
        let runtime = runtime();
        Ok(Self::Tokio(
            runtime.block_on(async { AsyncClient::from_connection(conn.into(), options) })?,
            runtime,
        ))
    }

    pub(crate) fn pool(&self) -> Pool {
        match self {
            Self::Blocking(client) => client.pool().clone(),
            Self::Tokio(client, _) => client.pool(),
        }
    }

    pub(crate) fn open(&mut self, request: Request<impl Body>) -> EitherStream {
        match self {
            Self::Blocking(client) => EitherStream::Blocking(client.open(request)),
            Self::Tokio(client, _) => {
                let (sender, receiver) = client.open(request);
                EitherStream::Tokio(receiver, Some(sender))
            }
        }
    }

    fn blocking(&mut self) -> &mut Client {
        let Self::Blocking(client) = self else { panic!("it is async") };
        client
    }

    fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let Self::Tokio(_, runtime) = self else { panic!("it is blocking") };
        runtime.block_on(future)
    }

    pub(crate) fn call(&mut self, request: Request<impl Body>) -> Result<Payload> {
        match self {
            Self::Blocking(client) => client.call(request),
            Self::Tokio(client, runtime) => runtime.block_on(client.call(request)),
        }
    }

    pub(crate) fn notify(&mut self, request: Request<impl Body>) -> Result<()> {
        match self {
            Self::Blocking(client) => client.notify(request),
            Self::Tokio(client, runtime) => runtime.block_on(client.notify(request)),
        }
    }
}

pub(crate) enum EitherStream {
    Blocking(ClientStream),
    Tokio(StreamReceiver, Option<StreamSender>),
}

impl EitherStream {
    pub(crate) fn attach(&mut self, attachment: impl Into<SharedBuf>) -> &mut Self {
        match self {
            Self::Blocking(stream) => _ = stream.attach(attachment),
            Self::Tokio(_, sender) => _ = sender.as_mut().unwrap().attach(attachment),
        }
        self
    }

    pub(crate) fn send(&mut self, client: &mut EitherClient, item: &[u8]) -> Result<()> {
        match self {
            Self::Blocking(stream) => stream.send(client.blocking(), item),
            Self::Tokio(_, sender) => client.block_on(sender.as_mut().unwrap().send(item)),
        }
    }

    pub(crate) fn send_all(
        &mut self,
        client: &mut EitherClient,
        items: impl Iterator<Item = Vec<u8>>,
    ) -> Result<()> {
        match self {
            Self::Blocking(stream) => stream.send_all(client.blocking(), items),
            Self::Tokio(_, sender) => client.block_on(sender.as_mut().unwrap().send_all(items)),
        }
    }

    pub(crate) fn try_send(&mut self, client: &mut EitherClient, item: &[u8]) -> Result<()> {
        match self {
            Self::Blocking(stream) => stream.try_send(client.blocking(), item),
            Self::Tokio(_, sender) => sender.as_mut().unwrap().try_send(item),
        }
    }

    pub(crate) fn finish(&mut self, client: &mut EitherClient) {
        match self {
            Self::Blocking(stream) => stream.finish(client.blocking()).unwrap(),
            Self::Tokio(_, sender) => sender.take().unwrap().finish(),
        }
    }

    pub(crate) fn recv(&mut self, client: &mut EitherClient) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Blocking(stream) => stream.recv(client.blocking()),
            Self::Tokio(receiver, _) => client.block_on(receiver.recv()),
        }
    }

    pub(crate) fn take_attachment(&mut self) -> Option<Message> {
        match self {
            Self::Blocking(stream) => stream.take_attachment(),
            Self::Tokio(receiver, _) => receiver.take_attachment(),
        }
    }
}
