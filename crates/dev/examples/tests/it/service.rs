use crate::process::Process;
use sendoff_test_harness::wait_until_blocking;
use sendoff_test_support::{Postgres, psql};
use std::{
    io::{Read, Write},
    net::TcpStream,
};

/// The whole response to a request such as `GET /ready`.
fn http(address: &str, request: &str, headers: &[&str], body: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    let (headers, length) = (headers.iter().flat_map(|header| [header, "\r\n"]).collect::<String>(), body.len());
    let fixed = format!("host: {address}\r\nconnection: close\r\ncontent-type: application/json");
    write!(stream, "{request} HTTP/1.1\r\n{fixed}\r\ncontent-length: {length}\r\n{headers}\r\n{body}").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

fn status(response: &str) -> &str {
    response.split(' ').nth(1).unwrap()
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn service_bills_each_tenant_recovers_from_an_outage_and_stops_gracefully() {
    let mut postgres = Postgres::start();
    let url = postgres.url();
    let settings = [("DATABASE_URL", &*url), ("ADDRESS", "127.0.0.1:0"), ("ADMIN_TOKEN", "sesame")];
    let mut service = Process::start(env!("CARGO_BIN_EXE_service"), &settings);
    let address = || Some(service.output().split_once("listening on ")?.1.split_once('\n')?.0.to_owned());
    wait_until_blocking("it listens", || address().is_some());
    let address = address().unwrap();
    let get = |path: &str, headers: &[&str]| http(&address, &format!("GET {path}"), headers, "");
    let issue = |tenant: &str, cents: &str| http(&address, &format!("POST /tenants/{tenant}/invoices"), &[], cents);
    let pay = |tenant: &str, headers: &[&str]| {
        http(&address, &format!("POST /tenants/{tenant}/invoices/1/payment"), headers, "")
    };
    let has_balance =
        |tenant: &str, cents: i64| get(&format!("/tenants/{tenant}/balance"), &[]).ends_with(&format!("\r\n{cents}"));

    assert_eq!(status(&get("/ready", &[])), "200");
    assert_eq!(status(&issue("acme", "-1")), "422");
    assert!(issue("acme", "1250").ends_with("\r\n1"));
    wait_until_blocking("the balance has the invoice", || has_balance("acme", 1250));
    assert_eq!(status(&pay("globex", &[])), "404");
    let paid = pay("acme", &["x-request-id: first-visit"]);
    assert!(paid.contains("x-request-id: first-visit"), "{paid}");
    // On a slow machine the wait can time out.
    assert!(status(&paid) == "200" && has_balance("acme", 0) || status(&paid) == "202", "{paid}");
    assert_eq!(status(&pay("acme", &[])), "404");
    psql(&url, "select sendoff.publish(event_type => 'invoice.paid', payload => '0', tenant_id => 'initech')");
    wait_until_blocking("the hook has alerted", || service.output().contains(r#"tenant="initech""#));
    wait_until_blocking("the handler sees the request id", || service.output().contains(r#"request_id="first-visit""#));

    assert_eq!(status(&get("/admin/outbox/", &[])), "401");
    assert_eq!(status(&get("/admin/outbox/", &["authorization: Bearer wrong"])), "401");
    let dashboard = get("/admin/outbox/", &["authorization: Bearer sesame"]);
    assert!(status(&dashboard) == "200" && dashboard.contains("balances"), "{dashboard}");

    postgres.crash();
    assert_eq!(status(&get("/ready", &[])), "503");
    postgres.restart();
    wait_until_blocking("it is ready again", || status(&get("/ready", &[])) == "200");
    assert_eq!([status(&issue("acme", "50")), status(&issue("globex", "70"))], ["200"; 2]);
    wait_until_blocking("each event counts once", || has_balance("acme", 50) && has_balance("globex", 70));

    assert!(service.terminate().success());
    assert_eq!(psql(&url, "select sum(workers) from sendoff.subscriber_lag"), "0", "it has handed its work back");
}
