//! The rustls configurations of every TLS entry, and bare rustls on a socket.

use std::io::{self, BufReader, BufWriter, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::DerefMut;
use std::sync::Arc;

use ringway_benches::{Result, check, fill};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, ConnectionCommon, RootCertStore, ServerConfig,
    ServerConnection, SideData, StreamOwned,
};

use crate::workload::{BoxedEndpoint, Channel};

const HOST: &str = "127.0.0.1";
/// The size of a `BufReader` or a `BufWriter`. It is what Ringway reads and writes at once.
const BUFFER_LEN: usize = 64 << 10;

/// How a program uses `rustls::StreamOwned`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Buffering {
    /// Straight on the socket, which rustls reads in small pieces.
    None,
    /// With a `BufReader` around the socket.
    Reads,
    /// Also with a `BufWriter` around the stream, which holds messages back until it is full or flushed.
    ReadsAndWrites,
}

#[allow(deprecated, reason = "rustls prefers a provider with a post-quantum key exchange")]
fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() })
}

/// A listener's configuration with a new certificate, and the text for [`client`], which follows the address.
pub(crate) fn server() -> Result<(ServerConfig, String)> {
    let identity = rcgen::generate_simple_self_signed([HOST.to_owned()])?;
    let key = PrivateKeyDer::try_from(identity.signing_key.serialize_der())?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key)?;
    Ok((config, format!(" {}", identity.cert.pem().replace('\n', ","))))
}

/// A configuration that trusts the listener which has announced this text, and that listener's address.
pub(crate) fn client(announced: &str) -> Result<(ClientConfig, &str)> {
    let (address, pem) = announced.split_once(' ').ok_or("no certificate was announced")?;
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pem.replace(',', "\n").as_bytes())?)?;
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok((builder.with_root_certificates(roots).with_no_client_auth(), address))
}

pub(crate) fn listen(
    buffering: Buffering,
    len: usize,
    announce: impl FnOnce(&str) -> Result,
) -> Result<BoxedEndpoint> {
    let (config, certificate) = server()?;
    let listener = TcpListener::bind((HOST, 0))?;
    announce(&format!("{}{certificate}", listener.local_addr()?))?;
    endpoint(ServerConnection::new(config.into())?, listener.accept()?.0, buffering, len)
}

pub(crate) fn connect(buffering: Buffering, len: usize, announced: &str) -> Result<BoxedEndpoint> {
    let (config, address) = client(announced)?;
    let connection = ClientConnection::new(config.into(), HOST.try_into()?)?;
    endpoint(connection, TcpStream::connect(address)?, buffering, len)
}

fn endpoint<S: SideData + 'static>(
    mut connection: impl DerefMut<Target = ConnectionCommon<S>> + 'static,
    socket: TcpStream,
    buffering: Buffering,
    len: usize,
) -> Result<BoxedEndpoint> {
    socket.set_nodelay(true)?;
    // A buffer with no capacity passes every call through.
    let read_len = if buffering == Buffering::None { 0 } else { BUFFER_LEN };
    let write_len = if buffering == Buffering::ReadsAndWrites { BUFFER_LEN } else { 0 };
    let mut socket = BufferedSocket(BufReader::with_capacity(read_len, socket));
    connection.complete_io(&mut socket)?;
    let stream = BufWriter::with_capacity(write_len, StreamOwned::new(connection, socket));
    Ok(Box::new(Rustls { stream, buffer: vec![0; len] }))
}

struct BufferedSocket(BufReader<TcpStream>);

impl Read for BufferedSocket {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        self.0.read(to)
    }
}

impl Write for BufferedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.get_mut().write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Rustls<S: Write> {
    stream: BufWriter<S>,
    buffer: Vec<u8>,
}

impl<S: Write> Rustls<S> {
    fn write(&mut self, serial: u64) -> Result {
        fill(&mut self.buffer, serial);
        Ok(self.stream.write_all(&self.buffer)?)
    }
}

impl<S: Read + Write> Channel for Rustls<S> {
    fn send(&mut self, _: usize, serial: u64) -> Result {
        self.write(serial)?;
        Ok(self.stream.flush()?)
    }

    fn send_many(&mut self, _: usize, count: u64) -> Result {
        (0..count).try_for_each(|serial| self.write(serial))?;
        Ok(self.stream.flush()?)
    }

    fn recv(&mut self, len: usize, serial: u64) -> Result {
        self.stream.get_mut().read_exact(&mut self.buffer)?;
        check(&self.buffer, len, serial);
        Ok(())
    }
}
