//! tonic and tarpc over loopback TCP, each on a runtime of one thread and with Nagle's algorithm off.

use std::net::SocketAddr;

use futures_util::StreamExt;
use ringway_benches::Result;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::server::TcpIncoming;

use crate::echo::{Body, Caller};

include!(concat!(env!("OUT_DIR"), "/bench.Grpc.rs"));

#[derive(Clone, PartialEq, prost::Message)]
pub struct Bytes {
    #[prost(bytes = "vec", tag = "1")]
    bytes: Vec<u8>,
}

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

pub(crate) async fn connect_tonic(address: &str) -> Result<impl Caller> {
    Ok(grpc_client::GrpcClient::connect(format!("http://{address}")).await?)
}

pub(crate) async fn connect_tarpc(address: &str) -> Result<impl Caller> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let transport = tarpc::serde_transport::Transport::from((stream, Bincode::default()));
    Ok(TarpcClient::new(Default::default(), transport).spawn())
}

impl Caller for grpc_client::GrpcClient<tonic::transport::Channel> {
    async fn round_trip(&mut self, body: Body) -> Result<bool> {
        Ok(self.echo(Bytes { bytes: body.to_vec() }).await?.into_inner().bytes == body)
    }
}

impl Caller for TarpcClient {
    async fn round_trip(&mut self, body: Body) -> Result<bool> {
        Ok(self.echo(tarpc::context::current(), body).await? == body)
    }
}
