//! Sends two messages, and prints the replies. Run it as `client ADDRESS`.

use ringway::{Connection, Result};

fn main() -> Result<()> {
    let address = std::env::args().nth(1).expect("give an address, such as shm://hello");
    let mut conn = Connection::connect(address)?;
    println!("connected over {}", conn.info().backend);

    for word in ["hello", "world"] {
        conn.send(word.as_bytes())?;
        let reply = conn.recv()?.expect("the server answers every message");
        println!("{word} -> {}", String::from_utf8_lossy(&reply));
    }
    conn.close()
}
