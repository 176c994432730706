/* Descriptors for an event loop. */
#include "tests.h"

#include <poll.h>

TEST(a_refused_receive_arms_the_descriptor) {
    pair ends = new_pair(NULL);
    ringway_bytes payload;
    ringway_interest ready;
    int fd, again;
    GIVES(ringway_connection_descriptor(NULL, &fd), RINGWAY_INVALID_INPUT);
    CHECK(fd == -1);
    OK(ringway_connection_descriptor(ends.b, &fd));
    OK(ringway_connection_descriptor(ends.b, &again));
    CHECK(fd == again && is_readable(fd, 0));
    OK(ringway_connection_arm(ends.b, RINGWAY_INTEREST_READABLE, &ready));
    CHECK(ready == 0 && !is_readable(fd, 0));
    for (int round = 0; round < 3; round++) {
        send_text(ends.a, "wake up");
        wait_readable(fd);
        expect_text(ends.b, "wake up");
        GIVES(ringway_connection_recv_ref(ends.b, RINGWAY_NO_WAIT, &payload, NULL), RINGWAY_WOULD_BLOCK);
        CHECK(!is_readable(fd, 0));
    }
    OK(ringway_connection_finish(ends.a));
    wait_readable(fd);
    OK(ringway_connection_arm(ends.b, RINGWAY_INTEREST_READABLE | RINGWAY_INTEREST_WRITABLE, &ready));
    CHECK(ready == (RINGWAY_INTEREST_READABLE | RINGWAY_INTEREST_WRITABLE));
    free_pair(ends);
}

TEST(a_refused_send_arms_the_descriptor_of_its_half) {
    pair ends = new_pair(NULL);
    ringway_connection *receiver;
    ringway_bytes payload;
    int fd, receiver_fd;
    OK(ringway_connection_split(ends.a, &receiver));
    OK(ringway_connection_descriptor(ends.a, &fd));
    OK(ringway_connection_descriptor(receiver, &receiver_fd));
    CHECK(fd != receiver_fd);
    for (size_t left = fill(ends.a); left > 0; left--) {
        OK(ringway_connection_recv_ref(ends.b, LONG, &payload, NULL));
    }
    wait_readable(fd);
    OK(ringway_connection_send(ends.a, "room", 4, RINGWAY_NO_WAIT));
    expect_text(ends.b, "room");
    ringway_connection_free(receiver);
    free_pair(ends);
}

TEST(one_thread_connects_and_accepts_by_descriptors) {
    struct pollfd watched[] = {{.events = POLLIN}, {.events = POLLIN}};
    ringway_listener *listener;
    ringway_connecting *connecting;
    ringway_interest ready;
    pair ends = {NULL, NULL};
    OK(ringway_listener_bind(address, NULL, &listener));
    OK(ringway_listener_descriptor(listener, &watched[0].fd));
    OK(ringway_listener_arm(listener, RINGWAY_INTEREST_READABLE, &ready));
    CHECK(ready == 0 && !is_readable(watched[0].fd, 0));
    OK(ringway_connecting_start(ringway_listener_local_addr(listener), NULL, &connecting));
    OK(ringway_connecting_descriptor(connecting, &watched[1].fd));
    OK(ringway_connecting_arm(connecting, RINGWAY_INTEREST_READABLE, &ready));
    CHECK(ready == 0);
    while (!ends.a) {
        CHECK(poll(watched, COUNT(watched), LONG / RINGWAY_MILLISECOND) > 0);
        if (watched[0].revents && !ends.b) {
            ringway_result result = ringway_listener_accept(listener, RINGWAY_NO_WAIT, &ends.b);
            CHECK(result == RINGWAY_OK || result == RINGWAY_WOULD_BLOCK);
        }
        if (watched[1].revents) {
            ringway_result result = ringway_connecting_try_wait(connecting, &ends.a);
            CHECK(result == RINGWAY_OK || result == RINGWAY_WOULD_BLOCK);
        }
    }
    send_text(ends.a, "connected");
    expect_text(ends.b, "connected");
    ringway_connecting_free(connecting);
    ringway_listener_free(listener);
    free_pair(ends);
}

TEST(a_release_loses_no_wake_up) {
    for (int arms = 0; arms < 2; arms++) {
        pair ends = new_pair(NULL);
        ringway_bytes payload;
        int fd;
        OK(ringway_connection_descriptor(ends.b, &fd));
        send_text(ends.a, "first");
        expect_text(ends.b, "first");
        if (arms) {
            OK(ringway_connection_arm(ends.b, RINGWAY_INTEREST_READABLE, NULL));
        } else {
            GIVES(ringway_connection_recv_ref(ends.b, RINGWAY_NO_WAIT, &payload, NULL),
                  RINGWAY_WOULD_BLOCK);
        }
        send_text(ends.a, "second");
        wait_readable(fd);
        OK(ringway_connection_release(ends.b));
        CHECK(is_readable(fd, 0));
        expect_text(ends.b, "second");
        free_pair(ends);
    }
}
