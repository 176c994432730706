//! All kinds of traffic and fault at once. `scripts/soak --mixed` runs it for longer.

use ringway_tests::mixed::mixed_traffic_keeps_the_contract_through_shortages_stops_and_kills;
use ringway_tests::scenarios;

scenarios!([sockets, device]: mixed_traffic_keeps_the_contract_through_shortages_stops_and_kills);
