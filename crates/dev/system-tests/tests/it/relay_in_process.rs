//! Which relay feeds a `memory://` bus, when services share a store and deploys change their subscribers.

use crate::support::*;
use sendoff::{
    Worker,
    admin::Retention,
    ports::{ConsumerKind, Registration},
};

/// The worker of a new process.
async fn build_worker(db: &Db, bus_url: &str, subscribers: &[(&str, &Probe)]) -> Result<Worker> {
    let sendoff = db.builder().await?.bus(sendoff::open_bus(bus_url).await?).build()?;
    Ok(subscribers.iter().fold(sendoff.worker(), |worker, (id, probe)| worker.listen(probe.bus_subscriber(id))))
}

async fn run_service(db: &Db, subscribers: &[(&str, &Probe)]) -> Result<()> {
    Ok(build_worker(db, "memory://", subscribers).await?.run_until_idle().await?)
}

pub async fn list_consumer_ids(sendoff: &Sendoff) -> Result<Vec<String>> {
    Ok(sendoff.store()?.list_consumers(None).await?.iter().map(|consumer| consumer.id.to_string()).collect())
}

/// Registers a relay as release 0.1.0 did, with no settings, that has sent every event in the log.
pub async fn register_format_1_relay(sendoff: &Sendoff, id: &str) -> Result<()> {
    let (store, types) = (sendoff.store()?, sendoff::TypeFilter::all());
    let start = store.get_bounds().await?.head;
    Ok(store
        .create_consumer(&Registration { id: id.parse()?, kind: ConsumerKind::Relay, types, lanes: 16, start })
        .await?)
}

/// Waits until the first relay has `count` workers, each with a lane.
async fn wait_for_workers(sendoff: &Sendoff, count: usize) -> Result<()> {
    wait_until("each worker owns a lane", async || {
        let relay = sendoff.store()?.list_consumers(None).await?.remove(0);
        let owners = relay.workers.iter().filter(|worker| relay.lanes.iter().any(|it| it.owner == Some(worker.id)));
        Ok(owners.count() == count)
    })
    .await
}

/// Publishes events for every lane, and returns their labels in sorted order.
pub async fn publish_batch(sendoff: &Sendoff, prefix: &str) -> Result<Vec<String>> {
    let batch: Vec<_> =
        (0..60).map(|index| build_keyed_event(&format!("k{index}"), &format!("{prefix}{index:02}"))).collect();
    publish(sendoff, batch.clone()).await?;
    Ok(get_labels(&batch))
}

on!(every store => services_that_start_together_each_get_every_event);
async fn services_that_start_together_each_get_every_event(db: &Db) -> Result<()> {
    let (sendoff, [mail, search]) = (db.open_migrated().await?, <[Probe; 2]>::default());
    let mail_worker = build_worker(db, "memory://", &[("mail", &mail)]).await?;
    let search_worker = build_worker(db, "memory://", &[("search", &search)]).await?;
    let (mail_worker, search_worker) = tokio::try_join!(mail_worker.start(), search_worker.start())?;
    let expected = publish_batch(&sendoff, "e").await?;
    tokio::join!(mail_worker.idle(), search_worker.idle());
    assert_eq!(sorted(mail.labels()), expected);
    assert_eq!(sorted(search.labels()), expected);
    Ok(())
}

on!(every store => services_resume_their_own_relays_in_any_order);
async fn services_resume_their_own_relays_in_any_order(db: &Db) -> Result<()> {
    let (sendoff, [mail, search]) = (db.open_migrated().await?, <[Probe; 2]>::default());
    for (label, order) in [("a", [("mail", &mail), ("search", &search)]), ("b", [("search", &search), ("mail", &mail)])]
    {
        publish(&sendoff, [build_event(label)]).await?;
        for subscriber in order {
            run_service(db, &[subscriber]).await?;
        }
    }
    assert_eq!([mail.labels(), search.labels()], [["a", "b"]; 2]);
    assert_eq!(list_consumer_ids(&sendoff).await?, ["relay:local", "relay:local:search"]);
    Ok(())
}

on!(every store => replicas_share_one_relay);
async fn replicas_share_one_relay(db: &Db) -> Result<()> {
    let (sendoff, mail) = (db.open_migrated().await?, Probe::default());
    let first = build_worker(db, "memory://", &[("mail", &mail)]).await?;
    let second = build_worker(db, "memory://", &[("mail", &mail)]).await?;
    let (first, second) = tokio::try_join!(first.start(), second.start())?;
    wait_for_workers(&sendoff, 2).await?;
    let expected = publish_batch(&sendoff, "e").await?;
    tokio::join!(first.idle(), second.idle());
    assert_eq!(sorted(mail.labels()), expected);
    assert_eq!(list_consumer_ids(&sendoff).await?, ["relay:local"]);
    Ok(())
}

