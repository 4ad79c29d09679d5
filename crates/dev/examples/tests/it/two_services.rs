use crate::process::Process;
use sendoff::{
    redis::redis::{Client, TypedCommands},
    sqlite::rusqlite::Connection,
};
use sendoff_test_harness::wait_until_blocking;
use sendoff_test_support::{Redis, ScratchDatabase};

const STREAM: &str = "sendoff:events";

#[test]
#[ignore = "needs PostgreSQL and Redis; run `cargo xtask test`"]
fn each_order_is_billed_once_though_every_process_is_killed_in_mid_flow() {
    let (shop, directory) = (ScratchDatabase::new(), tempfile::tempdir().unwrap());
    let mut redis = Redis::start_with(&["--appendonly", "yes", "--appendfsync", "always"]);
    let (bus, ledger) = (format!("{}?reclaim_after=2s", redis.url()), directory.path().join("billing.db"));
    let start = |program, database: &str| Process::start(program, &[("DATABASE_URL", database), ("BUS_URL", &bus)]);
    let mut orders = start(env!("CARGO_BIN_EXE_orders"), &shop.url());
    wait_until_blocking("the tables exist", || orders.output().contains("placed"));
    let mut relay = start(env!("CARGO_BIN_EXE_relay"), &shop.url());
    let mut billing = start(env!("CARGO_BIN_EXE_billing"), &format!("sqlite://{}", ledger.display()));
    wait_until_blocking("the first order is billed", || billing.output().contains("billed"));

    let ledger = Connection::open(ledger).unwrap();
    let placed = || shop.psql("select count(*) from orders").parse::<i64>().unwrap();
    let billed = || ledger.query_row("select count(*) from bills", [], |row| row.get::<_, i64>(0)).unwrap();
    let await_orders = || {
        let goal = placed() + 30;
        wait_until_blocking("more orders are placed", || placed() >= goal);
    };
    // Orders never stop coming, so whatever is killed after this is at work.
    let await_flow = || {
        let goal = placed() + 30;
        wait_until_blocking("new orders are billed", || billed() >= goal);
    };

    await_flow();
    orders.kill();
    orders.start_again();
    for process in [&mut relay, &mut billing] {
        await_flow();
        process.kill();
        await_orders();
        process.start_again();
    }
    await_flow();
    redis.kill();
    await_orders();
    redis.restart();
    await_flow();
    orders.kill();
    let committing = "select count(*) from pg_locks where relation = 'orders'::regclass and database = (
                        select oid from pg_database where datname = current_database()) and mode = 'RowExclusiveLock'";
    wait_until_blocking("its last transaction has ended", || shop.psql(committing) == "0");

    let mut redis = Client::open(redis.url()).unwrap().get_connection().unwrap();
    let mut assert_billed_once = || {
        wait_until_blocking("the relay is done", || {
            shop.psql("select events_behind + retrying + held from sendoff.subscriber_lag") == "0"
        });
        let last = redis.xinfo_stream(STREAM).unwrap().last_generated_id;
        wait_until_blocking("billing is done", || {
            let group = redis.xinfo_groups(STREAM).unwrap().groups.remove(0);
            group.last_delivered_id == last && group.pending == 0
        });
        let bills = "select group_concat(order_id || '|' || cents, char(10) order by order_id) from bills";
        let bills: String = ledger.query_row(bills, [], |row| row.get(0)).unwrap();
        assert_eq!(bills, shop.psql("select id, cents from orders order by id"));
        last
    };
    let first_pass = assert_billed_once();

    // The kills may happen to repeat nothing. Rewinding the relay repeats everything.
    let relay_id = shop.psql("select subscriber from sendoff.subscriber_lag");
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let admin = sendoff::connect(&shop.url()).await.unwrap().admin();
        admin.reset(&relay_id, sendoff::admin::ResetTo::Beginning).await.unwrap();
    });
    assert_ne!(assert_billed_once(), first_pass);
    assert!(relay.terminate().success() && billing.terminate().success());
}
