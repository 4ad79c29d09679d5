//! Maps an event to its lane. Stored progress and rows depend on these functions, so they can never change.

use crate::{Lane, Uuid};
use twox_hash::XxHash3_64;

/// XXH3-64 with no seed, of the UTF-8 of `key`, or of the 16 bytes of `event_id` if there is no key.
///
/// Hashing the id keeps an event that was published twice in one lane, where deduplication sees both.
#[inline]
pub fn hash_key(key: Option<&str>, event_id: Uuid) -> u64 {
    XxHash3_64::oneshot(key.map_or(&event_id.as_bytes()[..], str::as_bytes))
}

/// The lane of an event with this [key hash](hash_key), for a consumer that has `lane_count` lanes.
#[inline]
pub fn select_lane(key_hash: u64, lane_count: usize) -> Lane {
    (key_hash % lane_count.max(1) as u64) as Lane
}

#[test]
fn hash_is_the_published_xxh3() {
    assert_eq!(hash_key(Some(""), Uuid::nil()), 0x2d06_8005_38d3_94c2);
    assert_eq!(hash_key(Some("abc"), Uuid::nil()), 0x78af_5f94_892f_3950);
    assert_eq!(select_lane(0x78af_5f94_892f_3957, 16), 7);
}
