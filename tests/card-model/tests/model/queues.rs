//! Slots, receives and reads: the budgets that a sender must keep to.

use std::ptr::null_mut;

use super::*;

#[test]
fn send_slots_are_freed_only_by_a_polled_completion() {
    let fabric = manual_fabric(0);
    let (client, _server) = connected(&fabric);
    for id in 0..8 {
        assert_eq!(client.probe(id, if id == 2 { IBV_SEND_SIGNALED } else { 0 }), 0);
    }
    fabric.settle();
    assert_eq!(client.probe(8, 0), libc::ENOMEM);
    client.expect(2, IBV_WC_SUCCESS);
    assert_eq!([0; 4].map(|_| client.probe(9, 0)), [0, 0, 0, libc::ENOMEM]);
    assert_eq!(broken_rules(&fabric), [Rule::SendQueueOverflow; 2]);
}

#[test]
fn receive_slots_are_freed_only_by_a_polled_completion() {
    let fabric = manual_fabric(0);
    let (client, server) = connected(&fabric);
    for id in 0..8 {
        server.receive(id, &[]);
    }
    client.post(1, IBV_WR_SEND, &[], NOWHERE);
    fabric.settle();
    assert_eq!(server.try_receive(8, &[]), libc::ENOMEM);
    server.expect(0, IBV_WC_SUCCESS);
    server.receive(8, &[]);
    assert_eq!(broken_rules(&fabric), [Rule::ReceiveQueueOverflow]);
}

#[test]
fn a_chain_is_one_call_and_is_posted_up_to_the_request_that_fails() {
    let fabric = manual_fabric(0);
    let (client, _server) = connected(&fabric);
    let mut chain = [ibv_send_wr::default(); 10];
    chain[7].send_flags = IBV_SEND_SIGNALED;
    let first = chain.as_mut_ptr();
    for i in 0..9 {
        c!((*first.add(i)).next = first.add(i + 1));
    }
    let mut bad = null_mut();
    assert_eq!(c!(ibv_post_send(client.qp, first, &mut bad)), libc::ENOMEM);
    assert_eq!(bad, first.wrapping_add(8));
    fabric.settle();
    let counters = fabric.card(1).counters();
    assert_eq!(
        (counters.post_send_calls, counters.send_requests, counters.send_completions),
        (1, 8, 1)
    );
    assert_eq!(broken_rules(&fabric), [Rule::SendQueueOverflow]);
}

#[test]
fn a_receive_posted_after_the_send_is_too_late_even_if_it_is_in_time() {
    let fabric = manual_fabric(0);
    let (client, server) = connected(&fabric);
    server.receive(1, &[]);
    client.post(1, IBV_WR_SEND, &[], NOWHERE);
    assert_eq!(broken_rules(&fabric), []);
    client.post(2, IBV_WR_SEND, &[], NOWHERE);
    server.receive(2, &[]);
    fabric.settle();
    assert_eq!(broken_rules(&fabric), [Rule::ReceiverNotReady]);
    server.expect(1, IBV_WC_SUCCESS);
    server.expect(2, IBV_WC_SUCCESS);
}

#[test]
fn a_receive_that_is_too_small_fails_both_ends() {
    let fabric = manual_fabric(0);
    let (client, server) = connected(&fabric);
    server.receive(1, &[server.local(0, 7)]);
    client.post(2, IBV_WR_SEND, &[client.local(0, 8)], NOWHERE);
    fabric.settle();
    server.expect(1, IBV_WC_LOC_LEN_ERR);
    client.expect(2, IBV_WC_REM_INV_REQ_ERR);
    assert_eq!(broken_rules(&fabric), [Rule::ReceiveTooSmall]);
}

#[test]
fn more_reads_than_granted_are_fatal_but_more_than_the_own_depth_only_wait() {
    let fabric = manual_fabric(0);
    let greedy = Settings { initiator_depth: 4, ..USUAL };
    let (client, server) = pair(fabric.card(0).ipv4(), USUAL, greedy);
    let read_three = |from: &End, by: &End| {
        for id in 0..3 {
            by.post(id, IBV_WR_RDMA_READ, &[by.local(0, 8)], from.remote(8));
        }
        fabric.settle();
        [0; 3].map(|_| by.completion().status)
    };
    assert_eq!(read_three(&server, &client), [IBV_WC_SUCCESS; 3]);
    assert_eq!(broken_rules(&fabric), []);
    assert_eq!(
        read_three(&client, &server),
        [IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_REM_INV_REQ_ERR]
    );
    assert_eq!(broken_rules(&fabric), [Rule::TooManyReads]);
}

#[test]
fn requests_must_fit_what_the_qp_was_created_for() {
    let fabric = manual_fabric(0);
    let (client, server) = connected(&fabric);
    let byte = client.local(0, 1);
    let to = server.remote(0);
    let inline = (IBV_WR_RDMA_WRITE, IBV_SEND_INLINE);
    // The 64 bytes that were asked for have grown to fill the queue entry.
    assert_eq!(client.try_post(1, inline, &[client.local(0, 124)], to), 0);
    assert_eq!(client.try_post(1, inline, &[client.local(0, 125)], to), libc::EINVAL);
    assert_eq!(client.try_post(1, (IBV_WR_RDMA_READ, IBV_SEND_INLINE), &[byte], to), libc::EINVAL);
    assert_eq!(client.try_post(1, (IBV_WR_RDMA_WRITE, 0), &[byte; 3], to), libc::EINVAL);
    assert_eq!(client.try_receive(1, &[byte; 3]), libc::EINVAL);
    assert_eq!(broken_rules(&fabric), [Rule::BadRequest; 4]);
    let compare_and_swap = IBV_WR_RDMA_READ + 1;
    assert_eq!(client.try_post(1, (compare_and_swap, 0), &[byte], to), libc::EINVAL);
    assert_eq!(broken_rules(&fabric), [Rule::Unsupported]);
}

