/* An echo server for many clients in one epoll loop, which SIGINT or SIGTERM ends.
 *
 *   cc echo_server.c $(pkg-config --cflags --libs ringway) -o echo_server
 *   ./echo_server [ADDRESS]
 */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <ringway.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>

enum { MAX_CLIENTS = 256, MESSAGES_PER_TURN = 64 };
/* An event's key is a client's index, or one of these. */
enum { LISTENER = MAX_CLIENTS, SIGNALS };

typedef struct {
    ringway_connection *connection;
    int fd;
    /* A message for whose echo there was no room. */
    ringway_message *waiting;
} client;

static client clients[MAX_CLIENTS];
static int epoll_fd;

static void require(ringway_result result) {
    if (result != RINGWAY_OK) {
        fprintf(stderr, "echo_server: %s\n", ringway_last_error_text());
        exit(1);
    }
}

static int require_system(int result) {
    if (result < 0) {
        perror("echo_server");
        exit(1);
    }
    return result;
}

static void watch(int fd, uint32_t key) {
    struct epoll_event event = {.events = EPOLLIN, .data.u32 = key};
    require_system(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event));
}

static void remove_client(client *peer) {
    require_system(epoll_ctl(epoll_fd, EPOLL_CTL_DEL, peer->fd, NULL));
    ringway_message_free(peer->waiting);
    ringway_connection_free(peer->connection);
    *peer = (client){0};
}

static void accept_client(const ringway_listener *listener) {
    client peer = {0};
    uint32_t key = 0;
    while (key < MAX_CLIENTS && clients[key].connection) {
        key++;
    }
    ringway_result result = ringway_listener_accept(listener, RINGWAY_NO_WAIT, &peer.connection);
    if (result == RINGWAY_OK) {
        result = ringway_connection_descriptor(peer.connection, &peer.fd);
    }
    if (result != RINGWAY_OK) {
        if (result != RINGWAY_WOULD_BLOCK) {
            fprintf(stderr, "echo_server: %s\n", ringway_last_error_text());
        }
        ringway_connection_free(peer.connection);
    } else if (key == MAX_CLIENTS) {
        ringway_connection_abort(&peer.connection, "too many clients", 16);
    } else {
        clients[key] = peer;
        watch(peer.fd, key);
    }
}

static ringway_result echo_one(client *peer) {
    ringway_result result = RINGWAY_OK;
    if (!peer->waiting) {
        result = ringway_connection_recv(peer->connection, RINGWAY_NO_WAIT, &peer->waiting);
    }
    if (result == RINGWAY_OK) {
        ringway_bytes payload = ringway_message_payload(peer->waiting);
        result = ringway_connection_send(peer->connection, payload.data, payload.len, RINGWAY_NO_WAIT);
    }
    if (result == RINGWAY_OK) {
        ringway_message_free(peer->waiting);
        peer->waiting = NULL;
    }
    return result;
}

/* Gives the client a bounded turn, so that none can starve the others. */
static void serve(client *peer) {
    ringway_result result = RINGWAY_OK;
    for (int count = 0; count < MESSAGES_PER_TURN && result == RINGWAY_OK; count++) {
        result = echo_one(peer);
    }
    if (result == RINGWAY_OK || result == RINGWAY_WOULD_BLOCK) {
        ringway_interest interest = peer->waiting ? RINGWAY_INTEREST_WRITABLE : RINGWAY_INTEREST_READABLE;
        result = ringway_connection_arm(peer->connection, interest, NULL);
    }
    if (result != RINGWAY_OK) {
        if (result != RINGWAY_FINISHED) {
            fprintf(stderr, "echo_server: %s\n", ringway_last_error_text());
        }
        remove_client(peer);
    }
}

static int stop_signals_fd(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    require_system(sigprocmask(SIG_BLOCK, &signals, NULL));
    return require_system(signalfd(-1, &signals, 0));
}

int main(int argc, char **argv) {
    ringway_listener *listener;
    int listener_fd;
    epoll_fd = require_system(epoll_create1(0));
    watch(stop_signals_fd(), SIGNALS);
    require(ringway_listener_bind(argc > 1 ? argv[1] : "shm://", NULL, &listener));
    require(ringway_listener_descriptor(listener, &listener_fd));
    watch(listener_fd, LISTENER);
    puts(ringway_listener_local_addr(listener));
    fflush(stdout);

    for (;;) {
        struct epoll_event event;
        int count = epoll_wait(epoll_fd, &event, 1, -1);
        if (count < 0 && errno == EINTR) {
            continue;
        }
        require_system(count);
        if (event.data.u32 == SIGNALS) {
            break;
        } else if (event.data.u32 == LISTENER) {
            accept_client(listener);
        } else {
            serve(&clients[event.data.u32]);
        }
    }

    for (size_t key = 0; key < MAX_CLIENTS; key++) {
        if (clients[key].connection) {
            remove_client(&clients[key]);
        }
    }
    ringway_listener_free(listener);
    return 0;
}
