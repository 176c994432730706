/*
 * libringway: zero-copy message passing over RDMA, shared memory and TCP.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * ringway_TYPE_CALL is Rust's TYPE::CALL, whose documentation has the details. These rules hold
 * for every call.
 *
 * Results    A call that can fail returns a ringway_result. After any result but RINGWAY_OK,
 *            ringway_last_error_text() has the details.
 * Pointers   A pointer may be NULL only where that is stated, or beside a length of 0. Any other
 *            NULL gives RINGWAY_INVALID_INPUT, or zero, NULL or no bytes from a call that returns
 *            a value. All other pointers must be valid, and outputs must not overlap inputs.
 *            Strings end with a zero byte, and all but paths are UTF-8.
 * Ownership  Free each handle that an output has given you with its _free call, in any order.
 *            _free takes NULL. An output handle is NULL after a failure. A call that may use up a
 *            handle takes its address, and sets it to NULL if it has: what is not NULL afterwards
 *            is still yours. A returned pointer is borrowed, and lasts as long as its handle.
 * Timeouts   They are in nanoseconds. RINGWAY_FOREVER has no limit. RINGWAY_NO_WAIT gives
 *            RINGWAY_WOULD_BLOCK in place of waiting, and a positive one gives RINGWAY_TIMED_OUT.
 *            After either, nothing was sent or consumed, but _send_batch and _close have rules of
 *            their own. A signal does not end a wait: see ringway_interrupter.
 * Threads    Any thread may use any handle. Calls that take a handle as const may overlap with
 *            each other. Any other call must be the only one on that handle. Do not leave a call
 *            by pthread_cancel or longjmp.
 * Forks      A child gets RINGWAY_FORKED from its parent's handles, and may free them. It must
 *            not use the bytes of their messages, buffers and regions, which the parent may reuse.
 */

#ifndef RINGWAY_H
#define RINGWAY_H

/* Generated from the Rust sources of ringway-c. Do not edit. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Units for a ringway_duration, as in 250 * RINGWAY_MILLISECOND. */
#define RINGWAY_MICROSECOND INT64_C(1000)
#define RINGWAY_MILLISECOND INT64_C(1000000)
#define RINGWAY_SECOND INT64_C(1000000000)

#define RINGWAY_VERSION_MAJOR 0
#define RINGWAY_VERSION_MINOR 1
#define RINGWAY_VERSION_PATCH 1

// The most bytes of user data, of a reply and of a rejection.
#define RINGWAY_MAX_USER_DATA 4096

// The most bytes in the header of a shared buffer.
#define RINGWAY_MAX_HEADER 256

// The outcome of a call. The numbers never change, and later releases may add to them.
typedef enum {
    // Success.
    RINGWAY_OK = 0,
    // An address, a setting or an argument is not valid.
    RINGWAY_INVALID_INPUT = 1,
    // This machine, this build or this connection lacks what was asked for.
    RINGWAY_UNAVAILABLE = 2,
    // Someone else holds the address, the buffer or the bytes.
    RINGWAY_IN_USE = 3,
    // This user may not do that, or the peer's secret or certificate is not accepted.
    RINGWAY_PERMISSION_DENIED = 4,
    // The host name does not resolve, or no path leads to the peer.
    RINGWAY_UNREACHABLE = 5,
    // Nobody listens at the address, or the listener could not take the connection.
    RINGWAY_REFUSED = 6,
    // The listener's application declined. See `ringway_last_error_rejection`.
    RINGWAY_REJECTED = 7,
    // The peer is not Ringway, speaks another version, or lacks a required feature.
    RINGWAY_INCOMPATIBLE = 8,
    // A call with `RINGWAY_NO_WAIT` would have had to wait.
    RINGWAY_WOULD_BLOCK = 9,
    // The time ran out.
    RINGWAY_TIMED_OUT = 10,
    // The data is over its limit, or too long for the buffer. The connection goes on working.
    RINGWAY_TOO_LARGE = 11,
    // The pool is at its limit.
    RINGWAY_POOL_EXHAUSTED = 12,
    // The buffer is not from this connection's pool.
    RINGWAY_FOREIGN_BUFFER = 13,
    // The locked-memory limit (`ulimit -l`) is reached.
    RINGWAY_LOCKED_MEMORY = 14,
    // The process or the device is out of file descriptors, memory or queues.
    RINGWAY_RESOURCE_LIMIT = 15,
    // No more can be sent: the peer has closed, or this end has finished.
    RINGWAY_CLOSED = 16,
    // The peer crashed or aborted, or the link is dead. See `ringway_last_error_abort_reason`.
    RINGWAY_PEER_LOST = 17,
    // This end aborted the connection.
    RINGWAY_ABORTED = 18,
    // The peer broke the protocol.
    RINGWAY_PROTOCOL = 19,
    // The RDMA device was removed.
    RINGWAY_DEVICE_REMOVED = 20,
    // The connection was closed before the peer had all that was sent.
    RINGWAY_UNDELIVERED = 21,
    // The handle was made before a `fork`, and belongs to the parent.
    RINGWAY_FORKED = 22,
    // Any other failure of the system.
    RINGWAY_OTHER = 23,
    // A `ringway_interrupter` ended the wait. The connection goes on working.
    RINGWAY_INTERRUPTED = 24,
    // The peer has finished in order, and everything has been received. This is no error.
    RINGWAY_FINISHED = 100,
    // A bug in Ringway. Free the handles that the call was given, and make no other use of them.
    RINGWAY_PANIC = 101,
} ringway_result;

// A writable buffer of a pool.
typedef struct ringway_buf ringway_buf;

// Settings for a connection, or for all that a listener accepts. Their ranges are checked when they
// are used. A call copies what it needs, so they may be changed or freed afterwards.
typedef struct ringway_config ringway_config;

// A connect for an event loop. It makes progress only inside its own calls.
typedef struct ringway_connecting ringway_connecting;

