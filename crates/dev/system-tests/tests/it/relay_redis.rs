//! Which relay feeds a Redis bus, when its address changes or a store feeds several servers, and what it
//! resends when Redis loses data.

use crate::{
    bus_replicas::keep_first_occurrences,
    relay_in_process::{list_consumer_ids, publish_batch, register_format_1_relay},
    support::*,
};
use sendoff::{Worker, redis::redis};
use sendoff_test_support::{Proxy, Redis};

async fn build_worker(db: &Db, bus_url: &str) -> Result<Worker> {
    Ok(db.builder().await?.bus(sendoff::open_bus(bus_url).await?).build()?.worker().relay_retry(fast_retries(1)))
}

async fn run_relay(db: &Db, bus_url: &str) -> Result<()> {
    Ok(build_worker(db, bus_url).await?.run_until_idle().await?)
}

fn run_command<T: redis::FromRedisValue>(url: &str, arguments: &[&[u8]]) -> Result<T> {
    Ok(redis::Cmd::new().arg(arguments).query(&mut redis::Client::open(url)?.get_connection()?)?)
}

/// The sorted labels in the stream.
fn read_labels(url: &str) -> Result<Vec<String>> {
    Ok(sorted(read_labels_in_order(url)?))
}

async fn wait_for_labels(server: &Redis, expected: &[&str]) -> Result<()> {
    wait_until("the stream has the events", async || Ok(read_labels(&server.url())? == expected)).await
}

fn save_snapshot(server: &Redis) -> Result<()> {
    run_command(&server.url(), &[b"SAVE"])
}

fn read_labels_in_order(url: &str) -> Result<Vec<String>> {
    let entries: redis::streams::StreamRangeReply = run_command(url, &[b"XRANGE", b"sendoff:events", b"-", b"+"])?;
    let payloads = entries.ids.iter().filter_map(|entry| entry.get::<String>("payload"));
    payloads.map(|payload| Ok(get_label(&Envelope::builder_raw("plain", &payload).build()?))).collect()
}

fn build_large_event() -> Envelope {
    build_event(&format!("large {}", "x".repeat(2000)))
}

fn copy_keys(source: &Redis, target: &Redis) -> Result<()> {
    for key in run_command::<Vec<Vec<u8>>>(&source.url(), &[b"KEYS", b"*"])? {
        let value: Vec<u8> = run_command(&source.url(), &[b"DUMP", &key])?;
        run_command::<()>(&target.url(), &[b"RESTORE", &key, b"0", &value])?;
    }
    Ok(())
}

fn get_default_name(server: &Redis) -> String {
    format!("redis:{}/0/sendoff:events", server.url().trim_prefix("redis://"))
}

/// Leaves the store and the server as release 0.1.0 did after it relayed the log.
async fn relay_as_format_1(sendoff: &Sendoff, server: &Redis) -> Result<()> {
    let events: Vec<_> = read_log(sendoff).await?.into_iter().map(|entry| entry.event).collect();
    sendoff::open_bus(&server.url()).await?.publish(&events).await?;
    register_format_1_relay(sendoff, &format!("relay:{}", get_default_name(server))).await
}

on!(memory, sqlite, postgres + redis => relay_continues_at_a_new_address_with_its_dead_letters);
async fn relay_continues_at_a_new_address_with_its_dead_letters(db: &Db) -> Result<()> {
    let (sendoff, old_server, new_server) = (db.open_migrated().await?, Redis::start(), Redis::start());
    publish(&sendoff, [build_event("a"), build_large_event()]).await?;
    run_relay(db, &format!("{}?max_entry_bytes=1000", old_server.url())).await?;
    let dead_letter = list_dead_letters(&sendoff).await?.remove(0);

    copy_keys(&old_server, &new_server)?;
    run_command::<()>(&new_server.url(), &[b"ACL", b"SETUSER", b"app", b"on", b">hunter2", b"~*", b"+@all"])?;
    publish(&sendoff, [build_event("b")]).await?;
    assert_eq!(sendoff.dlq().mark_retrying(dead_letter.id).await?, Marked::Done);
    run_relay(db, &new_server.url().replace("127.0.0.1", "app:hunter2@localhost")).await?;
    assert_eq!(read_labels(&new_server.url())?, ["a", "b", "large"]);
    assert_eq!(list_consumer_ids(&sendoff).await?, [format!("relay:{}", get_default_name(&old_server))]);
    assert!(!format!("{:?}", sendoff.store()?.list_settings("").await?).contains("hunter2"));
    Ok(())
}

