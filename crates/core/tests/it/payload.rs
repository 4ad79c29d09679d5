use sendoff_core::{Envelope, EventRegistry, Payload, PayloadError, RegistryError, Upgrades};
use serde::{Deserialize, Serialize};
use std::assert_matches;

#[derive(Serialize, Deserialize)]
struct PaidV2 {
    dollars: u128,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Paid {
    cents: u128,
}

/// Version 2 has the shape of `PaidV2`, and version 3 is a bare number of cents. Nothing reads version 1.
impl Payload for Paid {
    const EVENT_TYPE: &str = "order.paid";
    const SCHEMA_VERSION: u32 = 4;

    fn upgrades() -> Upgrades {
        Upgrades::new().from(3, |cents: u128| Paid { cents }).from(2, |old: PaidV2| old.dollars * 100)
    }

    fn key(&self) -> Option<String> {
        Some("payments".into())
    }
}

#[derive(Debug, PartialEq, Deserialize)]
struct Cancelled;

impl Payload for Cancelled {
    const EVENT_TYPE: &str = "order.cancelled";
}

fn paid(version: u32, json: &str) -> Envelope {
    Envelope::builder_raw("order.paid", json).schema_version(version).build().unwrap()
}

#[test]
fn typed_event_takes_its_type_version_and_key_from_the_payload() {
    let event = Envelope::of(&Paid { cents: u128::MAX }).build().unwrap();
    assert_eq!((event.event_type(), event.schema_version(), event.key()), ("order.paid", 4, Some("payments")));
    assert_eq!(event.parse_payload::<Paid>().unwrap(), Paid { cents: u128::MAX });
}

#[test]
fn old_payload_is_upgraded_a_version_at_a_time_without_rounding() {
    assert_eq!(paid(3, "5").parse_payload::<Paid>().unwrap(), Paid { cents: 5 });
    let upgraded = paid(2, r#"{"dollars":18446744073709551617}"#).parse_payload::<Paid>().unwrap();
    assert_eq!(upgraded, Paid { cents: 1_844_674_407_370_955_161_700 });
}

#[test]
fn newer_version_is_refused_even_if_it_would_fit() {
    let error = paid(5, r#"{"cents":1}"#).parse_payload::<Paid>().unwrap_err();
    assert_matches!(error, PayloadError::TooNew { event_type: "order.paid", found: 5, known: 4 });
}

#[test]
fn missing_step_is_refused_even_if_the_payload_would_fit() {
    let error = paid(1, r#"{"cents":1}"#).parse_payload::<Paid>().unwrap_err();
    assert_matches!(error, PayloadError::MissingUpgrade { event_type: "order.paid", from: 1 });
}

#[test]
fn other_event_type_is_refused() {
    let error = paid(1, "null").parse_payload::<Cancelled>().unwrap_err();
    assert_matches!(error, PayloadError::WrongType { expected: "order.cancelled", found } if found == "order.paid");
}

#[test]
fn wrong_shape_is_undecodable_at_any_step() {
    for version in 2..=4 {
        assert_matches!(paid(version, "{}").parse_payload::<Paid>(), Err(PayloadError::Undecodable(_)));
    }
}

fn registry() -> EventRegistry<Option<Paid>> {
    EventRegistry::new().register(Some).unwrap().register(|Cancelled| None).unwrap()
}

#[test]
fn registry_parses_each_type_as_its_own_payload() {
    assert_eq!(registry().parse(&paid(3, "5")).unwrap(), Some(Paid { cents: 5 }));
    assert_eq!(registry().parse(&Envelope::new("order.cancelled", &()).unwrap()).unwrap(), None);
    assert_matches!(registry().parse(&paid(9, "5")), Err(RegistryError::Payload(PayloadError::TooNew { .. })));
}

#[test]
fn registry_refuses_a_duplicate() {
    assert_matches!(registry().register(Some), Err(RegistryError::Duplicate("order.paid")));
}

#[test]
fn registry_reports_an_unknown_type_with_the_known_ones() {
    let error = registry().parse(&Envelope::new("order.payed", &()).unwrap()).unwrap_err();
    assert_eq!(error.to_string(), "unknown event type order.payed; the known ones are: order.cancelled, order.paid");
}
