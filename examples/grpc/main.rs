//! An unmodified tonic client and server over Ringway, with all four kinds of gRPC call.
//!
//! `cargo run --release --example grpc [ADDRESS]`, such as `tcp://127.0.0.1:0` or
//! `rdma://192.0.2.1:0`. Only link.rs knows of Ringway.

mod link;

#[allow(unreachable_pub, reason = "tonic generates it")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/example.Words.rs"));
}

use generated::words_client::WordsClient;
use generated::words_server::{Words, WordsServer};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

type BoxError = Box<dyn std::error::Error>;
type Reply<T> = Result<Response<T>, Status>;

/// The one message of the service.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Text {
    #[prost(string, tag = "1")]
    text: String,
}

fn text(text: impl Into<String>) -> Text {
    Text { text: text.into() }
}

struct Service;

#[tonic::async_trait]
impl Words for Service {
    type SplitStream = BoxStream<Text>;
    type ShoutEachStream = BoxStream<Text>;

    async fn shout(&self, request: Request<Text>) -> Reply<Text> {
        match &request.get_ref().text[..] {
            "" => Err(Status::invalid_argument("nothing to shout")),
            quiet => Ok(Response::new(text(quiet.to_uppercase()))),
        }
    }

    async fn split(&self, request: Request<Text>) -> Reply<BoxStream<Text>> {
        let words: Vec<_> = request.get_ref().text.split(' ').map(text).collect();
        Ok(Response::new(Box::pin(tokio_stream::iter(words).map(Ok))))
    }

    async fn join(&self, request: Request<Streaming<Text>>) -> Reply<Text> {
        let words = request.into_inner().map(|word| word.map(|word| word.text));
        Ok(Response::new(text(words.collect::<Result<Vec<_>, _>>().await?.join(" "))))
    }

    async fn shout_each(&self, request: Request<Streaming<Text>>) -> Reply<BoxStream<Text>> {
        let loud = request.into_inner().map(|word| word.map(|word| text(word.text.to_uppercase())));
        Ok(Response::new(Box::pin(loud)))
    }
}

/// Serves at `address`, sends `sentence` through each kind of call, and shuts down.
async fn run(address: &str, sentence: &str) -> Result<(), BoxError> {
    let listener = ringway::tokio::Listener::bind(address).await?;
    let address = listener.local_addr();
    // Dropping `stop` shuts the server down.
    let (stop, stopped) = oneshot::channel::<()>();
    let server = tokio::spawn(tonic::transport::Server::builder().serve_with_incoming_shutdown(
        WordsServer::new(Service),
        link::incoming(listener),
        async { _ = stopped.await },
    ));
    println!("serving gRPC at {address}");
    let mut client = WordsClient::new(link::connect(address).await?);

    let loud = client.shout(text(sentence)).await?.into_inner().text;
    assert!(loud == sentence.to_uppercase());
    assert_eq!(client.shout(text("")).await.unwrap_err().code(), tonic::Code::InvalidArgument);
    println!("unary: {loud:.60}");

    let words = client.split(text(sentence)).await?.into_inner();
    let words = words.collect::<Result<Vec<_>, _>>().await?;
    println!("server streaming: {} words", words.len());

    let joined = client.join(tokio_stream::iter(words.clone())).await?.into_inner().text;
    assert!(joined == sentence);
    println!("client streaming: {joined:.60}");

    // Each word goes only when the one before has come back, so both directions are open at once.
    let (request_tx, request_rx) = mpsc::channel(1);
    let mut replies = client.shout_each(ReceiverStream::new(request_rx)).await?.into_inner();
    for (word, loud) in words.into_iter().zip(loud.split(' ')) {
        request_tx.send(word).await?;
        assert!(replies.message().await? == Some(text(loud)));
    }
    drop(request_tx);
    assert!(replies.message().await?.is_none());
    println!("streaming both ways: every word came back");

    drop(replies);
    drop(client);
    drop(stop);
    Ok(server.await??)
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn main() -> Result<(), BoxError> {
    let address = std::env::args().nth(1).unwrap_or("shm://".into());
    runtime()?.block_on(run(&address, "the same tonic over another wire"))
}

#[cfg(test)]
mod tests {
    /// The sentence is several rings long, and its words have many lengths.
    fn run(address: &str) {
        let words: Vec<_> = (1..60).map(|n| format!("w{n}").repeat(n * n * 3)).collect();
        let sentence = words.join(" ");
        let timeout = std::time::Duration::from_secs(120);
        let timed = async { tokio::time::timeout(timeout, super::run(address, &sentence)).await };
        super::runtime().unwrap().block_on(timed).expect("it hangs").unwrap();
    }

    #[test]
    fn tonic_makes_every_kind_of_call_over_shared_memory() {
        run("shm://");
    }

    #[test]
    fn tonic_makes_every_kind_of_call_over_tcp() {
        run("tcp://127.0.0.1:0");
    }

    #[test]
    #[ignore = "needs an RDMA device: run scripts/test"]
    fn tonic_makes_every_kind_of_call_over_rdma() {
        let ip = std::env::var("RINGWAY_TEST_RDMA").expect("RINGWAY_TEST_RDMA is set");
        run(&format!("rdma://{}", std::net::SocketAddr::new(ip.parse().unwrap(), 0)));
    }
}
