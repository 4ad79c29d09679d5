//! The relay and bus subscribers, when Redis fails them.

use crate::support::*;
use sendoff::{
    BusSubscriber, TypeFilter,
    ports::{BusOrder, Limit},
};

on!(memory, sqlite, postgres + redis => relay_survives_an_outage_longer_than_the_retry_budget);
async fn relay_survives_an_outage_longer_than_the_retry_budget(db: &Db) -> Result<()> {
    let (mut stream, probe) = (RedisStream::start(""), Probe::default());
    let sendoff = stream.open_with_store(db).await?;
    let relay = sendoff.worker().relay_retry(fast_retries(2)).start().await?;
    stream.server.kill();
    publish(&sendoff, build_numbered_events("plain", 0..200)).await?;
    wait_until("the relay reports the outage", async || Ok(relay.problem().is_some())).await?;
    assert!(stream.open().await?.health().await.is_err());
    // A hundred times the budget.
    sleep(SECOND / 2).await;
    assert_eq!(list_deliveries(&sendoff).await?, []);
    assert_eq!(sendoff.admin().status().await?.outbox.pending, 200);

    stream.server.restart();
    relay.idle().await;
    stream.open().await?.health().await?;
    sendoff.worker().listen(probe.bus_subscriber("main")).run_until_idle().await?;
    assert_once_in_order(&probe.labels(), 200);
    assert_eq!(list_deliveries(&sendoff).await?, []);
    Ok(())
}

on!(memory + redis => lost_stream_is_recreated_and_reported);
async fn lost_stream_is_recreated_and_reported(db: &Db) -> Result<()> {
    let mut stream = RedisStream::start("");
    let sendoff = stream.open_with_store(db).await?;
    let (_relay, node) = (sendoff.worker().start().await?, Node::start(&Script::for_bus(&stream)).await?);
    for (losses, name) in ["before", "after-delete", "after-restart"].into_iter().enumerate() {
        match losses {
            1 => stream.run_command("DEL events")?,
            2 => stream.server.restart(),
            _ => {}
        }
        publish(&sendoff, [build_event(name)]).await?;
        // The relay may resend earlier events first.
        let mut handled_count = 1;
        while node.wait_for_lines("handled", handled_count).await?[handled_count - 1] != name {
            handled_count += 1;
        }
        assert_eq!(node.log().iter().filter(|line| line.contains("may have been lost")).count(), losses);
    }
    Ok(())
}

on!(memory + redis => full_stream_keeps_what_an_absent_subscriber_has_not_handled);
async fn full_stream_keeps_what_an_absent_subscriber_has_not_handled(db: &Db) -> Result<()> {
    let (stream, probe, gate) = (RedisStream::start("max_len=20"), Probe::default(), Gate::default());
    let sendoff = stream.open_with_store(db).await?;
    let (relay, listening) = (sendoff.worker().start().await?, stream.open().await?.worker());
    let overfill = async |from: usize| {
        for first in (from..from + 60).step_by(20) {
            publish(&sendoff, build_numbered_events("plain", first..first + 20)).await?;
            let full = || relay.problem().is_some_and(|problem| problem.contains("full"));
            wait_until("the relay has tried", async || {
                Ok(full() || sendoff.admin().status().await?.outbox.pending == 0)
            })
            .await?;
        }
        anyhow::Ok(())
    };
    overfill(0).await?;
    let first = listening.clone().listen(probe.bus_subscriber("main")).start().await?;
    probe.wait_for(60).await?;
    first.stop().await;
    relay.idle().await;

    // This one takes entries and stops with them pending.
    let held = gate.clone();
    let stuck = listening.clone().listen(BusSubscriber::new("main", move |_| held.clone().pass()));
    let stuck = stuck.grace(Duration::ZERO).start().await?;
    publish(&sendoff, build_numbered_events("plain", 60..65)).await?;
    gate.wait_for_arrival().await?;
    stuck.stop().await;
    overfill(65).await?;
    let _last = listening.listen(probe.bus_subscriber("main")).start().await?;
    assert_once_in_order(&probe.wait_for(125).await?, 125);
    assert_eq!(list_deliveries(&sendoff).await?, []);
    Ok(())
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn killed_consumers_pending_entries_are_all_handled_ahead_of_new_ones() {
    let (stream, probe) = (RedisStream::start("reclaim_after=1s"), Probe::default());
    run_scenario(async {
        let sendoff = stream.open().await?;
        publish(&sendoff, build_numbered_events("hang", 0..2000)).await?;
        let victim = Node::start(&Script::for_bus(&stream)).await?;
        wait_until("it holds them all", async || Ok(stream.count_pending()? == 2000)).await?;
        drop(victim);
        publish(&sendoff, build_numbered_events("plain", 2000..2100)).await?;
        sendoff.worker().listen(probe.bus_subscriber("main")).run_until_idle().await?;
        assert_once_in_order(&probe.labels(), 2100);
        Ok(())
    });
}

#[test]
#[ignore = "needs Redis; run `cargo xtask test`"]
fn blocked_read_holds_up_no_publish_acknowledgement_or_stop() {
    let (stream, probe) = (RedisStream::start(""), Probe::default());
    run_scenario(async {
        let sendoff = stream.open().await?;
        let worker = sendoff.worker().listen(probe.bus_subscriber("main")).grace(HOUR).start().await?;
        // A worker's reads end by themselves, so only one that waits for an hour can show what waits for it.
        let (name, types) = ("held".parse()?, TypeFilter::new(["rare"])?);
        let held = sendoff.bus()?.subscribe(&name, &types, Start::Now, BusOrder::PerKey).await?;
        publish(&sendoff, [build_typed_event("rare", "taken")]).await?;
        let (limit, mut taken) = (Limit { count: 1, bytes: usize::MAX }, Vec::new());
        wait_until("it has the message", async || {
            taken = held.receive(limit, HOUR).await?;
            Ok(!taken.is_empty())
        })
        .await?;
        let reading = async {
            while held.receive(limit, HOUR).await?.is_empty() {}
            anyhow::bail!("nothing more was published for it")
        };
        let meanwhile = async {
            wait_until("both block", async || {
                Ok(stream.run_command::<String>("INFO clients")?.contains("blocked_clients:2"))
            })
            .await?;
            held.acknowledge(&[taken[0].id.clone()]).await?;
            publish(&sendoff, [build_event("sent")]).await?;
            assert_eq!(probe.wait_for(2).await?, ["taken", "sent"]);
            wait_until("both are acknowledged", async || Ok(stream.count_pending()? == 0)).await?;
            worker.stop().await;
            Ok(())
        };
        tokio::select! { ended = reading => ended, ended = meanwhile => ended }
    });
}
