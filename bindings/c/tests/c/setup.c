/* Settings, listeners, requests and TLS. */
#include "tests.h"

#include <pthread.h>
#include <unistd.h>

TEST(the_settings_reach_the_connection) {
    ringway_config *config = new_config();
    ringway_pool *pool;
    ringway_bytes value;
    OK(ringway_config_ring_size(config, 8192));
    OK(ringway_config_max_message_size(config, 100000));
    OK(ringway_config_max_in_flight(config, 1 << 16));
    OK(ringway_config_pool_limit(config, 1 << 24));
    OK(ringway_config_pool_idle_timeout(config, RINGWAY_FOREVER));
    OK(ringway_config_pool_huge_pages(config, false));
    OK(ringway_config_wait(config, RINGWAY_WAIT_SLEEP));
    OK(ringway_config_spin_time(config, 5 * RINGWAY_MICROSECOND));
    OK(ringway_config_coalesce_sends(config, false));
    OK(ringway_config_linger(config, LONG));
    OK(ringway_config_user_data(config, "guest", 5));
    OK(ringway_config_offer_feature(config, "zip", "lz4", 3));
    OK(ringway_config_secret(config, "sixteen or more bytes", 21));
    OK(ringway_config_source(config, "127.0.0.1"));
    OK(ringway_config_traffic_class(config, 32));
    OK(ringway_config_rdma_mode(config, RINGWAY_RDMA_MODE_SEND_RECEIVE));
    OK(ringway_config_relaxed_ordering(config, false));
    OK(ringway_config_device(config, "mlx5_0"));
    OK(ringway_config_require_roce_version(config, RINGWAY_ROCE_V2));
    OK(ringway_config_completion_vector(config, 0));
    pair ends = new_pair(config);
    ringway_config_free(config);

    const ringway_info *client = ringway_connection_info(ends.a);
    const ringway_info *server = ringway_connection_info(ends.b);
    CHECK(ringway_info_backend(client) == (is_shm() ? RINGWAY_BACKEND_SHM : RINGWAY_BACKEND_TCP));
    CHECK(ringway_info_ring_size(client) == 8192 && ringway_info_max_ring_message_size(client) == 2048);
    CHECK(ringway_info_max_message_size(client) == 100000 && ringway_info_max_in_flight(client) == 1 << 16);
    CHECK(strcmp(ringway_info_peer_addr(client), ringway_info_local_addr(server)) == 0);
    CHECK(equals(ringway_info_peer_data(server), "guest"));
    CHECK(!ringway_info_rdma_device(client) && !ringway_info_passed_over(client, 0));
    OK(ringway_info_peer_feature(client, "zip", &value));
    CHECK(equals(value, "lz4"));
    GIVES(ringway_info_peer_feature(client, "other", &value), RINGWAY_UNAVAILABLE);
    OK(ringway_connection_pool(ends.a, &pool));
    CHECK(ringway_pool_limit(pool) == 1 << 24);
    ringway_pool_free(pool);
    free_pair(ends);
}

/* The setting is taken, and binding then fails with `text`. */
#define IS_REFUSED(setter, value, text)                                                        \
    do {                                                                                       \
        ringway_config *config = new_config();                                                 \
        ringway_listener *listener;                                                            \
        OK(setter(config, value));                                                             \
        FAILS(ringway_listener_bind("tcp://127.0.0.1:0", config, &listener),                   \
              RINGWAY_INVALID_INPUT, text);                                                    \
        ringway_config_free(config);                                                           \
    } while (0)

TEST(a_bad_setting_is_named_when_it_is_used) {
    IS_REFUSED(ringway_config_ring_size, 5000, "ring_size is 5000");
    IS_REFUSED(ringway_config_receive_buffer_size, 3, "receive_buffer_size is 3");
    IS_REFUSED(ringway_config_backlog, 0, "backlog is 0");
    IS_REFUSED(ringway_config_liveness, RINGWAY_SECOND, "liveness is 1s");
    IS_REFUSED(ringway_config_connect_timeout, 0, "connect_timeout");
    IS_REFUSED(ringway_config_pool_idle_timeout, 0, "pool_idle_timeout");
    IS_REFUSED(ringway_config_socket_file_mode, 01000, "socket_file_mode");
    IS_REFUSED(ringway_config_min_backend, RINGWAY_BACKEND_RDMA, "min_backend");
}