// A two-way channel for messages, or one half of one. Messages arrive whole, once and in order, or
// the connection ends with an error.
typedef struct ringway_connection ringway_connection;

// One end of one-sided access: it grants memory to its peer, reads and writes what the peer has
// granted, and exchanges notices. An interrupter does not end its waits.
typedef struct ringway_endpoint ringway_endpoint;

// Bytes that the peer may use until they are revoked.
typedef struct ringway_grant ringway_grant;

// Holds some bytes of a region until it is freed.
typedef struct ringway_guard ringway_guard;

// What the two ends agreed on. It is borrowed from a connection or an endpoint, and never changes,
// so any thread may read it while that handle lives.
typedef struct ringway_info ringway_info;

// Lets any thread end a wait of a connection or a listener. It keeps neither open, and does nothing
// once that has gone, or in a forked child.
typedef struct ringway_interrupter ringway_interrupter;

// Some bytes of a region, in the order in which a transfer moves them. It is checked when it is used,
// and may be used many times or freed at once.
typedef struct ringway_layout ringway_layout;

// Takes connections at one address. Handshakes run in the background.
typedef struct ringway_listener ringway_listener;

// A received message or notice, to keep for any time.
typedef struct ringway_message ringway_message;

// Memory for large messages. It lasts as long as any handle, buffer or connection uses it.
typedef struct ringway_pool ringway_pool;

// Memory for one-sided access. Guards, transfers and grants hold the bytes that they use, and a call
// that meets a hold in its way gives `RINGWAY_IN_USE`.
typedef struct ringway_region ringway_region;

// Bytes that the peer has granted.
typedef struct ringway_remote ringway_remote;

// A client that waits for its answer. No call on it waits.
typedef struct ringway_request ringway_request;

// A read-only view of a buffer, which can be sent many times and to many peers.
typedef struct ringway_shared_buf ringway_shared_buf;

// A read or a write that has started. It holds its local bytes until it has completed.
typedef struct ringway_transfer ringway_transfer;

// Borrowed bytes. This struct never grows. In those that Ringway gives, `data` is never NULL.
typedef struct {
    // The first byte.
    const void *data;
    // The number of bytes.
    size_t len;
} ringway_bytes;

// A time in nanoseconds. No negative one is valid but `RINGWAY_FOREVER`.
typedef int64_t ringway_duration;

// How a call waits: one of `RINGWAY_WAIT_...`.
typedef uint32_t ringway_wait;

// What carries the messages: one of `RINGWAY_BACKEND_...`.
typedef uint32_t ringway_backend;

// How small messages move on RDMA: one of `RINGWAY_RDMA_MODE_...`.
typedef uint32_t ringway_rdma_mode;

// A version of RoCE: one of `RINGWAY_ROCE_...`.
typedef uint32_t ringway_roce_version;

// Called once, on any thread, when nothing can touch registered memory any more. It must not
// wait, throw, or call Ringway.
typedef void (*ringway_release_fn)(void *context);

// A counter of a connection: one of `RINGWAY_STAT_...`.
typedef uint32_t ringway_connection_counter;

// A counter of a pool: one of `RINGWAY_POOL_STAT_...`.
typedef uint32_t ringway_pool_counter;

// What to wait for: any of `RINGWAY_INTEREST_...`, joined with `|`.
typedef uint32_t ringway_interest;

// A run of bytes in a region. This struct never grows.
typedef struct {
    // The first byte, counted from the start of the region.
    size_t offset;
    // The number of bytes.
    size_t len;
} ringway_range;

// What a grant lets the peer do: one of `RINGWAY_ACCESS_...`.
typedef uint32_t ringway_access;

// The timeout of a call that waits without limit.
#define RINGWAY_FOREVER -1

// The timeout of a call that never waits, like Rust's `try_` calls.
#define RINGWAY_NO_WAIT 0

// Spin for as long as that has recently paid off, and then sleep. This is the default.
#define RINGWAY_WAIT_ADAPTIVE 1

// Never sleep.
#define RINGWAY_WAIT_SPIN 2

// Sleep at once.
#define RINGWAY_WAIT_SLEEP 3

// Shared memory.
#define RINGWAY_BACKEND_SHM 1

// RDMA.
#define RINGWAY_BACKEND_RDMA 2

// TCP, with or without TLS.
#define RINGWAY_BACKEND_TCP 3

// They are written into the peer's ring. This is the default.
#define RINGWAY_RDMA_MODE_WRITE_RING 1

// They arrive in posted receive buffers, and no memory is open to remote writes.
#define RINGWAY_RDMA_MODE_SEND_RECEIVE 2

// Directly over Ethernet.
#define RINGWAY_ROCE_V1 1

// Over UDP.
#define RINGWAY_ROCE_V2 2

// Messages sent.
#define RINGWAY_STAT_MESSAGES_SENT 1

// Payload bytes sent.
#define RINGWAY_STAT_BYTES_SENT 2

// Messages received.
#define RINGWAY_STAT_MESSAGES_RECEIVED 3

// Payload bytes received.
#define RINGWAY_STAT_BYTES_RECEIVED 4

// Times that the library copied a payload.
#define RINGWAY_STAT_COPIES 5

// Times that this end notified the peer.
#define RINGWAY_STAT_DOORBELLS 6

// RDMA send-queue completions polled.
#define RINGWAY_STAT_SEND_COMPLETIONS 7

// Sends that found no room at first.
#define RINGWAY_STAT_STALLS 8

// Times that a call went to sleep.
#define RINGWAY_STAT_SLEEPS 9

// Bytes that were sent and that the peer has not released.
#define RINGWAY_STAT_BACKLOG_BYTES 10

// Pool buffers that were sent and that the peer has not released.
#define RINGWAY_STAT_BUFFERS_IN_FLIGHT 11

