//! The type names of release 0.1.0 still resolve, each to the type that replaced it.

use std::any::TypeId;

use ringway_ring as ring;

#[test]
fn each_old_name_is_the_renamed_type() {
    assert_eq!(TypeId::of::<ring::Budget>(), TypeId::of::<ring::CreditLimits>());
    assert_eq!(TypeId::of::<ring::Debts>(), TypeId::of::<ring::PendingCredits>());
    assert_eq!(TypeId::of::<ring::News>(), TypeId::of::<ring::Wakeups>());
    assert_eq!(TypeId::of::<ring::Notice>(), TypeId::of::<ring::Immediate>());
    assert_eq!(TypeId::of::<ring::Wish>(), TypeId::of::<ring::WakeOn>());
    // A unit struct is a value too, which a type alias would not provide.
    assert_eq!(ring::Overdraft, ring::InvalidPosition);
}
