/* Halves on two threads, and interrupters. */
#include "tests.h"

#include <pthread.h>
#include <signal.h>

/* Far more than fits in the rings and the sockets, so neither thread can finish alone. */
enum { MESSAGES = 2000, SIZE = 16000 };

static void *send_all(void *connection) {
    static char message[SIZE];
    for (size_t number = 0; number < MESSAGES; number++) {
        memcpy(message, &number, sizeof number);
        OK(ringway_connection_send(connection, message, SIZE, LONG));
    }
    OK(ringway_connection_finish(connection));
    return NULL;
}

static void *echo_all(void *connection) {
    ringway_bytes payload;
    while (ringway_connection_recv_ref(connection, LONG, &payload, NULL) == RINGWAY_OK) {
        OK(ringway_connection_send(connection, payload.data, payload.len, LONG));
    }
    return NULL;
}

TEST(one_thread_sends_while_another_receives) {
    pair ends = new_pair(NULL);
    ringway_connection *receiver;
    pthread_t sending, echoing;
    OK(ringway_connection_split(ends.a, &receiver));
    CHECK(pthread_create(&sending, NULL, send_all, ends.a) == 0);
    CHECK(pthread_create(&echoing, NULL, echo_all, ends.b) == 0);
    for (size_t number = 0; number < MESSAGES; number++) {
        ringway_bytes payload;
        OK(ringway_connection_recv_ref(receiver, LONG, &payload, NULL));
        CHECK(payload.len == SIZE && memcmp(payload.data, &number, sizeof number) == 0);
    }
    CHECK(pthread_join(sending, NULL) == 0 && pthread_join(echoing, NULL) == 0);
    OK(ringway_connection_close(&receiver, LONG));
    OK(ringway_connection_close(&ends.a, LONG));
    free_pair(ends);
}

TEST(a_half_refuses_the_calls_of_the_other) {
    pair ends = new_pair(NULL);
    ringway_connection *receiver, *again;
    ringway_endpoint *endpoint;
    ringway_message *message;
    OK(ringway_connection_split(ends.a, &receiver));
    FAILS(ringway_connection_recv(ends.a, LONG, &message), RINGWAY_INVALID_INPUT, "sending half");
    FAILS(ringway_connection_send(receiver, "x", 1, LONG), RINGWAY_INVALID_INPUT, "receiving half");
    FAILS(ringway_connection_split(receiver, &again), RINGWAY_INVALID_INPUT, "receiving half");
    FAILS(ringway_endpoint_new(&ends.a, &endpoint), RINGWAY_INVALID_INPUT, "sending half");
    send_text(ends.a, "there");
    expect_text(ends.b, "there");
    send_text(ends.b, "back");
    expect_text(receiver, "back");
    ringway_connection_free(receiver);
    free_pair(ends);
}

static void *interrupt(void *interrupter) {
    OK(ringway_interrupter_interrupt(interrupter));
    return NULL;
}

TEST(another_thread_interrupts_a_receive_and_aborts) {
    pair ends = new_pair(NULL);
    ringway_interrupter *interrupter;
    ringway_message *message;
    pthread_t thread;
    OK(ringway_connection_interrupter(ends.b, &interrupter));
    CHECK(pthread_create(&thread, NULL, interrupt, interrupter) == 0);
    GIVES(ringway_connection_recv(ends.b, RINGWAY_FOREVER, &message), RINGWAY_INTERRUPTED);
    CHECK(pthread_join(thread, NULL) == 0);
    send_text(ends.a, "still working");
    expect_text(ends.b, "still working");

    OK(ringway_interrupter_abort(interrupter, "stop", 4));
    GIVES(ringway_connection_recv(ends.b, LONG, &message), RINGWAY_ABORTED);
    GIVES(ringway_connection_recv(ends.a, LONG, &message), RINGWAY_PEER_LOST);
    CHECK(equals(ringway_last_error_abort_reason(), "stop"));
    free_pair(ends);
    /* It outlives its connection. */
    OK(ringway_interrupter_interrupt(interrupter));
    ringway_interrupter_free(interrupter);
}

static ringway_interrupter *for_handler;

static void on_signal(int signal_number) {
    (void)signal_number;
    ringway_interrupter_interrupt(for_handler);
}

static void *signal_thread(void *thread) {
    CHECK(pthread_kill(*(pthread_t *)thread, SIGUSR1) == 0);
    return NULL;
}

TEST(a_signal_handler_interrupts_the_wait_of_its_own_thread) {
    pthread_t self = pthread_self(), thread;
    ringway_listener *listener;
    ringway_connection *connection;
    OK(ringway_listener_bind(address, NULL, &listener));
    OK(ringway_listener_interrupter(listener, &for_handler));
    OK(ringway_interrupter_make_signal_safe(for_handler));
    signal(SIGUSR1, on_signal);
    for (int round = 0; round < 100; round++) {
        CHECK(pthread_create(&thread, NULL, signal_thread, &self) == 0);
        GIVES(ringway_listener_accept(listener, RINGWAY_FOREVER, &connection), RINGWAY_INTERRUPTED);
        CHECK(pthread_join(thread, NULL) == 0);
    }
    signal(SIGUSR1, SIG_DFL);
    ringway_interrupter_free(for_handler);
    GIVES(ringway_listener_accept(listener, SHORT, &connection), RINGWAY_TIMED_OUT);
    ringway_listener_free(listener);
}