/* A listener, and a client that is connecting to it. */
typedef struct {
    ringway_listener *listener;
    ringway_connecting *connecting;
    ringway_connection *client;
    /* The client's outcome. */
    ringway_result result;
} attempt;

static void step(attempt *setup) {
    if (setup->result == RINGWAY_WOULD_BLOCK) {
        setup->result = ringway_connecting_try_wait(setup->connecting, &setup->client);
    }
    usleep(100);
}

static attempt start(const char *at, const ringway_config *server, const ringway_config *client) {
    attempt setup = {.result = RINGWAY_WOULD_BLOCK};
    OK(ringway_listener_bind(at, server, &setup.listener));
    OK(ringway_connecting_start(ringway_listener_local_addr(setup.listener), client, &setup.connecting));
    return setup;
}

static ringway_request *next_request(attempt *setup) {
    ringway_request *request;
    while (ringway_listener_request(setup->listener, RINGWAY_NO_WAIT, &request) != RINGWAY_OK) {
        step(setup);
        GIVES(setup->result, RINGWAY_WOULD_BLOCK);
    }
    return request;
}

static ringway_result finish(attempt *setup) {
    while (setup->result == RINGWAY_WOULD_BLOCK) {
        step(setup);
    }
    ringway_connecting_free(setup->connecting);
    ringway_listener_free(setup->listener);
    return setup->result;
}

TEST(a_request_is_seen_and_answered) {
    ringway_config *config = new_config();
    pair ends;
    uint32_t uid, pid;
    OK(ringway_config_user_data(config, "guest", 5));
    attempt setup = start(address, NULL, config);
    ringway_request *request = next_request(&setup);
    ringway_bytes data = ringway_request_user_data(request);
    CHECK(equals(data, "guest") && strncmp(ringway_request_peer_addr(request), address, 6) == 0);
    CHECK(ringway_request_peer_certificate(request, 0).len == 0);
    if (is_shm()) {
        OK(ringway_request_peer_credentials(request, &uid, NULL, &pid));
        CHECK(uid == geteuid() && pid == (uint32_t)getpid());
    } else {
        GIVES(ringway_request_peer_credentials(request, &uid, NULL, &pid), RINGWAY_UNAVAILABLE);
        CHECK(uid == UINT32_MAX && pid == 0);
    }
    OK(ringway_config_ring_size(config, 4096));
    /* The reply is the request's own bytes. */
    OK(ringway_request_accept(&request, config, data.data, data.len, &ends.b));
    OK(finish(&setup));
    ends.a = setup.client;
    const ringway_info *info = ringway_connection_info(ends.a);
    CHECK(request == NULL && equals(ringway_info_peer_data(info), "guest"));
    CHECK(ringway_info_ring_size(info) == 4096);
    GIVES(ringway_info_peer_credentials(info, NULL, NULL, NULL), is_shm() ? RINGWAY_OK : RINGWAY_UNAVAILABLE);
    free_pair(ends);
    ringway_config_free(config);
}

TEST(a_rejected_client_learns_the_reason) {
    attempt setup = start(address, NULL, NULL);
    ringway_request *request = next_request(&setup);
    OK(ringway_request_reject(&request, "members only", 12));
    GIVES(finish(&setup), RINGWAY_REJECTED);
    CHECK(request == NULL && equals(ringway_last_error_rejection(), "members only"));

    setup = start(address, NULL, NULL);
    ringway_request_free(next_request(&setup));
    GIVES(finish(&setup), RINGWAY_REFUSED);
}

TEST(a_secret_and_a_required_feature_keep_others_out) {
    ringway_config *secret = new_config(), *feature = new_config();
    ringway_connection *server;
    OK(ringway_config_secret(secret, "sixteen or more bytes", 21));
    attempt setup = start(address, secret, NULL);
    GIVES(finish(&setup), RINGWAY_PERMISSION_DENIED);

    OK(ringway_config_require_feature(feature, "zip", NULL, 0));
    setup = start(address, feature, NULL);
    ringway_request *request = next_request(&setup);
    FAILS(ringway_request_accept(&request, NULL, NULL, 0, &server), RINGWAY_INCOMPATIBLE, "zip");
    GIVES(finish(&setup), RINGWAY_INCOMPATIBLE);
    ringway_config_free(secret);
    ringway_config_free(feature);
}