// Memory of this end's rings and receive buffers.
#define RINGWAY_STAT_RING_BYTES 12

// Memory taken from the system.
#define RINGWAY_POOL_STAT_RESERVED_BYTES 101

// Memory in buffers that are held or in flight.
#define RINGWAY_POOL_STAT_USED_BYTES 102

// Times that the pool took a chunk from the system.
#define RINGWAY_POOL_STAT_GROWTHS 103

// Times that the pool registered memory with an RDMA device.
#define RINGWAY_POOL_STAT_REGISTRATIONS 104

// A message or a notice can be received, a request accepted, or a connect finished.
#define RINGWAY_INTEREST_READABLE 1

// The send that last gave `RINGWAY_WOULD_BLOCK` would now succeed.
#define RINGWAY_INTEREST_WRITABLE 2

// An urgent message waits, or the sender has no room left.
#define RINGWAY_INTEREST_URGENT 4

// A pool buffer has come back. On an endpoint: a transfer or a revocation has completed, or a grant
// has arrived.
#define RINGWAY_INTEREST_COMPLETED 8

// It may read.
#define RINGWAY_ACCESS_READ 1

// It may read and write.
#define RINGWAY_ACCESS_READ_WRITE 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The version of the library that is running, such as "0.1.0".
const char *ringway_version(void);

// A few words for a `ringway_result`, which are never NULL and last for ever.
const char *ringway_result_text(uint32_t result);

// What went wrong in the last call of this thread that failed, with the peer, the limit and the
// remedy. It is never NULL. Like the other details, it lasts until this thread's next failure or
// its end. Exit handlers and destructors can read it too.
const char *ringway_last_error_text(void);

// After `RINGWAY_REJECTED`, the reason that the listener gave. Otherwise no bytes.
ringway_bytes ringway_last_error_rejection(void);

// After `RINGWAY_PEER_LOST`, the reason that the peer aborted with, if one has arrived. Otherwise
// no bytes.
ringway_bytes ringway_last_error_abort_reason(void);

// The `errno` behind the last failure, or 0 if there is none.
int ringway_last_error_errno(void);

// Makes the default settings.
ringway_result ringway_config_new(ringway_config **config);

// Frees the settings.
void ringway_config_free(ringway_config *config);

// The bytes in each direction's ring: a power of two from 4 KiB to 1 GiB, 128 KiB by default.
// Messages of up to a quarter of it travel in the ring, and longer ones in pool buffers.
ringway_result ringway_config_ring_size(ringway_config *config, size_t bytes);

// The longest message in either direction: 1 GiB by default, and under 4 GiB.
ringway_result ringway_config_max_message_size(ringway_config *config, size_t bytes);

// The pool bytes that may be in flight to the peer: a power of two from 4 KiB, 16 MiB by default.
ringway_result ringway_config_max_in_flight(ringway_config *config, size_t bytes);

// Uses `pool` in place of a private one, so that its buffers can go to many peers with no copy.
// Each of those peers can read all of the pool.
ringway_result ringway_config_pool(ringway_config *config, const ringway_pool *pool);

// The limit of each connection's private pool: 4 GiB by default.
ringway_result ringway_config_pool_limit(ringway_config *config, size_t bytes);

// How long a private pool keeps memory that is not used: 10 s by default, or `RINGWAY_FOREVER`.
ringway_result ringway_config_pool_idle_timeout(ringway_config *config, ringway_duration time);

// Whether a private pool takes reserved huge pages. It is off by default.
ringway_result ringway_config_pool_huge_pages(ringway_config *config, bool enabled);

// Whether to copy what the peer could still change before showing it. It is off by default.
ringway_result ringway_config_untrusted(ringway_config *config, bool enabled);

// How calls wait.
ringway_result ringway_config_wait(ringway_config *config, ringway_wait wait);

// The longest that `RINGWAY_WAIT_ADAPTIVE` spins: 100 microseconds by default.
ringway_result ringway_config_spin_time(ringway_config *config, ringway_duration time);

// Whether the sends of a burst may share a TCP write or an RDMA post. It is on by default.
ringway_result ringway_config_coalesce_sends(ringway_config *config, bool enabled);

// How long connecting may take: 10 s by default.
ringway_result ringway_config_connect_timeout(ringway_config *config, ringway_duration time);

// The time within which a dead host or link is noticed: 10 s by default, from 2 s to an hour.
ringway_result ringway_config_liveness(ringway_config *config, ringway_duration time);

// How long a close, or the process's exit, waits for a peer that makes no progress: 10 s by default.
ringway_result ringway_config_linger(ringway_config *config,
                                     ringway_duration time);

// Bytes for the listener to see before it accepts: `RINGWAY_MAX_USER_DATA` at most.
ringway_result ringway_config_user_data(ringway_config *config, const void *data, size_t len);

// Offers a feature of your own protocol. See `ringway_info_peer_feature`.
ringway_result ringway_config_offer_feature(ringway_config *config,
                                            const char *name,
                                            const void *value,
                                            size_t len);

// Offers a feature, and makes no connection with a peer that lacks it.
ringway_result ringway_config_require_feature(ringway_config *config,
                                              const char *name,
                                              const void *value,
                                              size_t len);

// Connects only to peers that have the same secret, of at least 16 random bytes. It encrypts nothing.
ringway_result ringway_config_secret(ringway_config *config,
                                     const void *data,
                                     size_t len);

// The permissions of the socket file of a listener at a `shm:///path` address, such as 0660.
ringway_result ringway_config_socket_file_mode(ringway_config *config, uint32_t mode);

// How many requests a listener keeps waiting, and how many unfinished handshakes.
ringway_result ringway_config_backlog(ringway_config *config, size_t requests);

// TLS for a listener at a `tls://` or `auto://` address, from PEM files that are read now: its
// certificate chain and its key. `authority_path` may be NULL. With one, only clients with a
// certificate from that authority are admitted.
ringway_result ringway_config_tls_server(ringway_config *config,
                                         const char *certificate_path,
                                         const char *key_path,
                                         const char *authority_path);

