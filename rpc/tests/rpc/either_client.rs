//! The blocking client and the async one behind the same calls, so that a scenario can try both.

use ringway::Address;
use ringway_rpc::{Body, Client, ClientOptions, Payload, Request, Result};
use tokio::runtime::Runtime;

use crate::service::{FLAVORS, Flavor, runtime};

pub(crate) enum EitherClient {
    Blocking(Box<Client>),
    Tokio(ringway_rpc::tokio::Client, Runtime),
}

/// Each kind of client with each kind of server. `Flavor::Reactor` stands for the blocking client.
pub(crate) fn pairings() -> impl Iterator<Item = (Flavor, Flavor)> {
    FLAVORS.into_iter().flat_map(|client| FLAVORS.map(|server| (client, server)))
}

impl EitherClient {
    pub(crate) fn connect(flavor: Flavor, address: &Address, options: &ClientOptions) -> Self {
        if flavor == Flavor::Reactor {
            return Self::Blocking(Box::new(Client::connect_with(address, options).unwrap()));
        }
        let runtime = runtime();
        let client = runtime.block_on(ringway_rpc::tokio::Client::connect_with(address, options));
        Self::Tokio(client.unwrap(), runtime)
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