TEST(accepting_and_connecting_time_out) {
    ringway_config *config = new_config();
    ringway_listener *listener;
    ringway_connection *connection;
    ringway_request *request;
    FAILS(ringway_listener_bind("nowhere", NULL, &listener), RINGWAY_INVALID_INPUT, "nowhere");
    OK(ringway_listener_bind(address, NULL, &listener));
    GIVES(ringway_listener_accept(listener, RINGWAY_NO_WAIT, &connection), RINGWAY_WOULD_BLOCK);
    GIVES(ringway_listener_accept(listener, SHORT, &connection), RINGWAY_TIMED_OUT);
    GIVES(ringway_listener_request(listener, SHORT, &request), RINGWAY_TIMED_OUT);
    OK(ringway_config_connect_timeout(config, SHORT));
    GIVES(ringway_connection_connect(ringway_listener_local_addr(listener), config, &connection),
          RINGWAY_TIMED_OUT);
    ringway_listener_free(listener);
    ringway_config_free(config);
}

static char names[2][64];

static void *meet(void *connection) {
    OK(ringway_connection_rendezvous(names[1], names[0], NULL, connection));
    return NULL;
}

TEST(two_peers_meet) {
    pthread_t thread;
    pair ends;
    for (int i = 0; i < 2; i++) {
        snprintf(names[i], sizeof names[i], "shm://c-test-%d-%d", (int)getpid(), i);
    }
    CHECK(pthread_create(&thread, NULL, meet, &ends.b) == 0);
    OK(ringway_connection_rendezvous(names[0], names[1], NULL, &ends.a));
    CHECK(pthread_join(thread, NULL) == 0);
    send_text(ends.a, "hello");
    expect_text(ends.b, "hello");
    free_pair(ends);
}

/* scripts/checks/c makes the PEM files in the current folder. The certificate is for node.test. */
TEST(tls_takes_pem_files) {
    ringway_config *server = new_config(), *client = new_config();
    pair ends;
    FAILS(ringway_config_tls_client(client, NULL, NULL, "absent.pem"), RINGWAY_INVALID_INPUT, "absent.pem");
    FAILS(ringway_config_tls_client(client, NULL, NULL, NULL), RINGWAY_INVALID_INPUT, "authority");
    FAILS(ringway_config_tls_server(server, NULL, NULL, NULL), RINGWAY_INVALID_INPUT, "certificate");
    FAILS(ringway_config_tls_server(server, "node.pem", NULL, NULL), RINGWAY_INVALID_INPUT, "key_path");
    FAILS(ringway_config_tls_server(server, "node.pem", "ca.key", NULL), RINGWAY_INVALID_INPUT,
          "the certificate in node.pem with the key in ca.key");
    OK(ringway_config_tls_server(server, "node.pem", "node.key", "ca.pem"));
    OK(ringway_config_tls_client(client, NULL, NULL, "ca.pem"));
    OK(ringway_config_tls_server_name(client, "node.test"));
    attempt setup = start("tls://127.0.0.1:0", server, client);
    GIVES(finish(&setup), RINGWAY_PERMISSION_DENIED);

    OK(ringway_config_tls_client(client, "node.pem", "node.key", "ca.pem"));
    setup = start("tls://127.0.0.1:0", server, client);
    ringway_request *request = next_request(&setup);
    size_t certificate_len = ringway_request_peer_certificate(request, 0).len;
    OK(ringway_request_accept(&request, NULL, NULL, 0, &ends.b));
    OK(finish(&setup));
    ends.a = setup.client;
    const ringway_info *info = ringway_connection_info(ends.a);
    CHECK(certificate_len > 0 && ringway_info_peer_certificate(info, 0).len == certificate_len);
    CHECK(ringway_info_peer_certificate(info, 1).len == 0);
    send_text(ends.a, "private");
    expect_text(ends.b, "private");
    free_pair(ends);
    ringway_config_free(server);
    ringway_config_free(client);
}
