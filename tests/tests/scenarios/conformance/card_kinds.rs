//! What differs between cards, their drivers, and versions of the kernel and of rdma-core.

use std::time::Duration;

use ringway::{Config, Connecting, Connection, ErrorKind, Listener, Pool, RdmaInfo, RdmaMode};
use ringway_card_model::raw_verbs::{IBV_ACCESS_RELAXED_ORDERING, IBV_ACCESS_REMOTE_WRITE};
use ringway_card_model::{Card, Fabric, Profile, QueueLayout, Timing};
use ringway_tests::*;

use super::support::*;

fn changed(mut profile: Profile, change: impl FnOnce(&mut Profile)) -> Profile {
    change(&mut profile);
    profile
}

/// Runs `body` with a working connection whose listener is on card 0, and checks for leaks.
fn on_cards(cards: [Profile; 2], config: &Config, body: impl FnOnce(&Fabric, [Connection; 2])) {
    let fabric = Fabric::with_cards(cards, seed());
    let address = format!("rdma://{}:0", fabric.card(0).ipv4());
    let (mut client, mut server) = Connection::pair_with(address, config).unwrap();
    assert_works(&mut client, &mut server);
    body(&fabric, [server, client]);
    fabric.assert_no_leaks(HANG_TIMEOUT);
}

fn path(conn: &Connection) -> &RdmaInfo {
    conn.info().rdma.as_ref().unwrap()
}

/// How many reads `reader` posts for six large messages while none can complete.
fn reads_at_once(
    fabric: &Fabric,
    card: Card,
    reader: &mut Connection,
    sender: &mut Connection,
) -> u64 {
    let before = card.counters().read_requests;
    fabric.set_timing(Timing::Manual);
    send_all(sender, 0..6, |_| LARGE);
    sender.flush().unwrap();
    fabric.settle();
    assert_fails(reader.recv_timeout(SHORT_WAIT), ErrorKind::TimedOut, &[]);
    let reads = card.counters().read_requests - before;
    fabric.set_timing(Timing::Seeded);
    expect_all(reader, 0..6, |_| LARGE);
    reads
}

#[scenario(on(roce_write), because = "it makes its own cards")]
fn the_read_depth_is_the_smaller_of_both_cards_up_to_16_and_is_kept_to(t: &Target) {
    for (depths, agreed) in [([127, 126], 16), ([4, 16], 4), ([2, 16], 2), ([16, 1], 1)] {
        let cards =
            depths.map(|depth| changed(Profile::connectx_roce(), |card| card.max_reads = depth));
        on_cards(cards, &t.config(), |fabric, mut ends| {
            for card in [fabric.card(0), fabric.card(1)] {
                assert_eq!(card.queue_pairs()[0].initiator_depth, agreed, "with {depths:?}");
                let [reader, sender] = &mut ends;
                // A receiver fetches four messages ahead at most.
                assert_eq!(reads_at_once(fabric, card, reader, sender), agreed.min(4).into());
                ends.reverse();
            }
        });
    }
}

#[scenario(on(roce_write), because = "it makes its own cards")]
fn each_card_sends_inline_as_much_as_it_can_in_no_more_memory(t: &Target) {
    let x722 = changed(Profile::e810(), |card| card.max_inline = 48);
    let old_librdmacm = changed(x722.clone(), |card| card.inline_errno = libc::ENOMEM);
    let mlx4 = changed(Profile::connectx_roce(), |card| card.queue_layout = QueueLayout::Fixed);
    let without_errno = changed(Profile::broadcom(), |card| card.max_inline = 0);
    for (card, longest_post) in [
        (Profile::connectx_roce(), 208),
        (Profile::e810(), 96),
        (Profile::broadcom(), 96),
        (mlx4, 96),
        (x722, 48),
        (old_librdmacm, 48),
        (without_errno, 0),
    ] {
        on_cards([card.clone(), card.clone()], &t.config(), |fabric, [mut server, mut client]| {
            assert_eq!(path(&client).max_inline / 16 * 16, longest_post, "{card:?}");
            // With its header, the first fills the longest inline post.
            stream(&mut client, &mut server, 2, |n| longest_post.max(8) - 8 + n as usize);
            let regions = fabric.card(0).regions();
            let pages = regions.iter().map(|region| region.length.next_multiple_of(4 * KIB));
            let queues = fabric.card(0).pinned_bytes() - pages.sum::<usize>();
            assert!(queues <= 100 * KIB, "{queues} bytes of queues on {card:?}");
        });
    }
}

#[scenario(on(roce_write), because = "the mode and the card do not matter")]
fn a_queue_pair_that_fails_without_an_errno_is_not_blamed_on_locked_memory(t: &Target) {
    let listener = t.listen();
    for (nth, errno) in (1..).zip([libc::ENOMEM, 0, 0, 0]) {
        t.fabric().fail("rdma_create_qp", nth, errno);
    }
    let connected = Connection::connect_with(listener.local_addr(), &t.config());
    assert_fails(connected, ErrorKind::Other, &["queue pair", "no reason"]);
}

