/* Sending and receiving, timeouts, and the ends of a connection. */
#include "tests.h"

TEST(every_kind_of_timeout_delivers_a_message) {
    static const ringway_duration timeouts[] = {RINGWAY_NO_WAIT, LONG, INT64_MAX, RINGWAY_FOREVER};
    pair ends = new_pair(NULL);
    for (size_t i = 0; i < COUNT(timeouts); i++) {
        ringway_bytes parts[] = {{"one ", 4}, {NULL, 0}, {"message", 7}}, payload;
        ringway_message *message;
        char buffer[16];
        size_t len;
        OK(ringway_connection_send(ends.a, "plain", 5, timeouts[i]));
        OK(ringway_connection_peek(ends.b, LONG, &len, NULL));
        OK(ringway_connection_recv_ref(ends.b, timeouts[i], &payload, NULL));
        CHECK(len == 5 && equals(payload, "plain"));

        OK(ringway_connection_send_vectored(ends.a, parts, COUNT(parts), timeouts[i]));
        OK(ringway_connection_peek(ends.b, RINGWAY_FOREVER, &len, NULL));
        OK(ringway_connection_recv(ends.b, timeouts[i], &message));
        CHECK(equals(ringway_message_payload(message), "one message"));
        CHECK(ringway_message_header(message).len == 0);
        ringway_message_free(message);

        OK(ringway_connection_send_urgent(ends.a, "urgent", 6, timeouts[i]));
        OK(ringway_connection_wait_urgent(ends.b, LONG));
        GIVES(ringway_connection_recv_into(ends.b, buffer, 5, timeouts[i], &len), RINGWAY_TOO_LARGE);
        OK(ringway_connection_recv_into(ends.b, buffer, sizeof buffer, timeouts[i], &len));
        CHECK(len == 6 && memcmp(buffer, "urgent", 6) == 0);
    }
    CHECK(stat_of(ends.a, RINGWAY_STAT_MESSAGES_SENT) == 12);
    CHECK(stat_of(ends.b, RINGWAY_STAT_BYTES_RECEIVED) == 4 * (5 + 11 + 6));
    free_pair(ends);
}

static void check_receives(ringway_connection *from, ringway_duration timeout, ringway_result result) {
    ringway_message *message;
    ringway_bytes payload;
    char buffer[1];
    size_t len;
    GIVES(ringway_connection_recv(from, timeout, &message), result);
    GIVES(ringway_connection_recv_ref(from, timeout, &payload, NULL), result);
    GIVES(ringway_connection_recv_into(from, buffer, sizeof buffer, timeout, &len), result);
    GIVES(ringway_connection_peek(from, timeout, &len, NULL), result);
    CHECK(message == NULL && payload.data != NULL && payload.len == 0 && len == 0);
}

TEST(a_receive_tells_no_message_from_the_end) {
    pair ends = new_pair(NULL);
    check_receives(ends.b, RINGWAY_NO_WAIT, RINGWAY_WOULD_BLOCK);
    check_receives(ends.b, SHORT, RINGWAY_TIMED_OUT);
    send_text(ends.a, "last");
    GIVES(ringway_connection_wait_urgent(ends.b, RINGWAY_NO_WAIT), RINGWAY_WOULD_BLOCK);
    GIVES(ringway_connection_wait_urgent(ends.b, SHORT), RINGWAY_TIMED_OUT);
    OK(ringway_connection_flush(ends.a));
    OK(ringway_connection_finish(ends.a));
    GIVES(ringway_connection_send(ends.a, "x", 1, LONG), RINGWAY_CLOSED);
    expect_text(ends.b, "last");
    check_receives(ends.b, RINGWAY_FOREVER, RINGWAY_FINISHED);
    check_receives(ends.b, LONG, RINGWAY_FINISHED);
    check_receives(ends.b, RINGWAY_NO_WAIT, RINGWAY_FINISHED);
    send_text(ends.b, "the other way");
    expect_text(ends.a, "the other way");
    free_pair(ends);
}

TEST(a_send_that_times_out_sends_nothing) {
    static const char filler[FILLER];
    pair ends = new_pair(NULL);
    size_t sent = fill(ends.a), received = 0;
    ringway_result result;
    ringway_bytes payload;
    /* On TCP the kernel goes on making room for a while. */
    while (!(result = ringway_connection_send(ends.a, filler, FILLER, SHORT))) {
        sent++;
    }
    GIVES(result, RINGWAY_TIMED_OUT);
    OK(ringway_connection_finish(ends.a));
    while (!(result = ringway_connection_recv_ref(ends.b, LONG, &payload, NULL))) {
        received++;
    }
    CHECK(result == RINGWAY_FINISHED && received == sent);
    free_pair(ends);
}

TEST(a_batch_says_how_many_it_has_sent) {
    ringway_config *config = new_config();
    OK(ringway_config_max_message_size(config, 5));
    pair ends = new_pair(config);
    ringway_bytes messages[] = {{"one", 3}, {"two", 3}, {"too long", 8}, {"four", 4}};
    size_t sent;
    GIVES(ringway_connection_send_batch(ends.a, messages, 4, LONG, &sent), RINGWAY_TOO_LARGE);
    CHECK(sent == 2);
    expect_text(ends.b, "one");
    expect_text(ends.b, "two");
    OK(ringway_connection_send_batch(ends.a, &messages[3], 1, RINGWAY_NO_WAIT, &sent));
    CHECK(sent == 1);
    expect_text(ends.b, "four");
    free_pair(ends);
    ringway_config_free(config);
}

