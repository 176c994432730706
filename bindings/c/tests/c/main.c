/* Runs every test at each address on the command line, and holds the tests' helpers. */
#include "tests.h"

#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_TESTS = 128, HANG_SECONDS = 120 };

static struct {
    const char *name;
    void (*run)(void);
} tests[MAX_TESTS];
static size_t test_count;

const char *address;

void add_test(const char *name, void (*run)(void)) {
    CHECK(test_count < MAX_TESTS);
    tests[test_count].name = name;
    tests[test_count].run = run;
    test_count++;
}

bool is_shm(void) { return strncmp(address, "shm:", 4) == 0; }

pair new_pair(const ringway_config *config) {
    pair ends;
    OK(ringway_connection_pair(address, config, &ends.a, &ends.b));
    return ends;
}

void free_pair(pair ends) {
    ringway_connection_free(ends.a);
    ringway_connection_free(ends.b);
}

ringway_config *new_config(void) {
    ringway_config *config;
    OK(ringway_config_new(&config));
    return config;
}

void send_text(ringway_connection *connection, const char *text) {
    OK(ringway_connection_send(connection, text, strlen(text), LONG));
}

void expect_text(ringway_connection *connection, const char *text) {
    ringway_bytes payload;
    OK(ringway_connection_recv_ref(connection, LONG, &payload, NULL));
    CHECK(equals(payload, text));
}

size_t fill(ringway_connection *connection) {
    static const char filler[FILLER];
    size_t count = 0;
    ringway_result result;
    while (!(result = ringway_connection_send(connection, filler, FILLER, RINGWAY_NO_WAIT))) {
        count++;
    }
    GIVES(result, RINGWAY_WOULD_BLOCK);
    return count;
}

uint64_t stat_of(const ringway_connection *connection, ringway_connection_counter stat) {
    uint64_t value;
    OK(ringway_connection_stat(connection, stat, &value));
    return value;
}

bool is_readable(int fd, int milliseconds) {
    struct pollfd watched = {.fd = fd, .events = POLLIN};
    return poll(&watched, 1, milliseconds) == 1 && watched.revents == POLLIN;
}

void wait_readable(int fd) { CHECK(is_readable(fd, LONG / RINGWAY_MILLISECOND)); }

void count_release(void *count) { __atomic_fetch_add((int *)count, 1, __ATOMIC_SEQ_CST); }

void wait_released(int *count) {
    while (__atomic_load_n(count, __ATOMIC_SEQ_CST) == 0) {
        usleep(1000);
    }
    CHECK(*count == 1);
}

void check_exits_well(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0);
}

int main(int argc, char **argv) {
    if (argc == 4 && strcmp(argv[1], "--sender") == 0) {
        alarm(HANG_SECONDS);
        return run_sender(argv[2], argv[3]);
    }
    CHECK(argc > 1 && test_count > 0);
    /* As in most C programs, and unlike in Rust's. */
    signal(SIGPIPE, SIG_DFL);
    for (int i = 1; i < argc; i++) {
        address = argv[i];
        for (size_t test = 0; test < test_count; test++) {
            fprintf(stderr, "%s on %s\n", tests[test].name, address);
            alarm(HANG_SECONDS);
            tests[test].run();
        }
    }
    return 0;
}