#[scenario(on(roce_write, e810_send), because = "only the model shows each region")]
fn memory_has_relaxed_ordering_unless_that_is_turned_off(t: &Target) {
    let shared = t.config().pool(&Pool::new());
    let relaxed_regions = |from: usize| {
        let regions = t.fabric().card(0).regions().split_off(from);
        // Two rings, and a chunk of the pool.
        assert!(regions.len() >= 3, "{regions:?}");
        let is_relaxed =
            regions.iter().map(|region| region.access & IBV_ACCESS_RELAXED_ORDERING != 0);
        is_relaxed.collect::<Vec<_>>()
    };
    let (mut a, mut b) = t.pair_of(&t.config(), &shared);
    stream(&mut b, &mut a, 1, |_| LARGE);
    let by_default = relaxed_regions(0);
    assert!(!by_default.contains(&false));

    let (mut a, mut b) = t.pair_of(&t.config(), &shared.relaxed_ordering(false));
    stream(&mut b, &mut a, 1, |_| LARGE);
    assert!(!relaxed_regions(by_default.len()).contains(&true));
}

#[scenario(on(roce_write), because = "the mode and the card do not matter")]
fn a_driver_may_refuse_relaxed_ordering_and_a_kernel_the_ack_timeout(t: &Target) {
    for (verb, errno) in [
        ("ibv_reg_mr", libc::EINVAL),
        ("ibv_reg_mr", libc::EOPNOTSUPP),
        ("rdma_set_option", libc::ENOSYS),
    ] {
        t.fabric().fail(verb, 1, errno);
        let (mut a, mut b) = t.pair();
        assert_eq!(t.fabric().cancel_failures(), 0);
        assert_works(&mut a, &mut b);
    }
}

#[scenario(on(e810_write, e810_send), because = "only Intel's cards do this")]
fn a_fatal_error_of_one_queue_pair_is_not_a_removed_device(t: &Target) {
    let (mut peer, mut broken) = t.pair();
    let (mut a, mut b) = t.pair();
    assert_works(&mut peer, &mut broken);
    t.fabric().card(0).break_queue_pair(0);
    assert_fails(broken.recv_timeout(HANG_TIMEOUT), ErrorKind::Other, &["the device reports"]);
    assert_fails(peer.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[]);
    assert_works(&mut a, &mut b);
}

#[scenario(on(roce_write), because = "it makes its own cards")]
fn a_process_takes_vectors_in_turn_from_a_random_one(t: &Target) {
    // With so many vectors, a random start is almost never among the first hundred.
    let card = changed(Profile::connectx_roce(), |card| card.comp_vectors = i32::MAX as u32);
    on_cards([card.clone(), card], &t.config(), |_, ends| {
        let [server, client] = ends.each_ref().map(|end| path(end).completion_vector);
        assert!(client > 100 && server == client + 1, "{client}, then {server}");
    });
}

#[scenario(on(ib_write), because = "only the model can stand in for ibacm")]
fn a_route_daemon_that_does_not_answer_blocks_no_caller(t: &Target) {
    let listener = t.listen();
    let address = listener.local_addr();
    t.fabric().block_route_calls(true);
    let impatient = t.config().connect_timeout(Duration::from_millis(200));
    assert_fails(Connection::connect_with(&address, &impatient), ErrorKind::TimedOut, &["ibacm"]);

    let patient = t.config().connect_timeout(HANG_TIMEOUT);
    let connecting = Connecting::start_with(&address, &patient).unwrap();
    t.fabric().block_route_calls(false);
    let mut server = None;
    let accept = || {
        t.enter();
        server = listener.accept_timeout(HANG_TIMEOUT).ok();
    };
    let mut client = run_both(accept, || connecting.wait()).unwrap();
    assert_works(&mut client, &mut server.unwrap());
}

#[scenario(on(roce_write), because = "it makes its own cards")]
fn binding_on_efa_says_to_use_tcp(_: &Target) {
    let fabric = Fabric::with_cards([Profile::efa()], seed());
    let devices = ringway::fabric::devices().unwrap();
    let port = &devices[0].ports()[0];
    assert_eq!(port.link_layer(), ringway::fabric::LinkLayer::Unspecified);
    assert_eq!((port.subnet_manager(), port.lid(), port.gids()), (None, None, &[][..]));
    let bound = Listener::bind(format!("rdma://{}:0", fabric.card(0).ipv4()));
    assert_fails(bound, ErrorKind::Unavailable, &["EFA", "tcp://"]);
}

#[scenario(on(roce_write, roce_send), because = "only the model shows each region")]
fn a_peer_can_write_the_ring_of_another_only_with_a_shared_pool_in_write_ring_mode(t: &Target) {
    let card = t.fabric().card(0);
    let writable_by_newest_peer = || {
        let domain = card.queue_pairs().last().unwrap().domain;
        let regions = card.regions().into_iter().filter(|region| region.domain == domain);
        regions.filter(|region| region.access & IBV_ACCESS_REMOTE_WRITE != 0).count()
    };
    let rings = usize::from(t.mode() == Some(RdmaMode::WriteRing));
    let mut pairs = Vec::new();
    for (server, writable) in [(t.config(), rings), (t.config().pool(&Pool::new()), 2 * rings)] {
        for _ in 0..2 {
            let (mut a, mut b) = t.pair_of(&t.config(), &server);
            stream(&mut b, &mut a, 1, |_| LARGE);
            pairs.push((a, b));
        }
        assert_eq!(writable_by_newest_peer(), writable);
    }
}

#[scenario(on(e810_write), because = "it makes its own cards")]
fn a_dead_link_is_noticed_on_a_card_that_ignores_the_ack_timeout(t: &Target) {
    // With an exponent of 0 the card retries for ever.
    let card = changed(Profile::e810(), |card| card.own_ack_timeout = Some(0));
    on_cards([card.clone(), card], &t.config().liveness(Duration::from_secs(2)), |fabric, ends| {
        fabric.card(0).silence(true);
        for mut end in ends {
            assert_fails(end.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &["is dead"]);
        }
    });
}