// TLS for a client, from PEM files that are read now. It trusts the authority. `certificate_path`
// and `key_path` may both be NULL, for a client with no certificate of its own.
ringway_result ringway_config_tls_client(ringway_config *config,
                                         const char *certificate_path,
                                         const char *key_path,
                                         const char *authority_path);

// The name that a client expects in the listener's certificate. The default is the address's host.
ringway_result ringway_config_tls_server_name(ringway_config *config, const char *name);

// The slowest back end to use. From the best down: shared memory, RDMA, and TCP, the default.
ringway_result ringway_config_min_backend(ringway_config *config, ringway_backend backend);

// The local IP address to connect from, on RDMA and TCP, such as "192.0.2.1".
ringway_result ringway_config_source(ringway_config *config, const char *address);

// The traffic-class byte of outgoing packets, on RDMA and TCP.
ringway_result ringway_config_traffic_class(ringway_config *config, uint8_t traffic_class);

// RDMA: how small messages move.
ringway_result ringway_config_rdma_mode(ringway_config *config, ringway_rdma_mode mode);

// RDMA: whether the card may write memory with PCIe relaxed ordering. It is on by default.
ringway_result ringway_config_relaxed_ordering(ringway_config *config, bool enabled);

// RDMA in send/receive mode: the size of each posted receive, a power of two, 4 KiB by default.
ringway_result ringway_config_receive_buffer_size(ringway_config *config, size_t bytes);

// RDMA: the device to use, such as "mlx5_0". By default it follows from the address.
ringway_result ringway_config_device(ringway_config *config, const char *name);

// RDMA: connecting fails with `RINGWAY_UNAVAILABLE` unless it uses this version of RoCE.
ringway_result ringway_config_require_roce_version(ringway_config *config,
                                                   ringway_roce_version version);

// RDMA: the completion vector, and so the interrupt, that wakes the connection.
ringway_result ringway_config_completion_vector(ringway_config *config, uint32_t vector);

// Listens at an address such as "shm://name", "tcp://0.0.0.0:7471", "rdma://192.0.2.1:7471" or
// "auto://0.0.0.0:7471". With port 0 or no name, one is picked. `config` may be NULL.
ringway_result ringway_listener_bind(const char *address,
                                     const ringway_config *config,
                                     ringway_listener **listener);

// Where it listens, with the port or the name that was picked.
const char *ringway_listener_local_addr(const ringway_listener *listener);

// Waits for the next client, and accepts it. `RINGWAY_RESOURCE_LIMIT` and `RINGWAY_LOCKED_MEMORY`
// fail one connection: go on accepting.
ringway_result ringway_listener_accept(const ringway_listener *listener,
                                       ringway_duration timeout,
                                       ringway_connection **connection);

// Waits for the next client, and shows its request before it is answered.
ringway_result ringway_listener_request(const ringway_listener *listener,
                                        ringway_duration timeout,
                                        ringway_request **request);

// Frees the address, and refuses the clients that wait. Accepted connections go on.
void ringway_listener_free(ringway_listener *listener);

// The bytes that the client set with `ringway_config_user_data`.
ringway_bytes ringway_request_user_data(const ringway_request *request);

// The client's address.
const char *ringway_request_peer_addr(const ringway_request *request);

// As `ringway_info_peer_credentials`.
ringway_result ringway_request_peer_credentials(const ringway_request *request,
                                                uint32_t *uid,
                                                uint32_t *gid,
                                                uint32_t *pid);

// As `ringway_info_peer_certificate`.
ringway_bytes ringway_request_peer_certificate(const ringway_request *request, size_t index);

// Accepts the client, which finds `reply` in `ringway_info_peer_data`. `config` may be NULL for the
// listener's settings. It uses up the request, even if the client has gone.
ringway_result ringway_request_accept(ringway_request **request,
                                      const ringway_config *config,
                                      const void *reply,
                                      size_t len,
                                      ringway_connection **connection);

// Rejects the client, which finds `reason` in `ringway_last_error_rejection`. It uses up the request.
ringway_result ringway_request_reject(ringway_request **request,
                                      const void *reason,
                                      size_t len);

// Refuses the client, with no reason.
void ringway_request_free(ringway_request *request);

// Connects to a listener, and waits until it has accepted, for `ringway_config_connect_timeout` at
// most. `config` may be NULL.
ringway_result ringway_connection_connect(const char *address,
                                          const ringway_config *config,
                                          ringway_connection **connection);

// Makes two connected ends, for tests, at an address such as "shm://" or "tcp://127.0.0.1:0".
// `config` may be NULL.
ringway_result ringway_connection_pair(const char *address,
                                       const ringway_config *config,
                                       ringway_connection **client,
                                       ringway_connection **server);

// Connects two peers. Each calls this with its own address and the other's, in any order, and both
// get the same connection. `config` may be NULL.
ringway_result ringway_connection_rendezvous(const char *local,
                                             const char *remote,
                                             const ringway_config *config,
                                             ringway_connection **connection);

// Begins to connect, and never waits. `config` may be NULL.
ringway_result ringway_connecting_start(const char *address,
                                        const ringway_config *config,
                                        ringway_connecting **connecting);

// Goes as far as it can without waiting. Any result but `RINGWAY_WOULD_BLOCK` is the outcome.
ringway_result ringway_connecting_try_wait(ringway_connecting *connecting,
                                           ringway_connection **connection);

// Gives up, unless the connection has been made.
void ringway_connecting_free(ringway_connecting *connecting);

// What the two ends agreed on.
const ringway_info *ringway_connection_info(const ringway_connection *connection);

// Gives a handle to the pool whose buffers this connection sends and receives with no copy.
ringway_result ringway_connection_pool(const ringway_connection *connection, ringway_pool **pool);

