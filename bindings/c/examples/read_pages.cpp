// Reads scattered pages of a peer's memory, with handles in std::unique_ptr and errors as exceptions.
//
//   c++ -std=c++17 read_pages.cpp $(pkg-config --cflags --libs ringway) -o read_pages
//   ./read_pages [ADDRESS]
#include <ringway.h>

#include <cstring>
#include <future>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr size_t page_size = 32 << 10;
constexpr size_t page_count = 32;
constexpr ringway_duration timeout = 60 * RINGWAY_SECOND;

struct Free {
    void operator()(ringway_connection *handle) const { ringway_connection_free(handle); }
    void operator()(ringway_endpoint *handle) const { ringway_endpoint_free(handle); }
    void operator()(ringway_grant *handle) const { ringway_grant_free(handle); }
    void operator()(ringway_guard *handle) const { ringway_guard_free(handle); }
    void operator()(ringway_layout *handle) const { ringway_layout_free(handle); }
    void operator()(ringway_listener *handle) const { ringway_listener_free(handle); }
    void operator()(ringway_message *handle) const { ringway_message_free(handle); }
    void operator()(ringway_region *handle) const { ringway_region_free(handle); }
    void operator()(ringway_remote *handle) const { ringway_remote_free(handle); }
    void operator()(ringway_transfer *handle) const { ringway_transfer_free(handle); }
};

template <typename T>
using Handle = std::unique_ptr<T, Free>;

void check(ringway_result result) {
    if (result != RINGWAY_OK) {
        throw std::runtime_error(ringway_last_error_text());
    }
}

// Makes a call whose last argument is the handle that it gives.
template <typename T, typename Call, typename... Arguments>
Handle<T> make(Call call, Arguments... arguments) {
    T *handle;
    check(call(arguments..., &handle));
    return Handle<T>(handle);
}

Handle<ringway_endpoint> into_endpoint(Handle<ringway_connection> connection) {
    ringway_connection *lent = connection.release();
    ringway_endpoint *endpoint;
    ringway_result result = ringway_endpoint_new(&lent, &endpoint);
    // It is null if the call has used it up.
    connection.reset(lent);
    check(result);
    return Handle<ringway_endpoint>(endpoint);
}

Handle<ringway_layout> first_pages(size_t count) {
    ringway_range range{0, count * page_size};
    return make<ringway_layout>(ringway_layout_ranges, &range, size_t{1});
}

// Grants an arena in which each page is filled with its own number.
void own(const ringway_listener *listener) {
    auto arena = make<ringway_region>(ringway_region_new, page_count * page_size);
    for (size_t page = 0; page < page_count; page++) {
        auto guard = make<ringway_guard>(ringway_region_lock, arena.get(), page * page_size, page_size);
        std::memset(ringway_guard_data(guard.get()), static_cast<int>(page), page_size);
    }
    auto endpoint = into_endpoint(make<ringway_connection>(ringway_listener_accept, listener, timeout));
    auto grant = make<ringway_grant>(ringway_endpoint_grant, endpoint.get(), "kv", arena.get(),
                                     first_pages(page_count).get(), ringway_access{RINGWAY_ACCESS_READ});
    auto done = make<ringway_message>(ringway_endpoint_recv_notice, endpoint.get(), timeout);
    check(ringway_grant_revoke(grant.get(), timeout));
}

void read_pages(const char *address, const std::vector<size_t> &pages) {
    auto endpoint = into_endpoint(make<ringway_connection>(ringway_connection_connect, address, nullptr));
    auto remote = make<ringway_remote>(ringway_endpoint_remote, endpoint.get(), "kv", timeout);
    auto mine = make<ringway_region>(ringway_region_new, pages.size() * page_size);
    auto there = make<ringway_layout>(ringway_layout_pages, page_size, pages.data(), pages.size());
    auto transfer = make<ringway_transfer>(ringway_endpoint_read, endpoint.get(), remote.get(), there.get(),
                                           mine.get(), first_pages(pages.size()).get(), timeout);
    check(ringway_transfer_wait(transfer.get(), timeout));
    check(ringway_endpoint_notify(endpoint.get(), "done", 4, timeout));

    for (size_t index = 0; index < pages.size(); index++) {
        unsigned char number;
        check(ringway_region_read_at(mine.get(), index * page_size, &number, 1));
        std::cout << "read page " << int{number} << '\n';
    }
}

}  // namespace

int main(int argc, char **argv) try {
    auto listener = make<ringway_listener>(ringway_listener_bind, argc > 1 ? argv[1] : "shm://", nullptr);
    // A thread here; in another process the code is the same.
    auto owner = std::async(std::launch::async, own, listener.get());
    read_pages(ringway_listener_local_addr(listener.get()), {9, 2, 30});
    owner.get();
} catch (const std::exception &error) {
    std::cerr << "read_pages: " << error.what() << '\n';
    return 1;
}