#[test]
fn an_entry_of_no_bytes_is_refused() {
    let fabric = manual_fabric(0);
    let (client, server) = connected(&fabric);
    let empty = [client.local(0, 0)];
    assert_eq!(client.try_post(1, (IBV_WR_RDMA_WRITE, 0), &empty, server.remote(0)), libc::EINVAL);
    assert_eq!(client.try_receive(1, &empty), libc::EINVAL);
    assert_eq!(broken_rules(&fabric), [Rule::BadRequest; 2]);
}

#[test]
fn mlx5_rounds_its_entries_and_its_queues_up() {
    let fabric = manual_fabric(0);
    let card = fabric.card(1);
    let locked_by = |queue| {
        let settings = Settings { queue, inline: 92, ..USUAL };
        let (_listener, end) = listener_and_client(fabric.card(0).ipv4(), settings).unwrap();
        assert_eq!(card.queue_pairs()[0].max_inline, 124);
        // The buffer's alignment, and so the number of its pages, differs from one end to the next.
        let region = card.regions()[0];
        let page = c!(libc::sysconf(libc::_SC_PAGESIZE)) as usize;
        let buffer = (region.address % page + region.length).next_multiple_of(page);
        let locked = card.pinned_bytes() - buffer;
        drop(end);
        locked
    };
    // 204 entries of 320 bytes are the most that fit in 64 KiB.
    assert_eq!(locked_by(204), locked_by(129));
    assert_eq!(locked_by(205), locked_by(204) + (64 << 10));
}

#[test]
fn the_limits_of_a_profile_are_enforced() {
    let mut small = Profile::e810();
    small.max_qp_wr = 8;
    small.max_cqe = 16;
    small.max_qp = 1;
    small.max_reads = 2;
    let fabric = Fabric::new(small, 0);
    let attempt = |settings| listener_and_client(fabric.card(0).ipv4(), settings);
    for beyond in [
        Settings { inline: 102, ..USUAL },
        Settings { queue: 9, ..USUAL },
        Settings { cq: 17, ..USUAL },
        Settings { vector: 4, ..USUAL },
    ] {
        assert_eq!(attempt(beyond).err(), Some(libc::EINVAL));
    }
    let (_listener, end) = attempt(Settings { inline: 101, initiator_depth: 3, ..USUAL }).unwrap();
    assert_eq!(end.connect(&[]), Err(libc::EINVAL));
    assert_eq!(attempt(USUAL).err(), Some(libc::ENOMEM));
}

#[test]
fn an_e810_flushes_a_late_post_only_once_user_space_knows_of_the_error() {
    let fabric = Fabric::new(Profile::e810(), 0);
    let (client, _server) = connected(&fabric);
    client.post(1, IBV_WR_SEND, &[], NOWHERE);
    client.expect(1, IBV_WC_RNR_RETRY_EXC_ERR);
    assert_eq!(client.probe(2, IBV_SEND_SIGNALED), 0);
    fabric.settle();
    assert!(client.poll().is_none());
    let mut attr = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
    assert_eq!(verb!(ibv_modify_qp(client.qp, &mut attr, IBV_QP_STATE)), 0);
    client.expect(2, IBV_WC_WR_FLUSH_ERR);
    assert_eq!(broken_rules(&fabric), [Rule::ReceiverNotReady]);
}

#[test]
fn two_threads_that_sleep_between_messages_lose_none() {
    struct Movable(End);
    // SAFETY: verbs objects may be used from any thread.
    unsafe impl Send for Movable {}

    const ROUNDS: u32 = 2000;
    let next = |end: &End| loop {
        if let Some(wc) = end.poll() {
            return wc;
        }
        end.arm(false);
        if let Some(wc) = end.poll() {
            return wc;
        }
        end.sleep();
    };
    let play = move |end: Movable, first: u32| {
        let end = end.0;
        let send = |n: u32| {
            end.fill(0, &n.to_le_bytes());
            let how = (IBV_WR_SEND, IBV_SEND_INLINE | IBV_SEND_SIGNALED);
            assert_eq!(end.try_post(0, how, &[end.local(0, 4)], NOWHERE), 0);
        };
        let mut unfinished = 0;
        let mut received = 0;
        for n in 0..ROUNDS {
            while unfinished == 8 || received < n + first {
                let wc = next(&end);
                assert_eq!(wc.status, IBV_WC_SUCCESS);
                if wc.wr_id == 0 {
                    unfinished -= 1;
                } else {
                    assert_eq!(end.bytes(8, 4), received.to_le_bytes());
                    end.receive(1, &[end.local(8, 4)]);
                    received += 1;
                }
            }
            send(n);
            unfinished += 1;
        }
        Movable(end)
    };
    let fabric = Fabric::new(Profile::connectx_roce(), 1);
    let (client, server) = connected(&fabric);
    for end in [&client, &server] {
        end.receive(1, &[end.local(8, 4)]);
    }
    let server = Movable(server);
    let other = std::thread::spawn(move || play(server, 1));
    drop((play(Movable(client), 0), other.join().unwrap()));
    assert_eq!(fabric.card(0).counters().receive_completions, u64::from(ROUNDS));
}