// Moves the receiving half to a handle of its own, so that one thread can send while another
// receives. `connection` keeps the sending half. A call of the wrong half gives
// `RINGWAY_INVALID_INPUT`. The connection's descriptor is closed, and each half has its own.
ringway_result ringway_connection_split(ringway_connection *connection,
                                        ringway_connection **receiver);

// Finishes sending, discards input, and waits until the peer can read everything without this end.
// It gives `RINGWAY_UNDELIVERED` after the timeout, or if the peer makes no progress for the linger
// time, and the rest is then lost. That holds for `RINGWAY_NO_WAIT` too: to end without waiting, call
// `ringway_connection_free`. It uses up the connection, even if delivery has failed. A receiving half
// is only freed.
ringway_result ringway_connection_close(ringway_connection **connection,
                                        ringway_duration timeout);

// Ends both directions at once, and uses up the connection. The peer reads a prefix of what was
// sent, and then gets `RINGWAY_PEER_LOST`, with the first 256 bytes of `reason` unless they are lost.
ringway_result ringway_connection_abort(ringway_connection **connection,
                                        const void *reason,
                                        size_t len);

// Ends the connection in order, and never waits. Delivery goes on in the background, and `exit`
// waits for it, up to the linger time. The peer of a connection that is neither freed nor closed
// when the process ends gets `RINGWAY_PEER_LOST`.
void ringway_connection_free(ringway_connection *connection);

// Sends a message with one copy, and waits while the peer has no room. After `RINGWAY_OK` the
// message arrives with no further call. After any other result nothing of it does.
ringway_result ringway_connection_send(ringway_connection *connection,
                                       const void *data,
                                       size_t len,
                                       ringway_duration timeout);

// Like `ringway_connection_send`, and also wakes a receiver that waits for urgent messages alone.
ringway_result ringway_connection_send_urgent(ringway_connection *connection,
                                              const void *data,
                                              size_t len,
                                              ringway_duration timeout);

// Like `ringway_connection_send`, for one message that is made of `count` parts.
ringway_result ringway_connection_send_vectored(ringway_connection *connection,
                                                const ringway_bytes *parts,
                                                size_t count,
                                                ringway_duration timeout);

// Sends `count` messages with one doorbell for all. It stops at the first that fails, and `sent` is
// the number before that one. The timeout is for each message.
ringway_result ringway_connection_send_batch(ringway_connection *connection,
                                             const ringway_bytes *messages,
                                             size_t count,
                                             ringway_duration timeout,
                                             size_t *sent);

// Reserves `len` bytes at `*data`, aligned to 16, to build a message in with no copy. Until it is
// committed or cancelled, the connection takes no other call but `_info`, `_close`, `_abort` and `_free`.
ringway_result ringway_connection_reserve(ringway_connection *connection,
                                          size_t len,
                                          ringway_duration timeout,
                                          void **data);

// Sends the first `len` of the reserved bytes, and never waits. If `len` is more than was reserved,
// it gives `RINGWAY_INVALID_INPUT` and they stay reserved.
ringway_result ringway_connection_commit(ringway_connection *connection, size_t len);

// Gives up the reserved bytes, and sends nothing.
ringway_result ringway_connection_cancel(ringway_connection *connection);

// Sends a buffer of this connection's pool with no copy. It uses up the buffer only if it succeeds.
ringway_result ringway_connection_send_buf(ringway_connection *connection,
                                           ringway_buf **buf,
                                           ringway_duration timeout);

// Sends `payload` with no copy, and beside it a copy of a header of up to `RINGWAY_MAX_HEADER` bytes.
// The same payload can go to every connection that shares its pool, and may be freed at once.
ringway_result ringway_connection_send_shared(ringway_connection *connection,
                                              const void *header,
                                              size_t header_len,
                                              const ringway_shared_buf *payload,
                                              ringway_duration timeout);

// Transmits at once the last messages of a burst, and never waits. They arrive without it too,
// unless `_exit`, `exec` or a signal ends the process within about 100 microseconds.
ringway_result ringway_connection_flush(ringway_connection *connection);

// Ends sending, and never waits: the peer reads all that was sent, and then gets
// `RINGWAY_FINISHED`. Receiving goes on.
ringway_result ringway_connection_finish(ringway_connection *connection);

// Waits for the next message, and borrows it where it landed, with no copy. `header` may be NULL.
// The bytes are aligned to 16, and last until the connection's next call that is neither a
// sending call nor takes it as const. So they can be sent on as they are.
//
// Every receiving call gives `RINGWAY_FINISHED` once the peer has finished and all has been
// received. After `RINGWAY_RESOURCE_LIMIT` the message still waits.
ringway_result ringway_connection_recv_ref(ringway_connection *connection,
                                           ringway_duration timeout,
                                           ringway_bytes *payload,
                                           ringway_bytes *header);

// Gives a borrowed message's memory back to the sender, and never waits. The next receiving call
// does that too, so this matters only before a pause. A pool buffer that is short enough for the ring
// and has no header may otherwise stay borrowed until a receive finds no message waiting.
ringway_result ringway_connection_release(ringway_connection *connection);

// Waits for the next message, and gives it as a handle that outlives the connection. A message from
// the ring is copied, and a large one is not.
ringway_result ringway_connection_recv(ringway_connection *connection,
                                       ringway_duration timeout,
                                       ringway_message **message);

// Waits for the next message, and copies it to `buffer`. If `capacity` is too small it gives
// `RINGWAY_TOO_LARGE` and consumes nothing, and `ringway_connection_peek` tells the length.
ringway_result ringway_connection_recv_into(ringway_connection *connection,
                                            void *buffer,
                                            size_t capacity,
                                            ringway_duration timeout,
                                            size_t *len);