on!(memory, sqlite, postgres + redis => replicas_with_different_addresses_of_one_server_share_a_relay);
async fn replicas_with_different_addresses_of_one_server_share_a_relay(db: &Db) -> Result<()> {
    let (sendoff, server) = (db.open_migrated().await?, Redis::start());
    let proxy = Proxy::start(&server.url());
    let (first, second) = (build_worker(db, &server.url()).await?, build_worker(db, &proxy.url()).await?);
    let (first, second) = tokio::try_join!(first.start(), second.start())?;
    let expected = publish_batch(&sendoff, "e").await?;
    tokio::join!(first.idle(), second.idle());
    assert_eq!(read_labels(&server.url())?, expected);
    assert_eq!(list_consumer_ids(&sendoff).await?.len(), 1);
    Ok(())
}

on!(memory, sqlite, postgres + redis => format_1_relay_continues_at_a_new_address);
async fn format_1_relay_continues_at_a_new_address(db: &Db) -> Result<()> {
    let (sendoff, server) = (db.open_migrated().await?, Redis::start());
    publish(&sendoff, [build_event("a")]).await?;
    relay_as_format_1(&sendoff, &server).await?;
    publish(&sendoff, [build_event("b")]).await?;
    run_relay(db, &Proxy::start(&server.url()).url()).await?;
    assert_eq!(read_labels(&server.url())?, ["a", "b"]);
    assert_eq!(list_consumer_ids(&sendoff).await?.len(), 1);
    Ok(())
}

on!(memory + redis => format_1_relays_to_two_servers_are_never_confused);
async fn format_1_relays_to_two_servers_are_never_confused(db: &Db) -> Result<()> {
    let (sendoff, [moved, unmoved]) = (db.open_migrated().await?, [Redis::start(), Redis::start()]);
    publish(&sendoff, [build_event("a")]).await?;
    relay_as_format_1(&sendoff, &moved).await?;
    relay_as_format_1(&sendoff, &unmoved).await?;
    publish(&sendoff, [build_event("b")]).await?;
    let proxy = Proxy::start(&moved.url());
    let error = run_relay(db, &proxy.url()).await.unwrap_err().to_string();
    assert!([&moved, &unmoved].iter().all(|server| error.contains(&get_default_name(server))), "{error}");

    run_relay(db, &unmoved.url()).await?;
    run_relay(db, &proxy.url()).await?;
    assert_eq!([read_labels(&moved.url())?, read_labels(&unmoved.url())?], [["a", "b"]; 2]);
    assert_eq!(list_consumer_ids(&sendoff).await?.len(), 2);
    Ok(())
}

on!(memory, sqlite, postgres + redis => two_servers_and_two_databases_each_get_every_event);
async fn two_servers_and_two_databases_each_get_every_event(db: &Db) -> Result<()> {
    let (sendoff, servers) = (db.open_migrated().await?, [Redis::start(), Redis::start()]);
    let urls = [servers[0].url(), servers[1].url(), format!("{}/1", servers[0].url())];
    let mut expected = publish_batch(&sendoff, "a").await?;
    let mut workers = Vec::new();
    for url in &urls {
        let worker = build_worker(db, url).await?.start().await?;
        worker.idle().await;
        workers.push(worker);
    }
    for worker in workers {
        worker.stop().await;
    }
    expected.extend(publish_batch(&sendoff, "b").await?);
    for url in urls.iter().rev() {
        run_relay(db, url).await?;
        assert_eq!(read_labels(url)?, expected);
    }
    Ok(())
}

on!(memory + redis => empty_server_at_a_new_address_is_rejected_until_the_relay_is_named);
async fn empty_server_at_a_new_address_is_rejected_until_the_relay_is_named(db: &Db) -> Result<()> {
    let (sendoff, [old, replacement, additional]) = (db.open_migrated().await?, [(); 3].map(|()| Redis::start()));
    publish(&sendoff, [build_event("a")]).await?;
    run_relay(db, &old.url()).await?;
    publish(&sendoff, [build_event("b")]).await?;
    let parameter = format!("name={}", get_default_name(&old));
    let error = run_relay(db, &replacement.url()).await.unwrap_err().to_string();
    assert!(error.contains(&parameter), "{error}");
    assert_eq!(list_consumer_ids(&sendoff).await?.len(), 1);

    run_relay(db, &format!("{}?{parameter}", replacement.url())).await?;
    run_relay(db, &format!("{}?name=additional", additional.url())).await?;
    // The name is needed only once.
    publish(&sendoff, [build_event("c")]).await?;
    run_relay(db, &replacement.url()).await?;
    run_relay(db, &additional.url()).await?;
    assert_eq!(read_labels(&replacement.url())?, ["b", "c"]);
    assert_eq!(read_labels(&additional.url())?, ["a", "b", "c"]);
    Ok(())
}

