//! All that it takes to run tonic over Ringway: a connector for the client, and a stream of
//! connections for the server.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper_util::rt::TokioIo;
use ringway::tokio::{ByteStream, Connection, Listener};
use ringway::{Address, ErrorKind};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_stream::{Stream, StreamExt};
use tonic::transport::server::Connected;
use tonic::transport::{Channel, Endpoint, Error};

/// A channel for any generated client. It reconnects by itself, as tonic's channels do.
pub(crate) async fn connect(address: Address) -> Result<Channel, Error> {
    let connector = tower::service_fn(move |_| {
        let address = address.clone();
        async move {
            let conn = Connection::connect(address).await?;
            Ok::<_, ringway::Error>(TokioIo::new(ByteStream::new(conn)))
        }
    });
    // This only names the authority in requests. The connector decides where they go.
    Endpoint::from_static("http://ringway").connect_with_connector(connector).await
}

/// The argument for `serve_with_incoming`. It ends only if the listener's device is removed.
pub(crate) fn incoming(listener: Listener) -> impl Stream<Item = ringway::Result<Accepted>> {
    listener
        .take_while(|conn| !conn.as_ref().is_err_and(|e| e.kind() == ErrorKind::DeviceRemoved))
        .map(|conn| conn.map(ByteStream::new).map(Accepted))
}

/// A type of our own, so that it can implement tonic's `Connected`.
pub(crate) struct Accepted(ByteStream);

/// Handlers find the client's address in `request.extensions()`.
impl Connected for Accepted {
    type ConnectInfo = Address;

    fn connect_info(&self) -> Address {
        self.0.info().peer_addr.clone()
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