// Waits for the next message's length and header, and consumes nothing. `header` may be NULL. Its
// bytes last as those of `ringway_connection_recv_ref` do.
ringway_result ringway_connection_peek(ringway_connection *connection,
                                       ringway_duration timeout,
                                       size_t *len,
                                       ringway_bytes *header);

// Makes the message that `ringway_connection_peek` showed land in a buffer of this connection's
// pool. `ringway_connection_recv` and `ringway_message_into_buf` give the buffer back. It uses up
// the buffer only if it succeeds.
ringway_result ringway_connection_land_in(ringway_connection *connection, ringway_buf **buf);

// Like `ringway_connection_land_in`, for a message that need not have come yet. Up to 1,024 buffers
// can wait, and each takes the next message.
ringway_result ringway_connection_land_ahead(ringway_connection *connection, ringway_buf **buf);

// Takes back the oldest landing buffer in which nothing has begun to land. `*buf` is NULL if there
// is none.
ringway_result ringway_connection_take_landing(ringway_connection *connection, ringway_buf **buf);

// Sleeps through ordinary messages, until an urgent one waits, the sender has no room left, or the
// connection ends. It consumes nothing.
ringway_result ringway_connection_wait_urgent(ringway_connection *connection,
                                              ringway_duration timeout);

// The message's bytes.
ringway_bytes ringway_message_payload(const ringway_message *message);

// The header that was sent beside a shared buffer. Otherwise no bytes.
ringway_bytes ringway_message_header(const ringway_message *message);

// Gives the pool buffer that the message landed in, to reuse or to send on with no copy, and uses
// up the message. If it is in none, this gives `RINGWAY_UNAVAILABLE` and the message stays.
ringway_result ringway_message_into_buf(ringway_message **message, ringway_buf **buf);

// Frees the message.
void ringway_message_free(ringway_message *message);

// Makes an empty pool that may grow to `limit` bytes, for `ringway_config_pool`.
ringway_result ringway_pool_new(size_t limit, ringway_pool **pool);

// Allocates a buffer of `len` bytes, aligned to 64 and not cleared. At the pool's limit it waits
// for the buffers in flight, and gives `RINGWAY_POOL_EXHAUSTED` if there are none.
ringway_result ringway_pool_alloc(const ringway_pool *pool,
                                  size_t len,
                                  ringway_duration timeout,
                                  ringway_buf **buf);

// Makes a buffer of this pool from memory of your own. Until `release` is called, the memory must
// stay valid, and be used only while you hold the buffer. `release` may be NULL for memory that is
// never freed. It is not called if this call fails.
ringway_result ringway_pool_register(const ringway_pool *pool,
                                     void *data,
                                     size_t len,
                                     ringway_release_fn release,
                                     void *context,
                                     ringway_buf **buf);

// The most memory that the pool takes, in bytes.
size_t ringway_pool_limit(const ringway_pool *pool);

// Returns to the system, at once, the chunks in which no buffer is in use.
ringway_result ringway_pool_trim(const ringway_pool *pool);

// How long the pool keeps memory that is not used: 10 s by default, or `RINGWAY_FOREVER`.
ringway_result ringway_pool_set_idle_timeout(const ringway_pool *pool, ringway_duration time);

// Whether new chunks take reserved huge pages. It is off by default.
ringway_result ringway_pool_set_huge_pages(const ringway_pool *pool, bool enabled);

// Frees this handle.
void ringway_pool_free(ringway_pool *pool);

// The buffer's first byte.
void *ringway_buf_data(ringway_buf *buf);

// The number of bytes that a send takes from it.
size_t ringway_buf_len(const ringway_buf *buf);

// The most bytes that it can hold.
size_t ringway_buf_capacity(const ringway_buf *buf);

// Sets the length, up to the capacity, and writes nothing.
ringway_result ringway_buf_set_len(ringway_buf *buf, size_t len);

// Makes the buffer read-only with no copy, and uses it up.
ringway_result ringway_buf_freeze(ringway_buf **buf, ringway_shared_buf **shared);

// Gives the buffer back to its pool.
void ringway_buf_free(ringway_buf *buf);

// The view's bytes.
ringway_bytes ringway_shared_buf_bytes(const ringway_shared_buf *shared);

// Makes another view, of the `len` bytes at `offset` in this one.
ringway_result ringway_shared_buf_slice(const ringway_shared_buf *shared,
                                        size_t offset,
                                        size_t len,
                                        ringway_shared_buf **slice);

// Waits until every peer has released the buffer, and gives all of it back, writable again. It gives
// `RINGWAY_IN_USE` if you hold another view. It uses up this view only if it succeeds.
ringway_result ringway_shared_buf_reclaim(ringway_shared_buf **shared,
                                          ringway_duration timeout,
                                          ringway_buf **buf);

// Frees this view. The buffer goes back to its pool when no view and no peer has it.
void ringway_shared_buf_free(ringway_shared_buf *shared);

// What carries the messages.
ringway_backend ringway_info_backend(const ringway_info *info);

// This end's address. On shared memory both ends have the listener's.
const char *ringway_info_local_addr(const ringway_info *info);

// The other end's address, which proves no identity.
const char *ringway_info_peer_addr(const ringway_info *info);

// The client's user data, or the listener's reply.
ringway_bytes ringway_info_peer_data(const ringway_info *info);

// The bytes in each direction's ring.
size_t ringway_info_ring_size(const ringway_info *info);

// The longest message that travels in the ring.
size_t ringway_info_max_ring_message_size(const ringway_info *info);

// The longest message.
size_t ringway_info_max_message_size(const ringway_info *info);

// The most bytes of pool buffers that may be in flight at once.
size_t ringway_info_max_in_flight(const ringway_info *info);

// The name of the RDMA device, or NULL on another back end.
const char *ringway_info_rdma_device(const ringway_info *info);

// With `auto://`, a better back end that was not used, and why. They count from 0, best first, and
// after the last this gives NULL.
const char *ringway_info_passed_over(const ringway_info *info, size_t index);

