use crate::support::Site;
use axum::{Router, http::StatusCode, middleware, routing::get};
use sendoff_core::Store;
use sendoff_dashboard::{Dashboard, DashboardError};
use sendoff_memory::MemoryStore;
use sendoff_runtime::Sendoff;
use sendoff_test_harness::wait_until;
use std::{assert_matches, sync::Arc};
use tokio::{net::TcpStream, runtime::Runtime};
use url::{Position, Url};

/// Follows the links of the overview at `path` as a browser would.
async fn assert_links_stay_below(site: &Site, path: &str) {
    let page = site.get(path).await;
    let mut base = Url::parse("http://localhost").unwrap().join(path).unwrap();
    let mut links = page.assert_status(200).body.split("href=\"").skip(1).map(|rest| rest.split_once('"').unwrap().0);
    if page.body.contains("<base ") {
        base = base.join(links.next().unwrap()).unwrap();
    }
    assert_eq!(base.path(), format!("{}/", path.trim_end_matches('/')));
    for link in links {
        site.get(&base.join(link).unwrap()[Position::BeforePath..]).await.assert_status(200);
    }
    site.register("mail").await;
    let pause = base.join("pause").unwrap();
    let paused = site.post(pause.path(), &[("subscriber", "mail")]).await;
    let next = pause.join(paused.assert_status(303).headers["location"].to_str().unwrap()).unwrap();
    site.get(next.path()).await.assert_status(200).assert_contains("Resume");
}

#[tokio::test]
async fn links_work_under_any_prefix() {
    assert_links_stay_below(&Site::new(), "/").await;
    for prefix in ["/ops", "/ops/", "/a/b:c", "/{tenant}/outbox"] {
        let path = prefix.replace("{tenant}", "acme");
        assert_links_stay_below(&Site::from_builder(|it| Router::new().nest(prefix, it.router())), &path).await;
        assert_links_stay_below(&Site::from_builder(|it| Router::new().nest_service(prefix, it.router())), &path).await;
    }
    assert_links_stay_below(&Site::from_builder(|it| Router::new().nest_service("/ops", it.router())), "/ops/").await;
}

#[tokio::test]
async fn application_keeps_its_own_routes_and_authentication() {
    let sign_in = middleware::map_request(async |request: axum::extract::Request| {
        request.headers().contains_key("cookie").then_some(request).ok_or(StatusCode::UNAUTHORIZED)
    });
    let site = Site::from_builder(|it| Router::new().route("/", get("shop")).nest("/ops", it.router().layer(sign_in)));
    site.get("/ops").await.assert_status(401);
    site.get_with("/ops", &[("cookie", "user=1")]).await.assert_status(200);
    site.get_with("/ops", &[("cookie", "user=1"), ("host", "shop.example")]).await.assert_status(403);
    let shop = site.get_with("/", &[("host", "shop.example")]).await;
    assert!(!shop.assert_status(200).headers.contains_key("content-security-policy"));
}

#[test]
fn router_built_outside_a_runtime_samples_once_it_is_visited() {
    let site = Site::from_builder(|it| it.sample_every(std::time::Duration::ZERO).router());
    let plotted = async || Ok(site.get("/").await.body.contains("<polyline"));
    Runtime::new().unwrap().block_on(wait_until("there is a plot", plotted)).unwrap();
}

fn build_with_shared_store() -> (Arc<dyn Store>, Dashboard) {
    let store: Arc<dyn Store> = Arc::new(MemoryStore::new());
    (store.clone(), Dashboard::new(Sendoff::builder().store(store).build().unwrap()))
}

#[tokio::test]
async fn sampling_ends_with_the_router() {
    let (store, dashboard) = build_with_shared_store();
    let router = dashboard.router();
    tokio::task::yield_now().await;
    drop(router);
    wait_until("nothing holds the store", async || Ok(Arc::strong_count(&store) == 1)).await.unwrap();
}

#[tokio::test]
async fn server_stops_although_a_client_is_connected() {
    let (store, dashboard) = build_with_shared_store();
    let server = dashboard.clone().bind(([127, 0, 0, 1], 0).into()).await.unwrap();
    let address = server.local_addr();
    assert_matches!(dashboard.bind(address).await, Err(DashboardError::Listen { .. }));
    let client = TcpStream::connect(address).await.unwrap();
    let answered = async {
        client.writable().await.unwrap();
        client.try_write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        let mut status = [0; 12];
        client.peek(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
    };
    server.run(answered).await.unwrap();
    wait_until("nothing holds the store", async || Ok(Arc::strong_count(&store) == 1)).await.unwrap();
}

#[tokio::test]
async fn unknown_path_gets_a_page_whose_links_work() {
    let nested = Site::from_builder(|it| Router::new().nest("/ops", it.router()));
    let service = Site::from_builder(|it| Router::new().nest_service("/ops", it.router()));
    for site in [nested, service] {
        site.get("/ops/nowhere").await.assert_status(404).assert_contains("no page").assert_lacks("<base");
        site.get("/ops/a/b/").await.assert_status(404).assert_contains(r#"<base href="../../">"#);
        assert_eq!(site.get("/ops/pause").await.assert_status(405).find_link("Go back"), "/overview");
    }
}
