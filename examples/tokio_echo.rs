//! An echo server with one task per client, and a client that sends while it receives.
//!
//! `cargo run --example tokio_echo [ADDRESS]`. It needs Ringway's `tokio` feature.

use ringway::Result;
use ringway::tokio::{Connection, Listener};

const MESSAGES: u32 = 10_000;

async fn echo(conn: Connection) -> Result<()> {
    let (mut tx, mut rx) = conn.into_split();
    while let Some(message) = rx.recv_ref().await? {
        tx.send(&message).await?;
    }
    tx.close().await
}

async fn serve(listener: Listener) {
    loop {
        // Running out of file descriptors fails only one client, so the loop goes on.
        match listener.accept().await {
            Ok(conn) => {
                tokio::spawn(echo(conn));
            }
            Err(error) if error.kind() == ringway::ErrorKind::DeviceRemoved => return,
            Err(error) => eprintln!("{error}"),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("shm://".into());
    let listener = Listener::bind(address).await?;
    let address = listener.local_addr();
    tokio::spawn(serve(listener));

    let (mut tx, mut rx) = Connection::connect(&address).await?.into_split();
    let sending = async {
        for number in 0..MESSAGES {
            tx.send(&number.to_le_bytes()).await?;
        }
        tx.finish()
    };
    let receiving = async {
        let mut count = 0u32;
        while let Some(echo) = rx.recv().await? {
            assert_eq!(*echo, count.to_le_bytes());
            count += 1;
        }
        Ok(count)
    };
    let ((), count) = tokio::try_join!(sending, receiving)?;
    println!("{count} messages came back over {address}");
    Ok(())
}