TEST(a_reserved_message_is_sent_with_no_copy) {
    static const size_t sizes[] = {100, LARGE};
    pair ends = new_pair(NULL);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        ringway_bytes payload;
        void *room;
        OK(ringway_connection_reserve(ends.a, sizes[i], LONG, &room));
        OK(ringway_connection_cancel(ends.a));
        FAILS(ringway_connection_commit(ends.a, 0), RINGWAY_INVALID_INPUT, "no message is reserved");

        OK(ringway_connection_reserve(ends.a, sizes[i], RINGWAY_FOREVER, &room));
        fill_pattern(room, i, sizes[i]);
        FAILS(ringway_connection_send(ends.a, "x", 1, LONG), RINGWAY_INVALID_INPUT, "commit or cancel");
        GIVES(ringway_connection_reserve(ends.a, 1, LONG, &room), RINGWAY_INVALID_INPUT);
        FAILS(ringway_connection_commit(ends.a, sizes[i] + 1), RINGWAY_INVALID_INPUT, "cannot commit");
        OK(ringway_connection_commit(ends.a, sizes[i] - 1));
        OK(ringway_connection_recv_ref(ends.b, LONG, &payload, NULL));
        CHECK(payload.len == sizes[i] - 1 && is_pattern(payload.data, i, payload.len));
    }
    CHECK(stat_of(ends.a, RINGWAY_STAT_COPIES) == 0);
    free_pair(ends);
}

TEST(ending_a_connection_cancels_a_reserved_message) {
    pair ends = new_pair(NULL), freed = new_pair(NULL);
    void *room;
    OK(ringway_connection_reserve(ends.a, LARGE, LONG, &room));
    OK(ringway_connection_close(&ends.a, LONG));
    check_receives(ends.b, LONG, RINGWAY_FINISHED);
    OK(ringway_connection_reserve(freed.a, LARGE, LONG, &room));
    ringway_connection_free(freed.a);
    check_receives(freed.b, LONG, RINGWAY_FINISHED);
    ringway_connection_free(freed.b);
    free_pair(ends);
}

TEST(a_borrowed_message_outlasts_sends) {
    static const size_t sizes[] = {64, 20000, LARGE};
    ringway_config *config = new_config();
    for (int untrusted = 0; untrusted < 2; untrusted++) {
        OK(ringway_config_untrusted(config, untrusted));
        pair ends = new_pair(config);
        for (size_t i = 0; i < COUNT(sizes); i++) {
            ringway_bytes borrowed, echo;
            void *room;
            OK(ringway_connection_reserve(ends.a, sizes[i], LONG, &room));
            fill_pattern(room, i, sizes[i]);
            OK(ringway_connection_commit(ends.a, sizes[i]));
            OK(ringway_connection_recv_ref(ends.b, LONG, &borrowed, NULL));
            CHECK((uintptr_t)borrowed.data % 16 == 0);
            for (int copy = 0; copy < 10; copy++) {
                OK(ringway_connection_send(ends.b, borrowed.data, borrowed.len, LONG));
                OK(ringway_connection_recv_ref(ends.a, LONG, &echo, NULL));
                CHECK(echo.len == sizes[i] && is_pattern(echo.data, i, echo.len));
            }
        }
        free_pair(ends);
    }
    ringway_config_free(config);
}

TEST(an_abort_tells_the_peer_why) {
    pair ends = new_pair(NULL);
    ringway_message *message;
    OK(ringway_connection_abort(&ends.a, "out\0of order", 12));
    CHECK(ends.a == NULL);
    FAILS(ringway_connection_recv(ends.b, LONG, &message), RINGWAY_PEER_LOST, "of order");
    ringway_bytes reason = ringway_last_error_abort_reason();
    CHECK(reason.len == 12 && memcmp(reason.data, "out\0of order", 12) == 0);
    GIVES(ringway_connection_send(ends.b, "x", 1, LONG), RINGWAY_PEER_LOST);
    free_pair(ends);
}

TEST(a_close_that_may_not_wait_uses_up_the_connection_and_reports_any_loss) {
    pair ends = new_pair(NULL);
    ringway_bytes payload;
    void *room;
    /* More than the kernel takes of a TCP connection. */
    OK(ringway_connection_reserve(ends.a, 15 * LARGE, LONG, &room));
    OK(ringway_connection_commit(ends.a, 15 * LARGE));
    ringway_result closed = ringway_connection_close(&ends.a, RINGWAY_NO_WAIT);
    CHECK(ends.a == NULL && (closed == RINGWAY_OK || closed == RINGWAY_UNDELIVERED));
    GIVES(ringway_connection_recv_ref(ends.b, LONG, &payload, NULL),
          closed == RINGWAY_OK ? RINGWAY_OK : RINGWAY_PEER_LOST);
    free_pair(ends);
}