on!(every store => deploys_that_add_and_remove_subscribers_keep_the_relay);
async fn deploys_that_add_and_remove_subscribers_keep_the_relay(db: &Db) -> Result<()> {
    let (sendoff, [mail, audit]) = (db.open_migrated().await?, <[Probe; 2]>::default());
    let both = [("mail", &mail), ("audit", &audit)];
    for (label, subscribers) in [("a", &both[..1]), ("b", &both[..]), ("c", &both[1..])] {
        publish(&sendoff, [build_event(label)]).await?;
        run_service(db, subscribers).await?;
    }
    assert_eq!([mail.labels(), audit.labels()], [["a", "b"], ["b", "c"]]);
    assert_eq!(list_consumer_ids(&sendoff).await?, ["relay:local"]);
    assert_eq!(sendoff.store()?.list_settings("relay/").await?.len(), 1);
    Ok(())
}

on!(every store => replica_without_a_subscriber_takes_none_of_its_events);
async fn replica_without_a_subscriber_takes_none_of_its_events(db: &Db) -> Result<()> {
    let (sendoff, [mail, audit]) = (db.open_migrated().await?, <[Probe; 2]>::default());
    let narrow = build_worker(db, "memory://", &[("mail", &mail)]).await?.start().await?;
    let wide = build_worker(db, "memory://", &[("mail", &mail), ("audit", &audit)]).await?.start().await?;
    wait_for_workers(&sendoff, 2).await?;
    let while_both_ran = publish_batch(&sendoff, "a").await?;
    wide.idle().await;
    assert_eq!(sorted(audit.labels()), while_both_ran);

    wide.stop().await;
    let afterwards = publish_batch(&sendoff, "b").await?;
    narrow.idle().await;
    assert_eq!(sorted(mail.labels()), [while_both_ran, afterwards].concat());
    Ok(())
}

on!(every store => partly_matching_subscribers_are_rejected_until_the_bus_is_named);
async fn partly_matching_subscribers_are_rejected_until_the_bus_is_named(db: &Db) -> Result<()> {
    let (sendoff, [audit, mail, successor, other]) = (db.open_migrated().await?, <[Probe; 4]>::default());
    publish(&sendoff, [build_event("a")]).await?;
    run_service(db, &[("audit", &audit), ("mail", &mail)]).await?;
    publish(&sendoff, [build_event("b")]).await?;
    let error = run_service(db, &[("audit", &audit), ("search", &other)]).await.unwrap_err().to_string();
    assert!(error.contains("memory://local;") && error.contains("memory://NAME"), "{error}");

    for (url, probe) in [("memory://other", &other), ("memory://local", &successor)] {
        build_worker(db, url, &[("audit", &audit), ("search", probe)]).await?.run_until_idle().await?;
    }
    assert_eq!(sorted(other.labels()), ["a", "b"]);
    assert_eq!(successor.labels(), ["b"]);
    Ok(())
}

on!(memory => second_part_of_a_split_service_is_rejected);
async fn second_part_of_a_split_service_is_rejected(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let _whole = build_worker(db, "memory://", &[("mail", &probe), ("search", &probe)]).await?.start().await?;
    wait_for_workers(&sendoff, 1).await?;
    let _first_part = build_worker(db, "memory://", &[("mail", &probe)]).await?.start().await?;
    wait_for_workers(&sendoff, 2).await?;
    let error = run_service(db, &[("search", &probe)]).await.unwrap_err().to_string();
    assert!(error.contains("memory://NAME"), "{error}");
    Ok(())
}

on!(every store => format_1_relay_continues_from_its_checkpoint);
async fn format_1_relay_continues_from_its_checkpoint(db: &Db) -> Result<()> {
    let (sendoff, mail) = (db.open_migrated().await?, Probe::default());
    publish(&sendoff, [build_event("sent")]).await?;
    register_format_1_relay(&sendoff, "relay:local").await?;
    publish(&sendoff, [build_event("unsent")]).await?;
    run_service(db, &[("mail", &mail)]).await?;
    assert_eq!(mail.labels(), ["unsent"]);
    assert_eq!(list_consumer_ids(&sendoff).await?, ["relay:local"]);
    Ok(())
}

on!(memory => new_service_that_starts_now_gets_no_earlier_event);
async fn new_service_that_starts_now_gets_no_earlier_event(db: &Db) -> Result<()> {
    let (sendoff, mail) = (db.open_migrated().await?, Probe::default());
    for label in ["earlier", "later"] {
        publish(&sendoff, [build_event(label)]).await?;
        let worker = build_worker(db, "memory://", &[]).await?;
        worker.listen(mail.bus_subscriber("mail").start(Start::Now)).run_until_idle().await?;
    }
    assert_eq!(mail.labels(), ["later"]);
    Ok(())
}

on!(memory => relay_of_a_stopped_service_keeps_its_events_until_it_is_removed);
async fn relay_of_a_stopped_service_keeps_its_events_until_it_is_removed(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    for id in ["active", "stopped"] {
        run_service(db, &[(id, &probe)]).await?;
    }
    publish(&sendoff, [build_event("a")]).await?;
    db.memory_store().advance_clock(365 * 24 * HOUR);
    run_service(db, &[("active", &probe)]).await?;
    assert_eq!(sendoff.admin().maintain(&Retention::default()).await?.events, 0);
    sendoff.admin().remove("relay:local:stopped").await?;
    assert_eq!(sendoff.admin().maintain(&Retention::default()).await?.events, 1);
    Ok(())
}
