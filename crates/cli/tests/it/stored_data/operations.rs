//! The fixtures `operations-N`: idempotency keys, tombstones, a stored cause, and the settings that format 2 added.

use super::{is_writing_fixtures, load_fixtures, save_fixture};
use crate::support::*;
use sendoff::{
    CancelTarget, Envelope, EnvelopeBuilder, FailureFilter, HandlerError, OffsetDateTime, Published, Rate, Sendoff,
    Start, Subscriber, Uuid,
    admin::{EraseTarget, EventQuery, ResetTo},
};

const TRACEBACK: &str = "Traceback (most recent call last):\n  File \"mail.py\", line 3\nKeyError: 'email'";

fn build_event(number: u128) -> EnvelopeBuilder<'static> {
    Envelope::builder_raw("order.placed", "{}").event_id(Uuid::from_u128(number)).key(format!("order-{number}"))
}

async fn publish_event(sendoff: &Sendoff, event: EnvelopeBuilder<'_>) -> Published {
    sendoff.publish(event.build().unwrap()).await
}

async fn run_ledger(sendoff: &Sendoff) {
    let ledger = Subscriber::new("ledger", Start::Now, async |_| Ok(())).keep_events();
    let ledger = ledger.rate_limit(Rate::per_second(1000)).tenant_concurrency(3);
    sendoff.worker().subscribe(ledger).run_due().await.unwrap();
}

async fn write_fixture(cli: Cli) {
    let sendoff = sendoff::builder(&cli.url).await.unwrap().name("fixture").build().unwrap();
    publish_event(&sendoff, build_event(1)).await.into_result().unwrap();
    run_ledger(&sendoff).await;
    let mailer = Subscriber::new("mailer", Start::Beginning, async |_| Err(HandlerError::permanent(TRACEBACK)));
    sendoff.worker().subscribe(mailer).run_due().await.unwrap();
    let far_future = OffsetDateTime::from_unix_timestamp(200_000_000_000).unwrap();
    for event in [build_event(2).idempotency_key("charge-2"), build_event(3).deliver_at(far_future), build_event(4)] {
        publish_event(&sendoff, event).await.into_result().unwrap();
    }
    run_ledger(&sendoff).await;
    let mut unit = sendoff.begin().await.unwrap();
    let cancellation = sendoff.cancel_on_commit(&mut unit, CancelTarget::Key("order-3".into())).await.unwrap();
    assert_eq!(cancellation.cancelled_count, 1);
    unit.commit().await.unwrap();
    sendoff.admin().erase(&EraseTarget::Key("order-4".into())).await.unwrap();
    publish_event(&sendoff, build_event(5)).await.into_result().unwrap();
    sendoff.admin().reset("ledger", ResetTo::Now).await.unwrap();
    sendoff.close().await;
    save_fixture(&cli, "operations");
}

async fn assert_formats_open(create_db: fn() -> Db) {
    if is_writing_fixtures() {
        write_fixture(Cli::with_migrated(create_db())).await;
    }
    for cli in load_fixtures(create_db, "operations", 2) {
        let sendoff = sendoff::connect(&cli.url).await.unwrap();
        sendoff.migrate().await.unwrap();
        let admin = sendoff.admin();
        let limits = admin.status().await.unwrap().subscribers.remove(0).limits;
        assert_eq!((limits.rate_limit.as_deref(), limits.tenant_concurrency), (Some("1000/1s"), Some(3)));
        assert_eq!(admin.list_keeping_subscribers().await.unwrap(), ["ledger".parse().unwrap()]);
        let groups = admin.group_errors(&FailureFilter::default()).await.unwrap();
        assert_eq!(
            Vec::from_iter(groups.iter().map(|group| (group.count, &*group.excerpt))),
            [(1, "KeyError: 'email'")]
        );
        let repeat = publish_event(&sendoff, build_event(6).idempotency_key("charge-2")).await;
        assert!(matches!(repeat, Published::Duplicate(id) if id == Uuid::from_u128(2)), "{repeat:?}");

        publish_event(&sendoff, build_event(7)).await.into_result().unwrap();
        let ledger = Subscriber::new("ledger", Start::Now, async |_| Ok(())).rate_limit(Rate::per_second(1000));
        sendoff.worker().without_retention().subscribe(ledger).run_until_idle().await.unwrap();
        let events = admin.search_events(&EventQuery::default()).await.unwrap().events;
        let states = events.iter().rev().map(|found| format!("{:?}", found.publication.deliveries[0].state));
        let expected =
            ["Skipped(BeforeStart)", "Done", "Removed(Cancelled)", "Removed(Erased)", "Skipped(Reset)", "Done"];
        assert_eq!(Vec::from_iter(states), expected);
        sendoff.close().await;
    }
}

#[tokio::test]
async fn every_format_opens_whole_on_sqlite() {
    assert_formats_open(Db::sqlite).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
async fn every_format_opens_whole_on_postgres() {
    assert_formats_open(Db::postgres).await;
}
