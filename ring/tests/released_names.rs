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

#[test]
fn debug_output_has_the_released_names() {
    let limits = ring::CreditLimits::new(8);
    assert_eq!(format!("{limits:?}"), "Budget { receives: 8 }");
    assert_eq!(
        format!("{:?}", ring::PendingCredits::new(4096, limits)),
        "Debts { bytes: 0, receives: 0, descriptors: 0, unit_shift: 6, receive_quarter: 2 }"
    );
    assert_eq!(format!("{:?}", ring::Immediate::from_bits(5).unwrap()), "Notice(5)");
    assert_eq!(format!("{:?}", ring::InvalidPosition), "Overdraft");
    assert_eq!(
        format!("{:?}", ring::Wakeups::ALL),
        "News { send: true, receive: true, urgent: true }"
    );
    assert_eq!(
        format!("{:?}", ring::Sleepers::default()),
        "Sleepers { wishes: [None, None], raised: [false, false] }"
    );
}