on!(memory + redis => unavailable_server_is_awaited_only_at_a_known_address);
async fn unavailable_server_is_awaited_only_at_a_known_address(db: &Db) -> Result<()> {
    let (sendoff, [mut known, mut unknown]) = (db.open_migrated().await?, [Redis::start(), Redis::start()]);
    publish(&sendoff, [build_event("a")]).await?;
    run_relay(db, &known.url()).await?;
    known.kill();
    unknown.kill();
    let error = run_relay(db, &unknown.url()).await.unwrap_err().to_string();
    assert!(error.contains("unavailable") && error.contains("`name="), "{error}");

    let worker = build_worker(db, &known.url()).await?.start().await?;
    known.restart();
    wait_for_labels(&known, &["a"]).await?;
    worker.stop().await;
    Ok(())
}

on!(memory + redis => original_server_takes_no_event_after_the_relay_moves_to_its_copy);
async fn original_server_takes_no_event_after_the_relay_moves_to_its_copy(db: &Db) -> Result<()> {
    let (sendoff, [original, copy]) = (db.open_migrated().await?, [Redis::start(), Redis::start()]);
    let original_worker = build_worker(db, &original.url()).await?.start().await?;
    copy_keys(&original, &copy)?;
    build_worker(db, &copy.url()).await?.start().await?.stop().await;
    let expected = publish_batch(&sendoff, "e").await?;
    wait_until("the relay reports the move", async || {
        Ok(original_worker.problem().is_some_and(|problem| problem.contains("another server")))
    })
    .await?;
    original_worker.stop().await;
    assert_eq!(read_labels(&original.url())?, NO_LABELS);

    run_relay(db, &copy.url()).await?;
    run_relay(db, &format!("{}?name=original", original.url())).await?;
    assert_eq!(read_labels(&copy.url())?, expected);
    assert_eq!(read_labels(&original.url())?, expected);
    Ok(())
}

on!(memory, sqlite, postgres + redis => running_relay_resends_entries_lost_since_the_snapshot);
async fn running_relay_resends_entries_lost_since_the_snapshot(db: &Db) -> Result<()> {
    let (sendoff, mut server) = (db.open_migrated().await?, Redis::start());
    let publish_with_key = async |label: &str| publish(&sendoff, [build_keyed_event("key", label)]).await;
    publish_with_key("a").await?;
    run_relay(db, &server.url()).await?;
    let worker = build_worker(db, &server.url()).await?.start().await?;
    save_snapshot(&server)?;
    publish_with_key("b").await?;
    worker.idle().await;
    server.kill();
    publish_with_key("c").await?;
    server.restart();
    wait_until("the lost entries are resent", async || {
        Ok(read_labels_in_order(&server.url())?.ends_with(&["b".into(), "c".into()]))
    })
    .await?;
    worker.stop().await;
    assert_eq!(read_labels(&server.url())?[..2], ["a", "b"]);
    Ok(())
}

on!(memory, sqlite, postgres + redis => stopped_relay_resends_only_what_the_server_lost);
async fn stopped_relay_resends_only_what_the_server_lost(db: &Db) -> Result<()> {
    let (sendoff, mut server) = (db.open_migrated().await?, Redis::start());
    publish(&sendoff, [build_event("a")]).await?;
    run_relay(db, &server.url()).await?;
    save_snapshot(&server)?;
    publish(&sendoff, [build_event("b")]).await?;
    run_relay(db, &server.url()).await?;
    // The first restart loses "b", and the second nothing.
    for _ in 0..2 {
        server.restart();
        run_relay(db, &server.url()).await?;
        assert_eq!(read_labels(&server.url())?, ["a", "b"]);
        save_snapshot(&server)?;
    }
    run_command::<()>(&server.url(), &[b"XTRIM", b"sendoff:events", b"MAXLEN", b"0"])?;
    run_relay(db, &server.url()).await?;
    assert_eq!(read_labels(&server.url())?, NO_LABELS);
    Ok(())
}