// The peer's value for a feature. It gives `RINGWAY_UNAVAILABLE` unless both ends offered it.
ringway_result ringway_info_peer_feature(const ringway_info *info,
                                         const char *name,
                                         ringway_bytes *value);

// Who the peer is on shared memory, and `RINGWAY_UNAVAILABLE` elsewhere. Any output may be NULL.
// The user and the group are `UINT32_MAX` after a failure, and the process is 0 if it is not known.
ringway_result ringway_info_peer_credentials(const ringway_info *info,
                                             uint32_t *uid,
                                             uint32_t *gid,
                                             uint32_t *pid);

// A certificate of the chain that the peer proved over TLS, in DER. Its own has the index 0, and
// after the last this gives no bytes.
ringway_bytes ringway_info_peer_certificate(const ringway_info *info, size_t index);

// Reads one of a connection's counters. A half has 0 for those of the other half.
ringway_result ringway_connection_stat(const ringway_connection *connection,
                                       ringway_connection_counter stat,
                                       uint64_t *value);

// Reads one of a pool's counters.
ringway_result ringway_pool_stat(const ringway_pool *pool,
                                 ringway_pool_counter stat,
                                 uint64_t *value);

// Makes an interrupter for the calls of this connection or half. One that was made before
// `ringway_connection_split` interrupts both halves.
ringway_result ringway_connection_interrupter(const ringway_connection *connection,
                                              ringway_interrupter **interrupter);

// Makes an interrupter for `ringway_listener_accept` and `ringway_listener_request`.
ringway_result ringway_listener_interrupter(const ringway_listener *listener,
                                            ringway_interrupter **interrupter);

// Makes one call give `RINGWAY_INTERRUPTED`: the one that is waiting, or else the next that has to
// wait. That call sends and consumes nothing. To stop a loop that may never wait, set a flag as well.
ringway_result ringway_interrupter_interrupt(const ringway_interrupter *interrupter);

// Lets a signal handler call `ringway_interrupter_interrupt` with this interrupter. No other call of
// Ringway is async-signal-safe. It starts a thread, which passes each interrupt on a moment later.
ringway_result ringway_interrupter_make_signal_safe(ringway_interrupter *interrupter);

// Ends the connection as `ringway_connection_abort` does, and its calls give `RINGWAY_ABORTED`. For
// a listener, every wait gives that from now on.
ringway_result ringway_interrupter_abort(const ringway_interrupter *interrupter,
                                         const void *reason,
                                         size_t len);

// Frees the interrupter.
void ringway_interrupter_free(ringway_interrupter *interrupter);

// The descriptor to watch for input (`POLLIN`), whatever you wait for, level- or edge-triggered. It
// starts readable, and stays the same. Never read or close it, and stop watching it before you free
// the handle. On a wake-up, make calls with `RINGWAY_NO_WAIT`. A send or a receive that gives
// `RINGWAY_WOULD_BLOCK` arms the descriptor by itself. If you stop before that, call `_arm`.
ringway_result ringway_connection_descriptor(ringway_connection *connection, int *fd);

// Has the descriptor become readable when something of `interest` is ready, in place of any earlier
// interest. The end of the connection counts as ready. `ready` may be NULL, and gets what is ready now.
ringway_result ringway_connection_arm(ringway_connection *connection,
                                      ringway_interest interest,
                                      ringway_interest *ready);

// As `ringway_connection_descriptor`.
ringway_result ringway_listener_descriptor(ringway_listener *listener, int *fd);

// As `ringway_connection_arm`.
ringway_result ringway_listener_arm(ringway_listener *listener,
                                    ringway_interest interest,
                                    ringway_interest *ready);

// As `ringway_connection_descriptor`.
ringway_result ringway_connecting_descriptor(ringway_connecting *connecting, int *fd);

// As `ringway_connection_arm`.
ringway_result ringway_connecting_arm(ringway_connecting *connecting,
                                      ringway_interest interest,
                                      ringway_interest *ready);

// As `ringway_connection_descriptor`.
ringway_result ringway_endpoint_descriptor(ringway_endpoint *endpoint, int *fd);

// As `ringway_connection_arm`.
ringway_result ringway_endpoint_arm(ringway_endpoint *endpoint,
                                    ringway_interest interest,
                                    ringway_interest *ready);

// Allocates `len` bytes of zeros, aligned to a page.
ringway_result ringway_region_new(size_t len, ringway_region **region);

// Makes a region of memory of your own. Until `release` is called, the memory must stay valid and be
// used only through the region. `release` may be NULL for memory that is never freed. It is not
// called if this call fails.
ringway_result ringway_region_register(void *data,
                                       size_t len,
                                       ringway_release_fn release,
                                       void *context,
                                       ringway_region **region);

// Like `ringway_region_register`, for memory that nobody writes until `release` is called.
ringway_result ringway_region_register_read_only(const void *data,
                                                 size_t len,
                                                 ringway_release_fn release,
                                                 void *context,
                                                 ringway_region **region);

// The number of bytes.
size_t ringway_region_len(const ringway_region *region);

// The first byte. Access through it holds nothing, so keep clear of guards and transfers yourself.
void *ringway_region_data(const ringway_region *region);

// Holds the `len` bytes at `offset`, to read and write in place. Nothing else may hold any of them.
ringway_result ringway_region_lock(const ringway_region *region,
                                   size_t offset,
                                   size_t len,
                                   ringway_guard **guard);

// Holds the `len` bytes at `offset`, only to read them. Nothing that may write may hold any of them.
ringway_result ringway_region_lock_shared(const ringway_region *region,
                                          size_t offset,
                                          size_t len,
                                          ringway_guard **guard);

// Copies the `len` bytes at `offset` to `buffer`, even if they are granted.
ringway_result ringway_region_read_at(const ringway_region *region,
                                      size_t offset,
                                      void *buffer,
                                      size_t len);

