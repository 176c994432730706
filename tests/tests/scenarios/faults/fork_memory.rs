//! What a forked child writes into the buffers and slots that it inherits.

use std::io::Write;

use ringway::ErrorKind;
use ringway_tests::{Target, assert_fails, assert_pattern, fill, pattern, scenario};

use super::fork::ForkedChild;

#[scenario(on(sockets, tls), because = "a child does not inherit registered memory")]
fn what_a_forked_child_writes_stays_in_the_child(t: &Target) {
    t.alone(|t| {
        let (mut a, mut b) = t.pair();
        for len in [100, 100_000] {
            let mut buf = a.pool().alloc(len).unwrap();
            fill(&mut buf, 1);
            let mut slot = Some(a.reserve(len).unwrap());
            fill(slot.as_mut().unwrap(), 2);
            let child = ForkedChild::run(|| {
                let mut slot = slot.take().unwrap();
                for (bytes, seed) in [(&mut buf[..], 1), (&mut slot[..], 2)] {
                    assert_pattern(bytes, seed, len);
                    fill(bytes, 7);
                }
                assert_pattern(&buf, 7, len);
                assert_fails(slot.send(), ErrorKind::Forked, &[]);
            });
            assert_eq!(child.wait(), Ok(0));
            slot.unwrap().send().unwrap();
            a.send_buf(buf).unwrap();
            assert_pattern(&b.recv().unwrap().unwrap(), 2, len);
            assert_pattern(&b.recv().unwrap().unwrap(), 1, len);

            let mut writer = a.writer();
            writer.write_all(&pattern(3, len)).unwrap();
            let child =
                ForkedChild::run(|| _ = assert_fails(writer.write(b"x"), ErrorKind::Forked, &[]));
            assert_eq!(child.wait(), Ok(0));
            writer.send().unwrap();
            assert_pattern(&b.recv().unwrap().unwrap(), 3, len);
        }
    });
}
