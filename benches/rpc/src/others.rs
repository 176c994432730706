//! tonic and tarpc over loopback TCP, each on a runtime of one thread and with Nagle's algorithm off.

use std::net::SocketAddr;

use futures_util::stream::{BoxStream, Stream, StreamExt};
use ringway_benches::{Result, check};
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tokio::net::{TcpListener, TcpStream};
use tonic::Streaming;
use tonic::transport::server::TcpIncoming;

use crate::echo::{Body, Caller};
use crate::streams::{Direction, ITEM_LEN, count_in, item};

include!(concat!(env!("OUT_DIR"), "/bench.Grpc.rs"));

#[derive(Clone, PartialEq, prost::Message)]
pub struct Bytes {
    #[prost(bytes = "vec", tag = "1")]
    bytes: Vec<u8>,
}

pub(crate) type TonicClient = grpc_client::GrpcClient<tonic::transport::Channel>;

#[tarpc::service]
pub trait Tarpc {
    async fn echo(body: Body) -> Body;
}

#[derive(Clone)]
struct Echo;

#[tonic::async_trait]
impl grpc_server::Grpc for Echo {
    async fn echo(&self, request: tonic::Request<Bytes>) -> tonic::Result<tonic::Response<Bytes>> {
        Ok(tonic::Response::new(request.into_inner()))
    }

    type DownloadStream = BoxStream<'static, tonic::Result<Bytes>>;

    async fn download(
        &self,
        request: tonic::Request<Bytes>,
    ) -> tonic::Result<tonic::Response<Self::DownloadStream>> {
        Ok(tonic::Response::new(items(count_in(&request.into_inner().bytes)).map(Ok).boxed()))
    }

    async fn upload(
        &self,
        request: tonic::Request<Streaming<Bytes>>,
    ) -> tonic::Result<tonic::Response<Bytes>> {
        let count = check_items(request.into_inner()).await?;
        Ok(tonic::Response::new(Bytes { bytes: count.to_le_bytes().into() }))
    }
}

fn items(count: u64) -> impl Stream<Item = Bytes> {
    futures_util::stream::iter((0..count).map(|serial| Bytes { bytes: item(serial).into() }))
}

async fn check_items(mut items: Streaming<Bytes>) -> tonic::Result<u64> {
    let mut count = 0;
    while let Some(item) = items.message().await? {
        check(&item.bytes, ITEM_LEN, count);
        count += 1;
    }
    Ok(count)
}

/// Moves `count` items, and returns how many have arrived.
pub(crate) async fn stream_by_tonic(
    client: &mut TonicClient,
    direction: Direction,
    count: u64,
) -> Result<u64> {
    Ok(match direction {
        Direction::FromServer => {
            let request = Bytes { bytes: count.to_le_bytes().into() };
            check_items(client.download(request).await?.into_inner()).await?
        }
        Direction::FromClient => count_in(&client.upload(items(count)).await?.into_inner().bytes),
    })
}

impl Tarpc for Echo {
    async fn echo(self, _: tarpc::context::Context, body: Body) -> Body {
        body
    }
}

pub async fn serve_tonic() -> Result<SocketAddr> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
    let address = incoming.local_addr()?;
    let service = grpc_server::GrpcServer::new(Echo);
    tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
    Ok(address)
}

pub async fn serve_tarpc() -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        let transport = tarpc::serde_transport::Transport::from((stream, Bincode::default()));
        let calls = BaseChannel::with_defaults(transport).execute(Echo.serve());
        calls.for_each_concurrent(None, |call| call).await;
        std::io::Result::Ok(())
    });
    Ok(address)
}

pub(crate) async fn connect_tonic(address: &str) -> Result<TonicClient> {
    Ok(grpc_client::GrpcClient::connect(format!("http://{address}")).await?)
}

pub(crate) async fn connect_tarpc(address: &str) -> Result<impl Caller> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let transport = tarpc::serde_transport::Transport::from((stream, Bincode::default()));
    Ok(TarpcClient::new(Default::default(), transport).spawn())
}

impl Caller for TonicClient {
    async fn round_trip(&mut self, body: Body) -> Result<bool> {
        Ok(self.echo(Bytes { bytes: body.to_vec() }).await?.into_inner().bytes == body)
    }
}

impl Caller for TarpcClient {
    async fn round_trip(&mut self, body: Body) -> Result<bool> {
        Ok(self.echo(tarpc::context::current(), body).await? == body)
    }
}
