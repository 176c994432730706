//! Answers each message of one client in upper case. Run it as `server ADDRESS`.

use ringway::{Listener, Result};

fn main() -> Result<()> {
    let address = std::env::args().nth(1).expect("give an address, such as shm://hello");
    let listener = Listener::bind(address)?;
    println!("listening at {}", listener.local_addr());

    let mut conn = listener.accept()?;
    // `None` means that the client has closed in order. A crash is an error.
    while let Some(message) = conn.recv()? {
        println!("received {}", String::from_utf8_lossy(&message));
        conn.send(&message.to_ascii_uppercase())?;
    }
    println!("the client has closed");
    conn.close()
}