on!(memory, sqlite, postgres + redis => idle_replicas_refill_an_empty_server_once);
async fn idle_replicas_refill_an_empty_server_once(db: &Db) -> Result<()> {
    let (sendoff, mut server) = (db.open_migrated().await?, Redis::start());
    let expected = publish_batch(&sendoff, "e").await?;
    run_relay(db, &server.url()).await?;
    let first = build_worker(db, &server.url()).await?.start().await?;
    let second = build_worker(db, &server.url()).await?.start().await?;
    server.restart();
    wait_until("the stream is refilled", async || Ok(read_labels(&server.url())?.len() >= expected.len())).await?;
    tokio::join!(first.stop(), second.stop());
    run_relay(db, &server.url()).await?;
    assert_eq!(read_labels(&server.url())?, expected);
    Ok(())
}

on!(memory, sqlite, postgres + redis => events_skipped_by_a_reset_are_not_resent_after_a_loss);
async fn events_skipped_by_a_reset_are_not_resent_after_a_loss(db: &Db) -> Result<()> {
    let (sendoff, mut server) = (db.open_migrated().await?, Redis::start());
    publish(&sendoff, [build_event("a")]).await?;
    run_relay(db, &server.url()).await?;
    publish(&sendoff, [build_event("skipped")]).await?;
    sendoff.admin().reset(&format!("relay:{}", get_default_name(&server)), sendoff::admin::ResetTo::Now).await?;
    publish(&sendoff, [build_event("b")]).await?;
    for _ in 0..2 {
        server.restart();
        run_relay(db, &server.url()).await?;
        assert_eq!(read_labels(&server.url())?, ["b"]);
    }
    Ok(())
}

on!(memory, sqlite, postgres + redis => lost_event_that_was_sent_after_later_ones_is_resent);
async fn lost_event_that_was_sent_after_later_ones_is_resent(db: &Db) -> Result<()> {
    let (sendoff, mut server) = (db.open_migrated().await?, Redis::start());
    publish(&sendoff, [build_large_event()]).await?;
    run_relay(db, &format!("{}?max_entry_bytes=1000", server.url())).await?;
    save_snapshot(&server)?;
    let dead_letter = list_dead_letters(&sendoff).await?.remove(0);
    assert_eq!(sendoff.dlq().mark_retrying(dead_letter.id).await?, Marked::Done);
    for _ in 0..2 {
        server.restart();
        run_relay(db, &server.url()).await?;
        assert_eq!(read_labels(&server.url())?, ["large"]);
    }
    Ok(())
}

/// Runs the subscriber `main` until it is idle.
async fn consume_bus(url: &str, probe: &Probe) -> Result<()> {
    let sendoff = Sendoff::builder().bus(sendoff::open_bus(url).await?).build()?;
    Ok(sendoff.worker().listen(probe.bus_subscriber("main")).run_until_idle().await?)
}

on!(memory + redis => stopped_relay_resends_after_one_partition_loses_its_data);
async fn stopped_relay_resends_after_one_partition_loses_its_data(db: &Db) -> Result<()> {
    let (sendoff, server, probe) = (db.open_migrated().await?, Redis::start(), Probe::default());
    let url = format!("{}?partitions=3", server.url());
    publish(&sendoff, build_numbered_events("plain", 0..200)).await?;
    run_relay(db, &url).await?;
    for key in run_command::<Vec<Vec<u8>>>(&server.url(), &[b"KEYS", b"sendoff:events:2-of-3:*"])? {
        run_command::<()>(&server.url(), &[b"DEL", &key])?;
    }
    run_relay(db, &url).await?;
    consume_bus(&url, &probe).await?;
    assert_once_in_order(&keep_first_occurrences(probe.labels()), 200);
    Ok(())
}

on!(memory + redis => partition_count_changes_only_with_a_move_to_a_new_stream);
async fn partition_count_changes_only_with_a_move_to_a_new_stream(db: &Db) -> Result<()> {
    let (sendoff, server, probe) = (db.open_migrated().await?, Redis::start(), Probe::default());
    publish(&sendoff, build_numbered_events("plain", 0..200)).await?;
    run_relay(db, &server.url()).await?;
    consume_bus(&server.url(), &probe).await?;
    publish(&sendoff, build_numbered_events("plain", 200..400)).await?;
    let error = run_relay(db, &format!("{}?partitions=4", server.url())).await.unwrap_err().to_string();
    assert!(error.contains("another `stream`"), "{error}");

    let new_url = format!("{}?partitions=4&stream=partitioned", server.url());
    run_relay(db, &format!("{new_url}&name={}", get_default_name(&server))).await?;
    // The name is needed only once.
    run_relay(db, &new_url).await?;
    consume_bus(&new_url, &probe).await?;
    assert_once_in_order(&probe.labels(), 400);
    Ok(())
}
