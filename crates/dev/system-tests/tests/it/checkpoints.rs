//! The checkpoint repository.

use crate::support::*;
use sendoff::{TypeFilter, repositories::Saved};
use std::assert_matches;

on!(every store => checkpoint_shows_the_last_event_and_the_count);
async fn checkpoint_shows_the_last_event_and_the_count(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, ["a", "b", "c"].map(build_event_of_type)).await?;
    let (checkpoints, log) = (sendoff.checkpoints(), read_log(&sendoff).await?);
    assert_eq!(checkpoints.get_checkpoint("search").await?, None);
    assert_eq!(checkpoints.update_checkpoint("search", &log[0]).await?, Saved::Done);
    let began = sendoff.store()?.get_time().await?;
    for _ in 0..2 {
        assert_eq!(checkpoints.update_checkpoint("search", &log[1]).await?, Saved::Done);
    }
    assert_eq!(checkpoints.update_checkpoint("search", &log[0]).await?, Saved::Behind(2));

    let checkpoint = db.open_migrated().await?.checkpoints().get_checkpoint("search").await?.unwrap();
    assert_eq!((checkpoint.position, checkpoint.events_processed), (2, 2));
    assert!(checkpoint.updated_at >= began);
    let last = checkpoint.last_event.unwrap();
    assert_eq!((last.event_id, &*last.event_type), (log[1].event.event_id(), "b"));
    assert_eq!(sendoff.outbox().read(checkpoint.position, 10).await?, log[2..]);
    Ok(())
}

on!(every store => only_a_reset_moves_a_position_back);
async fn only_a_reset_moves_a_position_back(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, ["a", "b", "c"].map(build_event_of_type)).await?;
    let (here, there) = (sendoff.checkpoints(), db.open_migrated().await?.checkpoints());
    assert_eq!(here.get_position("search").await?, None);
    assert!(!here.reset_checkpoint("search").await?);
    assert_eq!(here.update_checkpoint("search", &read_log(&sendoff).await?[0]).await?, Saved::Done);
    assert_eq!(there.save_position("search", 3).await?, Saved::Done);
    assert_eq!(here.save_position("search", 2).await?, Saved::Behind(3));
    assert_eq!(here.save_position("search", 4).await?, Saved::Ahead(3));
    assert_eq!(here.get_position("search").await?, Some(3));

    assert!(there.reset_checkpoint("search").await?);
    let reset = here.get_checkpoint("search").await?.unwrap();
    assert_eq!((reset.position, reset.events_processed, reset.last_event), (0, 0, None));
    assert_eq!(here.save_position("search", 1).await?, Saved::Done);
    assert_eq!(there.get_position("search").await?, Some(1));
    Ok(())
}

on!(every store => workers_checkpoint_can_be_read_and_reset_but_not_written);
async fn workers_checkpoint_can_be_read_and_reset_but_not_written(db: &Db) -> Result<()> {
    let (sendoff, probe) = (db.open_migrated().await?, Probe::default());
    let (checkpoints, worker) = (sendoff.checkpoints(), sendoff.worker().subscribe(probe.subscriber("mail")));
    publish(&sendoff, ["a", "b"].map(|label| Envelope::builder(label, label).key("k").build().unwrap())).await?;
    worker.clone().run_until_idle().await?;
    assert_eq!(checkpoints.save_position("search", 1).await?, Saved::Done);
    let all = checkpoints.get_all_checkpoints().await?;
    let summary: Vec<_> = all.iter().map(|it| (it.subscriber.as_str(), it.position, it.events_processed)).collect();
    assert_eq!(summary, [("mail", 2, 2), ("search", 1, 0)]);
    assert_eq!(all[0].last_event.as_ref().unwrap().event_type, "b");

    assert_matches!(checkpoints.save_position("mail", 2).await, Err(Error::Misconfigured(_)));
    assert!(checkpoints.reset_checkpoint("mail").await?);
    worker.run_until_idle().await?;
    assert_eq!(probe.labels().concat(), "abab");
    Ok(())
}

on!(every store => lag_counts_unread_and_retrying_events_by_type);
async fn lag_counts_unread_and_retrying_events_by_type(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let handler = async |event: Envelope| match event.event_type() {
        "order.stuck" => Err(HandlerError::later(HOUR)),
        _ => Ok(()),
    };
    let mail = Subscriber::new("mail", Start::Beginning, handler).types(["order.*"]);
    publish(&sendoff, ["order.paid", "order.stuck"].map(build_event_of_type)).await?;
    sendoff.worker().subscribe(mail).run_due().await?;
    publish(&sendoff, ["user.left", "order.paid", "order.sent"].map(build_event_of_type)).await?;

    let (checkpoints, log) = (sendoff.checkpoints(), read_log(&sendoff).await?);
    for (pattern, events, oldest) in [(None, 3, Some(1)), (Some("order.paid"), 1, Some(3)), (Some("user.*"), 0, None)] {
        let types = pattern.map(|pattern| TypeFilter::new([pattern]).unwrap());
        let before = sendoff.store()?.get_time().await?;
        let lag = checkpoints.get_lag_metrics("mail", types.as_ref()).await?.unwrap();
        assert_eq!((lag.events, lag.oldest.is_some()), (events, oldest.is_some()), "{pattern:?}");
        if let Some((index, age)) = oldest.zip(lag.oldest) {
            assert!((before..=sendoff.store()?.get_time().await?).contains(&(log[index].stored_at + age)));
        }
    }
    assert_eq!(checkpoints.get_lag_metrics("nobody", None).await?, None);
    Ok(())
}

async fn list_stale(sendoff: &Sendoff, age: Duration) -> Result<Vec<String>> {
    Ok(sendoff.checkpoints().get_stale_subscribers(age).await?.iter().map(|it| it.subscriber.to_string()).collect())
}

on!(every store => stale_subscribers_have_events_waiting);
async fn stale_subscribers_have_events_waiting(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    publish(&sendoff, ["a", "b"].map(build_event_of_type)).await?;
    for (subscriber, position) in [("behind", 1), ("done", 2)] {
        assert_eq!(sendoff.checkpoints().save_position(subscriber, position).await?, Saved::Done);
    }
    assert_eq!(list_stale(&sendoff, Duration::ZERO).await?, ["behind"]);
    assert_eq!(list_stale(&sendoff, HOUR).await?, NO_LABELS);
    Ok(())
}

on!(memory => long_idle_subscriber_is_not_stale_the_moment_an_event_comes);
async fn long_idle_subscriber_is_not_stale_the_moment_an_event_comes(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    assert_eq!(sendoff.checkpoints().save_position("search", 0).await?, Saved::Done);
    db.memory_store().advance_clock(24 * HOUR);
    publish(&sendoff, ["a", "b"].map(build_event_of_type)).await?;
    assert_eq!(list_stale(&sendoff, HOUR).await?, NO_LABELS);
    db.memory_store().advance_clock(HOUR);
    assert_eq!(list_stale(&sendoff, HOUR).await?, ["search"]);
    assert_eq!(sendoff.checkpoints().save_position("search", 1).await?, Saved::Done);
    assert_eq!(list_stale(&sendoff, HOUR).await?, NO_LABELS);
    Ok(())
}