// Copies `data` to the `len` bytes at `offset`, even if they are granted.
ringway_result ringway_region_write_at(const ringway_region *region,
                                       size_t offset,
                                       const void *data,
                                       size_t len);

// Frees this handle. The memory lasts until its last guard, transfer and grant have gone too.
void ringway_region_free(ringway_region *region);

// The first of the held bytes. Those of `ringway_region_lock_shared` must not be written. In a
// forked child it gives NULL.
void *ringway_guard_data(ringway_guard *guard);

// Lets go of the bytes.
void ringway_guard_free(ringway_guard *guard);

// Makes a layout of `count` pages. Page `i` is the `page_size` bytes at `i * page_size`.
ringway_result ringway_layout_pages(size_t page_size,
                                    const size_t *indices,
                                    size_t count,
                                    ringway_layout **layout);

// Makes a layout of `count` ranges. Empty ones are left out.
ringway_result ringway_layout_ranges(const ringway_range *ranges,
                                     size_t count,
                                     ringway_layout **layout);

// The number of bytes in all of it.
size_t ringway_layout_len(const ringway_layout *layout);

// Copies its first `capacity` pages or ranges to `ranges`. `count` is how many it has, which may
// be more.
ringway_result ringway_layout_copy_ranges(const ringway_layout *layout,
                                          ringway_range *ranges,
                                          size_t capacity,
                                          size_t *count);

// Frees the layout.
void ringway_layout_free(ringway_layout *layout);

// Turns a whole connection into an endpoint, and never waits. The peer must do the same, and each
// must first receive the messages that the other has sent. It uses up the connection only if it
// succeeds, and then closes its descriptor.
ringway_result ringway_endpoint_new(ringway_connection **connection, ringway_endpoint **endpoint);

// What the two ends of the connection agreed on.
const ringway_info *ringway_endpoint_info(const ringway_endpoint *endpoint);

// Sends a notice of up to 1 MiB. It arrives once, in order, and after every transfer that was
// started before it has taken effect. It waits only while the peer has about 4 MiB of them unread.
ringway_result ringway_endpoint_notify(const ringway_endpoint *endpoint,
                                       const void *data,
                                       size_t len,
                                       ringway_duration timeout);

// Waits for the peer's next notice. It gives `RINGWAY_FINISHED` once the peer has closed and all
// have been received.
ringway_result ringway_endpoint_recv_notice(const ringway_endpoint *endpoint,
                                            ringway_duration timeout,
                                            ringway_message **notice);

// Revokes all grants, and waits until the transfers of both ends have completed and the peer has all
// notices. It gives `RINGWAY_UNDELIVERED` after the timeout, or if the peer makes no progress for the
// linger time, and that aborts the connection. To end without waiting, call `ringway_endpoint_free`.
// It uses up the endpoint, even if delivery has failed.
ringway_result ringway_endpoint_close(ringway_endpoint **endpoint,
                                      ringway_duration timeout);

// Ends the connection at once, and uses up the endpoint. Transfers in flight fail at both ends.
ringway_result ringway_endpoint_abort(ringway_endpoint **endpoint);

// Closes the endpoint in the background. `exit` waits for that, up to the linger time.
void ringway_endpoint_free(ringway_endpoint *endpoint);

// Lets the peer use the bytes at `layout` in `region`, which it finds under `name`, and never waits.
// On RDMA and shared memory this trusts the peer with the whole region.
ringway_result ringway_endpoint_grant(const ringway_endpoint *endpoint,
                                      const char *name,
                                      const ringway_region *region,
                                      const ringway_layout *layout,
                                      ringway_access access,
                                      ringway_grant **grant);

// Revokes the grant, and waits until its bytes are no longer held. After a timeout the revocation
// goes on, and this may be called again.
ringway_result ringway_grant_revoke(const ringway_grant *grant, ringway_duration timeout);

// Begins the revocation, and never waits. The bytes stay held until it has completed.
void ringway_grant_free(ringway_grant *grant);

// Waits until the peer has a grant called `name`.
ringway_result ringway_endpoint_remote(const ringway_endpoint *endpoint,
                                       const char *name,
                                       ringway_duration timeout,
                                       ringway_remote **remote);

// What the grant allows.
ringway_access ringway_remote_access(const ringway_remote *remote);

// The granted bytes, counted from the start of the peer's region.
const ringway_layout *ringway_remote_layout(const ringway_remote *remote);

// Frees this handle. The grant stays.
void ringway_remote_free(ringway_remote *remote);

// Starts to copy the bytes at `there` in the peer's region to those at `here` in `region`. The two
// layouts must have the same length. The timeout is for room among the 1,024 transfers in flight.
// If it fails, nothing has been written.
ringway_result ringway_endpoint_read(const ringway_endpoint *endpoint,
                                     const ringway_remote *remote,
                                     const ringway_layout *there,
                                     const ringway_region *region,
                                     const ringway_layout *here,
                                     ringway_duration timeout,
                                     ringway_transfer **transfer);

// Like `ringway_endpoint_read`, from `here` to `there`. Tell the peer by a notice, which may be sent
// at once: on RDMA a completed write has only reached the peer's card.
ringway_result ringway_endpoint_write(const ringway_endpoint *endpoint,
                                      const ringway_remote *remote,
                                      const ringway_layout *there,
                                      const ringway_region *region,
                                      const ringway_layout *here,
                                      ringway_duration timeout,
                                      ringway_transfer **transfer);

// Waits until the transfer has completed. After a timeout it goes on. After an error any part of the
// destination may have been written.
ringway_result ringway_transfer_wait(const ringway_transfer *transfer,
                                     ringway_duration timeout);

// Frees this handle. The transfer goes on.
void ringway_transfer_free(ringway_transfer *transfer);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* RINGWAY_H */
