//! Durable subscribers and the versions of a payload.

use crate::support::*;
use sendoff::{Payload, Upgrades};
use serde::{Deserialize, Serialize};

/// Dollars at version 1, cents at version 2, and tenths of a cent at version 3.
#[derive(Serialize, Deserialize)]
struct Paid<const VERSION: u32>(u64);

impl<const VERSION: u32> Payload for Paid<VERSION> {
    const EVENT_TYPE: &str = "paid";
    const SCHEMA_VERSION: u32 = VERSION;

    fn upgrades() -> Upgrades {
        Upgrades::new().from(1, |dollars: u64| dollars * 100).from(2, |cents: u64| cents * 10)
    }
}

fn paid<const VERSION: u32>(amount: u64) -> Envelope {
    Envelope::of(&Paid::<VERSION>(amount)).key("account").build().unwrap()
}

/// Runs a program that knows `VERSION` until nothing is due, and returns the amounts that it read.
async fn run_program<const VERSION: u32>(sendoff: &Sendoff) -> Result<Vec<u64>> {
    let amounts = Arc::new(std::sync::Mutex::new(Vec::new()));
    let seen = amounts.clone();
    let ledger = Subscriber::typed("ledger", Start::Beginning, move |Paid::<VERSION>(amount), _| {
        seen.lock().unwrap().push(amount);
        async { Ok(()) }
    });
    sendoff.worker().subscribe(ledger.retry(fast_retries(1))).run_due().await?;
    Ok(amounts.lock().unwrap().clone())
}

on!(every store => too_new_event_waits_for_an_upgraded_replica);
async fn too_new_event_waits_for_an_upgraded_replica(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [paid::<1>(1), paid::<3>(7), paid::<1>(2)]).await?;
    assert_eq!(run_program::<2>(&sendoff).await?, [100]);
    assert_eq!(list_deliveries_in(&sendoff, FailureState::Retrying).await?[0].attempts, 0);
    db.age_deliveries(HOUR).await?;
    assert_eq!(run_program::<3>(&sendoff).await?, [7, 2000]);
    assert_eq!(sendoff.dlq().count(&FailureFilter::any_state()).await?, 0);
    Ok(())
}

on!(every store => too_new_event_is_a_dead_letter_after_a_day);
async fn too_new_event_is_a_dead_letter_after_a_day(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [paid::<3>(7)]).await?;
    for hours in [12, 11, 1] {
        assert!(run_program::<2>(&sendoff).await?.is_empty());
        assert_eq!(list_deliveries_in(&sendoff, FailureState::Retrying).await?[0].attempts, 0);
        db.age_deliveries(hours * HOUR).await?;
    }
    run_program::<2>(&sendoff).await?;
    let dead = list_dead_letters(&sendoff).await?.remove(0);
    assert!(dead.error.unwrap().contains("is at schema version 3 and this program knows only 2"));
    assert_eq!(sendoff.dlq().mark_retrying(dead.id).await?, Marked::Done);
    assert_eq!(run_program::<3>(&sendoff).await?, [7]);
    Ok(())
}

on!(every store => missing_upgrader_makes_a_dead_letter_at_once);
async fn missing_upgrader_makes_a_dead_letter_at_once(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, [paid::<3>(7)]).await?;
    let ledger = Subscriber::typed("ledger", Start::Beginning, async |_: Paid<4>, _| Ok(()));
    sendoff.worker().subscribe(ledger).run_until_idle().await?;
    let dead = list_dead_letters(&sendoff).await?.remove(0);
    assert_eq!((dead.attempts, dead.error.as_deref()), (1, Some("paid has no upgrader from schema version 3")));
    Ok(())
}
