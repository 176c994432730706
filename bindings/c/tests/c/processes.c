/* Exits and SIGPIPE. */
#include "tests.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

/* More than the kernel takes of a TCP connection, so that the rest needs the sender alive. */
enum { UNDELIVERED = 15 * LARGE };

static ringway_connection *of_child;

static void free_of_child(void) {
    ringway_connection_free(of_child);
    /* The thread-local variables that have destructors are gone by now. */
    CHECK(strstr(ringway_last_error_text(), "no message is reserved"));
    FAILS(ringway_connection_flush(NULL), RINGWAY_INVALID_INPUT, "is NULL");
}

int run_sender(const char *ending, const char *to) {
    void *room;
    if (strcmp(ending, "free at exit") == 0) {
        /* Like the destructor of a global in C++, it runs after any handler of Ringway's. */
        CHECK(atexit(free_of_child) == 0);
    }
    /* An earlier connection, whose end makes Ringway install its exit handler. */
    address = "shm://";
    free_pair(new_pair(NULL));
    OK(ringway_connection_connect(to, NULL, &of_child));
    /* So that the thread has a last error when it exits. */
    GIVES(ringway_connection_cancel(of_child), RINGWAY_INVALID_INPUT);
    OK(ringway_connection_reserve(of_child, UNDELIVERED, LONG, &room));
    fill_pattern(room, 6, UNDELIVERED);
    OK(ringway_connection_commit(of_child, UNDELIVERED));
    if (strcmp(ending, "free") == 0) {
        ringway_connection_free(of_child);
    } else if (strcmp(ending, "die") == 0) {
        raise(SIGKILL);
    }
    return 0;
}

/* Runs run_sender in a new program, and returns our end of its connection. */
static ringway_connection *start_sender(const char *ending, pid_t *child) {
    ringway_listener *listener;
    ringway_connection *connection;
    OK(ringway_listener_bind(address, NULL, &listener));
    const char *to = ringway_listener_local_addr(listener);
    *child = fork();
    CHECK(*child >= 0);
    if (*child == 0) {
        execl("/proc/self/exe", "tests", "--sender", ending, to, (char *)NULL);
        abort();
    }
    OK(ringway_listener_accept(listener, LONG, &connection));
    ringway_listener_free(listener);
    return connection;
}

static void check_delivers(const char *ending) {
    ringway_bytes payload;
    pid_t child;
    ringway_connection *connection = start_sender(ending, &child);
    OK(ringway_connection_recv_ref(connection, LONG, &payload, NULL));
    CHECK(payload.len == UNDELIVERED && is_pattern(payload.data, 6, UNDELIVERED));
    GIVES(ringway_connection_recv_ref(connection, LONG, &payload, NULL), RINGWAY_FINISHED);
    ringway_connection_free(connection);
    check_exits_well(child);
}

TEST(an_exit_delivers_what_a_freed_connection_has_sent) { check_delivers("free"); }

TEST(an_exit_handler_may_free_a_connection) { check_delivers("free at exit"); }

TEST(sending_to_a_dead_peer_raises_no_sigpipe) {
    ringway_result result;
    pid_t child;
    ringway_connection *connection = start_sender("die", &child);
    CHECK(waitpid(child, NULL, 0) == child);
    while (!(result = ringway_connection_send(connection, "anybody?", 8, LONG))) {
    }
    GIVES(result, RINGWAY_PEER_LOST);
    GIVES(ringway_connection_close(&connection, LONG), RINGWAY_PEER_LOST);
    CHECK(connection == NULL);
}
