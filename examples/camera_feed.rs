//! A stereo camera's frames go to two other processes. A recorder gets every frame. A detector needs 100 ms
//! for a frame, and gets the latest one of the left camera each time. It joins late, and has the calibration
//! from the history.
//!
//! `cargo run --release --example camera_feed [ADDRESS]`, such as `tcp://127.0.0.1:0` or `rdma://192.0.2.1:0`,
//! starts all three. `camera_feed ADDRESS recorder` and `camera_feed ADDRESS detector` start one more
//! subscriber.

use std::process::{Child, Command};
use std::thread::sleep;
use std::time::Duration;

use ringway_pubsub::{Delivery, Publisher, PublisherOptions, Subscriber, SubscriberOptions};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Small enough for the default limit on locked memory, on RDMA.
const FRAME_LEN: usize = 640 * 480;
const FRAMES: u8 = 60;
const FRAME_PERIOD: Duration = Duration::from_millis(33);

fn camera(address: &str) -> Result {
    // A recorder that hangs must not stop the camera for good.
    let options = PublisherOptions::default().history(1).evict_after(Duration::from_secs(10));
    let mut publisher = Publisher::bind_with(address, &options)?;
    println!("camera: publishing at {}", publisher.local_addr());
    publisher.publish("left/calibration", b"focal length 4.2 mm")?;

    let mut children = vec![start_subscriber(&publisher, "recorder")?];
    for number in 0..FRAMES {
        for topic in ["left/frame", "right/frame"] {
            // A driver would write here. On shared memory the subscribers read these very pages.
            let mut frame = publisher.pool().alloc(FRAME_LEN)?;
            frame.fill(number);
            publisher.publish_buf(topic, frame)?;
        }
        if number == 10 {
            children.push(start_subscriber(&publisher, "detector")?);
        }
        sleep(FRAME_PERIOD);
    }

    for each in publisher.subscribers() {
        println!(
            "camera: {each} has received {}, missed {}, and lags by {}",
            each.received, each.missed, each.lag
        );
    }
    publisher.close()?;
    for mut child in children {
        if !child.wait()?.success() {
            return Err("a subscriber has failed".into());
        }
    }
    Ok(())
}

/// Starts this program again in another role, and waits until it has subscribed.
fn start_subscriber(publisher: &Publisher, role: &str) -> Result<Child> {
    let mut child = Command::new(std::env::current_exe()?)
        .args([publisher.local_addr().as_str(), role])
        .spawn()?;
    while !publisher.subscribers().iter().any(|each| each.name == role)
        && child.try_wait()?.is_none()
    {
        sleep(Duration::from_millis(1));
    }
    Ok(child)
}

fn recorder(address: &str) -> Result {
    let options = SubscriberOptions::default().name("recorder");
    let mut subscriber = Subscriber::connect_with(address, "", Delivery::Lossless, &options)?;
    let mut bytes = 0;
    while let Some(sample) = subscriber.recv()? {
        bytes += sample.len();
    }
    println!("recorder: got {} MiB", bytes >> 20);
    Ok(())
}

fn detector(address: &str) -> Result {
    let options = SubscriberOptions::default().name("detector");
    let mut subscriber = Subscriber::connect_with(address, "left/", Delivery::Latest, &options)?;
    while let Some(sample) = subscriber.recv()? {
        if sample.topic() == "left/calibration" {
            println!("detector: {}", sample.escape_ascii());
        } else {
            println!("detector: frame {}, after skipping {}", sample[0], sample.missed());
            sleep(Duration::from_millis(100));
        }
    }
    Ok(())
}

fn main() -> Result {
    let address = std::env::args().nth(1).unwrap_or("shm://".into());
    match std::env::args().nth(2).as_deref() {
        None => camera(&address),
        Some("recorder") => recorder(&address),
        Some("detector") => detector(&address),
        Some(_) => Err("the role is `recorder` or `detector`".into()),
    }
}
